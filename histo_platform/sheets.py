"""Tables that people type or save (CSV, TSV, Excel), read as text: 007 stays 007."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import pairwise
from pathlib import Path

from histo_platform.errors import SheetError

EXCEL_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
SHEET_SUFFIXES = (".csv", ".tsv", ".txt", *EXCEL_SUFFIXES)
MAX_FILE_MB = 100
MAX_TITLE_ROWS = 200

Cells = list[list[str]]

# Commas come last, as they also turn up in the numbers of a semicolon-separated file.
_DELIMITERS = "\t;|,"
_MISSING = {
    *("", "na", "nan", "nat", "null", "missing", "unknown", "unk"),
    *("notavailable", "notapplicable", "notreported"),
}
_MARKS = re.compile("[+\\uff0b±✓✔☑✅√✗✘❌†\\u00d7]")
"""Signs that say something, though they hold no letter or digit."""
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x2212: ord("-")}
"""Full-width forms, as East Asian keyboards type them, and the typographic minus."""
_PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_SPLIT_NUMBER = re.compile(r"[<>≤≥=~ ]*[+-]?\d+(\.\d{3})*,\d+([eE][+-]?\d+)?[^\d,+]*")


class NoColumnError(SheetError):
    """No header has a column that is needed."""


class SeveralWorksheetsError(SheetError):
    """More than one worksheet could be the table that is meant."""


@dataclass(frozen=True)
class Sheet:
    """The rows under a header, without the empty ones. Each is as long as the header."""

    path: Path
    header: list[str]
    rows: Cells
    row_numbers: list[int]
    """Where each row is in the file, counting from 1 as a spreadsheet does."""

    def has(self, name: str) -> bool:
        return any(name_key(heading) == name_key(name) for heading in self.header)

    def column(self, name: str) -> list[str]:
        places = [i for i, heading in enumerate(self.header) if name_key(heading) == name_key(name)]
        if not places:
            raise _no_column(self.path, name, self.header)
        first, *others = ([row[place] for row in self.rows] for place in places)
        if any(other != first for other in others):
            raise SheetError(
                f"{self.path.name} has {len(places)} columns named '{name}', and they differ. "
                "Rename or delete all but one."
            )
        return first


def name_key(name: str) -> str:
    """What is left of a name or word when case, spacing and punctuation are ignored."""
    return re.sub(r"[\W_]+", "", name.casefold())


def inert(text: str) -> str:
    """A cell to be written, which a spreadsheet will not run as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def is_missing(text: str) -> bool:
    """True for an empty cell and for NA, n/a, -, ?, [Not Available] and the like."""
    return name_key(text) in _MISSING and not _MARKS.search(text)


def parse_number(text: str, decimal: str | None = None) -> float | None:
    """The finite number in a cell, or None if there is none or it could be read two ways.

    `decimal` is the column's decimal mark, from `decimal_mark`. Without it `0,25` and `0.25` are
    both read, but `1,234` is not.
    """
    text = re.sub(r"(?<=\d)[\s'](?=\d{3}(?!\d))", "", text.strip().translate(_TO_ASCII))
    decimal = decimal_mark([text]) or decimal
    if decimal is None and has_thousands(text, ","):
        return None
    separator = "." if decimal == "," else ","
    if has_thousands(text, separator):
        text = text.replace(separator, "")
    text = text.replace(",", ".")
    if not _PLAIN_NUMBER.fullmatch(text):
        return None
    return float(text) if math.isfinite(float(text)) else None


