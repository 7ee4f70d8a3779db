"""Dates as people write them. Whether the day or the month comes first is never guessed."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime

from histo_platform.clinical.columns import Cell

_UNMISTAKABLE = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%d%b%Y")
_BY_ORDER = {"dmy": ("%d %m %Y", "%d %m %y"), "mdy": ("%m %d %Y", "%m %d %y")}


def read_dates(cells: Sequence[Cell], order: str | None) -> list[date]:
    """One order must fit all of `cells`: the one given, or else the only one that does."""
    readings = [
        [_parse_date(cell.text, candidate) for cell in cells]
        for candidate in ([order] if order else _BY_ORDER)
    ]
    best = min(readings, key=lambda dates: dates.count(None))
    if None in best:
        cell = cells[best.index(None)]
        if re.fullmatch(r"\d{5}", cell.text):
            raise cell.refusal(
                "is not a date, but looks like a spreadsheet's count of days. Format the column "
                "as dates, and save the file again."
            )
        raise cell.refusal(
            "is not a date, or not in the day and month order of the other dates and of "
            "`date_order`. Write it as year-month-day, or leave it empty."
        )
    for other in readings:
        if None not in other and other != best:
            cell = next(c for c, a, b in zip(cells, best, other, strict=True) if a != b)
            raise cell.refusal(
                'could have the day or the month first. Set `date_order = "dmy"` or `"mdy"` in '
                "the cohort's clinical settings."
            )
    return [day for day in best if day]


def _parse_date(text: str, order: str) -> date | None:
    without_clock = re.sub(r"[T\s,]+\d{1,2}:\d\d.*", "", text)
    if re.fullmatch(r"(19|20)\d{6}", without_clock):
        without_clock = re.sub(r"(....)(..)(..)", r"\1 \2 \3", without_clock)
    parts = " ".join(re.findall(r"\w+", without_clock))
    for pattern in (*_UNMISTAKABLE, *_BY_ORDER[order]):
        with suppress(ValueError):
            day = datetime.strptime(parts, pattern).date()
            # Follow-up lies in the past, which settles the century of a two-digit year.
            if "%y" in pattern and day > date.today():
                return day.replace(year=day.year - 100)
            return day
    return None
