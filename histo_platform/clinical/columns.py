"""Finds each clinical variable's cells in the files, and reduces them to one value a patient."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import TypeVar

from histo_platform.errors import SheetError
from histo_platform.settings.clinical import ClinicalSettings
from histo_platform.sheets import (
    NoColumnError,
    SeveralWorksheetsError,
    Sheet,
    is_missing,
    name_key,
    parse_number,
    read_sheet,
)

MAX_ROWS = 200_000

_TOTALS = {"total", "totals", "grandtotal", "sum", "mean", "average", "median"}
_ALSO_NAMED = {
    "psa": ("PSA (ng/mL)", "PSA (ug/L)", "PSA (µg/L)"),
    "age": ("age (years)",),
    "ece": ("EPE",),
}

Value = TypeVar("Value")


@dataclass(frozen=True, slots=True)
class Cell:
    patient_id: str
    text: str
    file: str
    row: int
    column: str

    @property
    def place(self) -> str:
        return f"{self.file}, row {self.row}, column '{self.column}'"

    def refusal(self, cause_and_remedy: str) -> SheetError:
        return SheetError(f"{self.place}: '{self.text[:80]}' {cause_and_remedy}")


def value_key(value: object) -> str:
    """Equal for values that differ only in case, in spacing or as 1 does from 1.0."""
    number = parse_number(str(value))
    return re.sub(r"\s+", "", str(value).casefold()) if number is None else repr(number)


UNITS = {"years": "y|yrs?|years?", "months": "mos?|months?", "days": "d|days?"}


class ClinicalColumns:
    """The files of one cohort, joined by patient."""

    def __init__(self, paths: Sequence[Path], settings: ClinicalSettings) -> None:
        self.settings = settings
        self.sheets = [_read(path, settings) for path in paths]
        self.file_names = " and ".join(path.name for path in paths)
        for sheet in self.sheets:
            if len(sheet.rows) > MAX_ROWS:
                raise SheetError(
                    f"{sheet.path.name} has over {MAX_ROWS:,} rows. Keep one row a patient."
                )
        self._ids = [_patient_ids(sheet, settings.patient_id) for sheet in self.sheets]
        for name in settings.values:
            self.require(self.heading(name) or name, f"values.{name}")

    def patient_ids(self) -> list[str]:
        return sorted({name for ids in self._ids for name in ids if name})

    def rows_without_patient(self) -> list[str]:
        return [
            f"{sheet.path.name} row {row}"
            for sheet, ids in zip(self.sheets, self._ids, strict=True)
            for row, name in zip(sheet.row_numbers, ids, strict=True)
            if not name
        ]

    def mapped(self, name: str) -> str | None:
        """The column that the settings give for a variable."""
        setting = getattr(self.settings, name) if name in ClinicalSettings.model_fields else None
        return setting if isinstance(setting, str) else self.settings.columns.get(name)

    def heading(self, name: str) -> str | None:
        """A variable's column: the mapped one ("" means none), else that of the same name."""
        if (mapped := self.mapped(name)) is not None:
            return self.require(mapped, name) if mapped else None
        names = (name, *_ALSO_NAMED.get(name, ()))
        return next((n for n in names if any(sheet.has(n) for sheet in self.sheets)), None)

    def require(self, heading: str, setting: str) -> str:
        if any(sheet.has(heading) for sheet in self.sheets):
            return heading
        known = {name_key(name): name for sheet in self.sheets for name in sheet.header}
        close = [f"'{known[key]}'" for key in get_close_matches(name_key(heading), known)]
        raise SheetError(
            f"There is no column '{heading}' in {self.file_names}. Correct `{setting}` in the "
            f"cohort's clinical settings{'; the nearest: ' if close else ''}{', '.join(close)}."
        )

    def replacements(self, name: str) -> dict[str, str]:
        """What the settings say to read a variable's values as, by `value_key`."""
        return {
            value_key(old): str(new)
            for column, pairs in self.settings.values.items()
            if name_key(column) in (name_key(name), name_key(self.heading(name) or name))
            for old, new in pairs.items()
        }

    def cells(
        self, name: str, unit: str = "", keep: Callable[[str], bool] = lambda text: False
    ) -> list[Cell]:
        """A variable's cells after the settings' replacements, less the missing unless kept.

        `unit` is a pattern for what may follow a number, and is taken off.
        """
        heading = self.heading(name)
        if heading is None:
            return []
        replacements = self.replacements(name)
        cells = []
        for sheet, ids in zip(self.sheets, self._ids, strict=True):
            if not sheet.has(heading):
                continue
            written = next(text for text in sheet.header if name_key(text) == name_key(heading))
            for patient, text, row in zip(
                ids, sheet.column(heading), sheet.row_numbers, strict=True
            ):
                text = replacements.get(value_key(text), text) if replacements else text
                text = re.sub(rf"(?i)(?<=\d)\s*({unit})$", "", text) if unit else text
                if patient and (not is_missing(text) or keep(text)):
                    cells.append(Cell(patient, text, sheet.path.name, row, written))
        return cells

    def filled_only_for(self, patients: Collection[str]) -> Iterator[list[Cell]]:
        """The cells of each column that is empty for everyone else, whatever its name."""
        for sheet, ids in zip(self.sheets, self._ids, strict=True):
            rows = list(zip(ids, sheet.rows, sheet.row_numbers, strict=True))
            others = [row for patient, row, _ in rows if patient and patient not in patients]
            for i, heading in enumerate(sheet.header):
                if others and all(is_missing(row[i]) for row in others):
                    yield [
                        Cell(patient, row[i], sheet.path.name, number, heading)
                        for patient, row, number in rows
                        if patient and not is_missing(row[i])
                    ]


def _read(path: Path, settings: ClinicalSettings) -> Sheet:
    mapped = [value for _, value in settings if value and isinstance(value, str)]
    own = [name for names in settings.baselines.values() for name in names]
    others = [name for names in _ALSO_NAMED.values() for name in names]
    wanted = [*ClinicalSettings.model_fields, "gleason_score", *others, *mapped, *own]
    try:
        return read_sheet(
            path, [settings.patient_id], settings.sheet, [*wanted, *settings.columns.values()]
        )
    except (NoColumnError, SeveralWorksheetsError) as error:
        key = "patient_id" if isinstance(error, NoColumnError) else "sheet"
        raise SheetError(
            f'{error} Or name yours in histo.toml, with {key} = "..." under '
            f"[cohorts.{path.parent.name}.clinical]."
        ) from None


def _patient_ids(sheet: Sheet, heading: str) -> list[str]:
    """Each row's patient; empty for a row of totals, a footnote or a missing ID."""
    ids = []
    for name, row in zip(sheet.column(heading), sheet.rows, strict=True):
        footnote = " " in name and len(row) > 1 and sum(map(bool, row)) == 1
        ids.append("" if footnote or is_missing(name) or name_key(name) in _TOTALS else name)
    return ids


def per_patient(cells: Sequence[Cell], values: Sequence[Value | None]) -> dict[str, Value]:
    """Each patient's value. Repeated rows must agree wherever they have one."""
    first: dict[str, tuple[Cell, Value]] = {}
    for cell, value in zip(cells, values, strict=True):
        if value is None:
            continue
        earlier, known = first.setdefault(cell.patient_id, (cell, value))
        if known != value:
            raise cell.refusal(
                f"conflicts with '{earlier.text[:80]}' in {earlier.file}, row {earlier.row}, for "
                f"patient {cell.patient_id}. Make the rows agree, or keep one row a patient."
            )
    return {patient: value for patient, (_, value) in first.items()}