def has_thousands(text: str, separator: str) -> bool:
    """Whether `separator` could be grouping thousands here, as the comma may in 1,234."""
    return bool(re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}(\{separator}\d{{3}})+([.,]\d+)?", text))


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark that these cells prove, or None if they prove neither or both."""
    marks = set()
    for cell in cells:
        found = re.fullmatch(r"[+-]?[\d.,]*([.,])\d+", cell)
        if found and not re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}(\{found[1]}\d{{3}})+", cell):
            marks.add(found[1])
    return marks.pop() if len(marks) == 1 else None


def sheet_names(path: Path) -> list[str]:
    """The visible worksheets of a workbook, in order; none for a text file."""
    return list(_worksheets(path, None)) if _is_excel(path) else []


def read_cells(path: Path, sheet: str | None = None) -> Cells:
    """Every cell as stripped text, in rows of equal length; row i is the file's row i + 1.

    Of a workbook, the worksheet named `sheet` is read, or else the first that holds anything.
    """
    if _is_excel(path):
        cells = next((cells for cells in _worksheets(path, sheet).values() if cells), [])
    else:
        cells = max(_text_readings(path).values(), key=_split_rows)
    width = max(map(len, cells), default=0)
    return [row + [""] * (width - len(row)) for row in cells]


def read_sheet(
    path: Path, required: Sequence[str], sheet: str | None = None, wanted: Iterable[str] = ()
) -> Sheet:
    """The table whose header names all of `required`, under any title or comment rows.

    A worksheet with none of the `wanted` columns, such as a codebook, gives way to one with some.
    """
    excel = _is_excel(path)
    readings = (_worksheets(path, sheet) if excel else _text_readings(path)).items()
    found = [
        (name, cells, top)
        for name, cells in readings
        if (top := _header_row(cells, required)) is not None
    ]
    if not found:
        rows = [row for _, cells in readings for row in cells[:MAX_TITLE_ROWS]]
        header = max(rows, key=lambda row: _likeness(row, required), default=[])
        absent = [name for name in required if name_key(name) not in map(name_key, header)]
        raise _no_column(path, (absent or required)[0], header)
    if excel:
        keys = set(map(name_key, wanted)) - set(map(name_key, required))
        found = [f for f in found if keys.intersection(map(name_key, f[1][f[2]]))] or found
    if excel and len(found) > 1:
        raise SeveralWorksheetsError(
            f"{path.name} has such a table on several worksheets "
            f"({', '.join(name for name, _, _ in found)}). Keep one, or hide the others."
        )
    delimiter, cells, header_row = max(found, key=lambda reading: len(reading[1][reading[2]]))
    table = _under_header(path, cells, header_row)
    if not excel and delimiter == ",":
        _refuse_split_numbers(table, [len(cells[number - 1]) for number in table.row_numbers])
    return table


def _under_header(path: Path, cells: Cells, top: int) -> Sheet:
    header, rows, numbers = cells[top], [], []
    for number, row in enumerate(cells[top + 1 :], start=top + 2):
        is_comment = bool(row) and row[0].startswith("# ")
        if not any(row) or is_comment or row == header:
            continue
        if any(row[len(header) :]):
            raise SheetError(
                f"{path.name}, row {number}: {len(row)} cells under {len(header)} column names. "
                "Put quotes around any value that holds the separator, such as a decimal comma."
            )
        rows.append((row + [""] * len(header))[: len(header)])
        numbers.append(number)
    return Sheet(path, header, rows, numbers)


def _refuse_split_numbers(table: Sheet, lengths: list[int]) -> None:
    """An unquoted 4,5 pushes an empty last cell past the header, just as a stray comma does.

    `lengths` counts each row's cells as written.
    """
    width = len(table.header)
    usual = min((length for length in lengths if length >= width), default=width)
    if width < usual == max(lengths, default=0) and not _has_trailing_commas(table):
        usual = width
    if max(lengths, default=0) <= usual:
        return
    regular = [row for row, length in zip(table.rows, lengths, strict=True) if length <= usual]
    columns = list(zip(*regular, strict=True)) or [()] * width
    wordless = [not any(map(_is_word, column)) for column in columns]
    numeric = [wordless[i] and not all(map(is_missing, columns[i])) for i in range(width)]
    for row, length, number in zip(table.rows, lengths, table.row_numbers, strict=True):
        if length <= usual:
            continue
        for i in reversed(range(width - 1)):
            if _SPLIT_NUMBER.fullmatch(joined := f"{row[i]},{row[i + 1]}"):
                raise SheetError(
                    f"{table.path.name}, row {number}: {length} cells under {width} column names, "
                    f"and {joined} may be one number. If so, put quotes around it or write it "
                    "with a point; if not, delete the extra comma at the end of the row."
                )
            if length == usual + 1 and numeric[i] and _is_word(row[i + 1]):
                break  # Joining cells further left would move this word in among numbers.


def _has_trailing_commas(table: Sheet) -> bool:
    """Whether rows that are all longer than the header are so by habit, with no number split."""
    has_decimals = any(re.fullmatch(r"[+-]?\d+[.,]\d+", cell) for row in table.rows for cell in row)
    return has_decimals or not all(
        any(_SPLIT_NUMBER.fullmatch(",".join(pair)) for pair in pairwise(row)) for row in table.rows
    )


def _is_word(text: str) -> bool:
    return not re.search(r"\d", text) and not is_missing(text)


def _header_row(cells: Cells, required: Sequence[str]) -> int | None:
    wanted = {name_key(name) for name in required}
    matches = [
        index
        for index, row in enumerate(cells[:MAX_TITLE_ROWS])
        if any(row) and wanted <= set(map(name_key, row))
    ]
    # cBioPortal repeats column names in its `#` rows, but a header may start with `#` too.
    return min(matches, key=lambda index: cells[index][0].startswith("#"), default=None)


def _likeness(row: list[str], required: Sequence[str]) -> tuple[int, bool, int]:
    """How much a row looks like the header that was meant."""
    named = len(set(map(name_key, row)) & set(map(name_key, required)))
    return named, any(row) and not row[0].startswith("#"), sum(map(bool, row))


def _no_column(path: Path, name: str, header: list[str]) -> SheetError:
    headings = [heading for heading in header if heading]
    if not headings:
        return SheetError(f"{path.name} is empty. It needs a header with a column '{name}'.")
    by_key = {name_key(heading): heading for heading in headings}
    close = [by_key[key] for key in get_close_matches(name_key(name), by_key)]
    shown = ", ".join(f"'{heading[:60]}'" for heading in close or headings[:12])
    return NoColumnError(
        f"{path.name} has no column '{name}'. "
        f"{'The nearest' if close else 'Among its columns'}: {shown}. Add or rename one."
    )


def _is_excel(path: Path) -> bool:
    return path.suffix.lower() in EXCEL_SUFFIXES


def _check_size(path: Path) -> None:
    if not path.is_file():
        raise SheetError(f"{path} does not exist. Put the table there, or correct its name.")
    if path.stat().st_size > MAX_FILE_MB * 2**20:
        raise SheetError(f"{path.name} is over {MAX_FILE_MB} MB. Save only the columns needed.")


def _clean(cell: str | None) -> str:
    if not cell or cell.isascii():
        return (cell or "").strip()
    return unicodedata.normalize("NFC", re.sub("[\u200b-\u200f\ufeff]", "", cell)).strip()


def _text_readings(path: Path) -> dict[str, Cells]:
    """The file split at each delimiter that it holds, where its quotes allow that."""
    _check_size(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise SheetError(
            f"{path.name} is not UTF-8 text. Save it as 'CSV UTF-8' or as an Excel workbook."
        ) from None
    readings, broken_row = {}, 0
    for delimiter in [mark for mark in _DELIMITERS if mark in text] or [","]:
        rows: Cells = []
        lines = io.StringIO(text)
        try:
            for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True):
                rows.append([_clean(cell) for cell in row])
        except csv.Error:
            broken_row = max(broken_row, len(rows) + 1)
        else:
            readings[delimiter] = rows
    # A delimiter that merely occurs in a remark must not hide a broken quote.
    if broken_row and all(
        2 * _split_rows(rows) < sum(map(any, rows)) for rows in readings.values()
    ):
        raise SheetError(
            f"{path.name}, row {broken_row}: a quotation mark is not closed at the end of its "
            "cell. Close it or delete it."
        )
    return readings


def _split_rows(cells: Cells) -> int:
    return sum(len(row) > 1 for row in cells)


def _worksheets(path: Path, name: str | None) -> dict[str, Cells]:
    import fastexcel

    _check_size(path)
    try:
        book = fastexcel.read_excel(path)
        names = [n for n in book.sheet_names if name is None or name_key(n) == name_key(name)]
        if not names:
            raise SheetError(
                f"{path.name} has no worksheet '{name}', only {', '.join(book.sheet_names)}."
            )
        sheets = [book.load_sheet(n, header_row=None, skip_rows=0, dtypes="string") for n in names]
        return {
            sheet.name: [
                [_clean(cell) for cell in row]
                for row in zip(*sheet.to_arrow().to_pydict().values(), strict=True)
            ]
            for sheet in sheets
            if name is not None or sheet.visible == "visible"
        }
    except fastexcel.FastExcelError:
        raise SheetError(
            f"{path.name} is not a readable workbook. Save it again as .xlsx, without a password."
        ) from None
