"""How long each patient was followed and how that ended. Anything ambiguous is refused."""

import json
import re
from collections.abc import Sequence
from itertools import chain, islice
from typing import Literal

from histo_platform.clinical.columns import UNITS, Cell, ClinicalColumns, per_patient, value_key
from histo_platform.clinical.dates import read_dates
from histo_platform.errors import SheetError
from histo_platform.settings.clinical import TIME_KEYS, ClinicalSettings
from histo_platform.sheets import decimal_mark, has_thousands, parse_number
from histo_platform.wording import some_of

Ending = Literal["event", "censored", "competing"]
Years = dict[str, float]

MAX_YEARS = 60
_ROUNDING_YEARS = 0.1
PER_YEAR = {"years": 1.0, "months": 12.0, "days": 365.25}
HOW_TO_MAP = (
    "Name the columns `event` and one of `time_years`, `time_months` and `time_days`, or set "
    "`event` and either `time` and `time_unit` or `start_date` and `end_date` in the cohort's "
    "clinical settings."
)

_PLAIN: dict[Ending, tuple[object, ...]] = {
    "event": (1, "yes", "y", "true"),
    "censored": (0, "no", "n", "false"),
    "competing": (),
}


def read_follow_up(columns: ClinicalColumns) -> tuple[dict[str, float], dict[str, Ending]]:
    """Years and endings by patient; both empty if the table has no column for either."""
    source = _time_source(columns)
    timing, unfit = ("event_date", "event_time")[:: 1 if source == "end_date" else -1]
    if source and columns.mapped(unfit):
        raise SheetError(
            f"Follow-up is given as `{source}`, which goes with `{timing}` and not `{unfit}`. "
            "Correct the cohort's clinical settings."
        )
    has_event = columns.heading("event") or (source and columns.mapped(timing))
    if bool(source) != bool(has_event):
        lacking = "follow-up time with a unit" if source is None else "event"
        raise SheetError(f"There is no column of {lacking} in {columns.file_names}. {HOW_TO_MAP}")
    if source is None:
        return {}, {}
    of_event = _time_cells(columns, source, timing) if columns.mapped(timing) else []
    years, to_event = _times(columns, source, of_event)
    if columns.heading("event"):
        endings = _endings(columns)
    else:
        endings = dict.fromkeys(years, "censored")
        endings.update((cell.patient_id, "event") for cell in of_event)
    if columns.mapped(timing):
        years = _ending_at_the_event(of_event, years, to_event, endings)
    _require_the_censored(columns, years, endings, timing)
    if columns.mapped(timing) is None:
        _refuse_time_past_the_event(columns, source, timing, endings)
    return years, endings


def _ending_at_the_event(
    cells: list[Cell], years: Years, to_event: Years, endings: dict[str, Ending]
) -> Years:
    """Whoever had the event at an unknown time has no follow-up: their last contact came later."""
    for cell in cells:
        if endings.get(cell.patient_id) == "censored":
            raise cell.refusal(
                f"times an event that patient {cell.patient_id} is said not to have had. Correct "
                "the row, or list a death of another cause under `competing_values`."
            )
    return {p: time for p, time in years.items() if endings.get(p) != "event"} | to_event


def _refuse_time_past_the_event(
    columns: ClinicalColumns, source: str, timing: str, endings: dict[str, Ending]
) -> None:
    """Sheets often hold both when the event came and the last contact, which can be years later."""
    ended = {patient for patient, ending in endings.items() if ending != "censored"}
    n_events = sum(ending == "event" for ending in endings.values())
    for cells in columns.filled_only_for(ended):
        if len(cells) < max(2, n_events / 2):
            continue
        if source != "end_date" and not _names_a_time(cells[0].column, _unit(columns, source)):
            continue
        try:
            years, to_event = _times(columns, source, cells)
        except SheetError:
            continue  # It holds something else.
        both = years.keys() & to_event.keys()
        early = [p for p in both if years[p] - to_event[p] > _ROUNDING_YEARS]
        late = [p for p in both if to_event[p] - years[p] > _ROUNDING_YEARS]
        if len(early) > len(late):
            heading = cells[0].column
            quoted = json.dumps(heading, ensure_ascii=False)
            raise SheetError(
                f"{cells[0].file}: column '{heading}' is filled in only for patients with the "
                f"event, and comes before the end of follow-up for {some_of(sorted(early))}. If it "
                f"says when the event came, set `{timing} = {quoted}` in the "
                f'cohort\'s clinical settings; if not, set `{timing} = ""`.'
            )


def _names_a_time(heading: str, unit: str) -> bool:
    words = set(re.findall("[a-z]+", heading.lower()))
    units = {name for name in UNITS if any(re.fullmatch(UNITS[name], word) for word in words)}
    return units == {unit} if units else "time" in words


def _require_the_censored(
    columns: ClinicalColumns, years: Years, endings: dict[str, Ending], timing: str
) -> None:
    """A column filled in only for those with the event would leave them as the whole cohort."""
    complete = [ending for patient, ending in endings.items() if patient in years]
    if "event" not in complete or "censored" in complete:
        return
    more_than_a_few = max(3, len(complete) / 10)
    untimed = sorted(patient for patient, ending in endings.items() if ending == "censored")
    if len(untimed) >= more_than_a_few:
        raise SheetError(
            f"{columns.file_names}: no patient without the event has a follow-up time "
            f"({some_of(untimed)}), so only those with it would be analysed. Fill in each one's "
            "last contact, in the same column; or, if that has a column of its own, give it as "
            f"the follow-up and this one as `{timing}` in the cohort's clinical settings."
        )
    if len(unstated := sorted(years.keys() - endings.keys())) >= more_than_a_few:
        raise SheetError(
            f"{columns.file_names}: column '{columns.heading('event')}' never says that there was "
            f"no event, and is missing for {some_of(unstated)}, so only those with the event would "
            'be analysed. If an empty cell means no event, set `censored_values = [""]` in the '
            "cohort's clinical settings; if it means unknown, delete those rows."
        )


def _time_source(columns: ClinicalColumns) -> str | None:
    settings = columns.settings
    names = [*TIME_KEYS, "end_date"]
    if settings.start_date:
        return "end_date"
    if mapped := [name for name in names if columns.mapped(name)]:
        return mapped[0]
    found = [name for name in TIME_KEYS[1:] if columns.heading(name)]
    if len(found) > 1:
        raise SheetError(
            f"{columns.file_names} has follow-up both as {' and as '.join(found)}. Choose one "
            "with `time` and `time_unit` in the cohort's clinical settings."
        )
    if found:
        return found[0]
    if settings.time_unit and columns.heading("time"):
        return "time"
    return "end_date" if columns.heading("start_date") and columns.heading("end_date") else None


def _time_cells(columns: ClinicalColumns, source: str, name: str) -> list[Cell]:
    if source == "end_date":
        return columns.cells(name)
    unit = _unit(columns, source)
    heading = columns.heading(name) or ""
    words = set(re.findall("[a-z]+", heading.lower()))
    if (named := words & PER_YEAR.keys()) and unit not in named:
        raise SheetError(
            f"{columns.file_names}: column '{heading}' is named for {named.pop()}, but the "
            f"settings say {unit}. Correct `time_unit`, or rename the column."
        )
    return columns.cells(name, UNITS[unit])


def _times(columns: ClinicalColumns, source: str, of_event: list[Cell]) -> list[Years]:
    """Years to the end of follow-up, and to what the cells `of_event` hold."""
    ends = [_time_cells(columns, source, source), of_event]
    if source == "end_date":
        return _years_between_dates(columns, ends)
    return [_years(cells, _unit(columns, source)) for cells in ends]


def _unit(columns: ClinicalColumns, source: str) -> str:
    unit = columns.settings.time_unit or source.removeprefix("time_")
    if source not in ("time", f"time_{unit}"):
        raise SheetError(
            f"{columns.file_names}: follow-up is given as `{source}`, but `time_unit` says "
            f"{unit}. Remove `time_unit` from the cohort's clinical settings, or correct it."
        )
    return unit


def _years(cells: list[Cell], unit: str) -> Years:
    decimal = decimal_mark(cell.text for cell in cells)
    years = []
    for cell in cells:
        # Nobody is followed for a thousand months, so only in days can 1,234 or 1.234 be large.
        grouped = has_thousands(cell.text, ",") or has_thousands(cell.text, ".")
        if decimal is None and grouped and unit == "days":
            raise cell.refusal(
                "could hold a decimal mark or a thousands separator. Save the column as whole "
                "days, without separators."
            )
        number = parse_number(cell.text, decimal or ("," if "," in cell.text else "."))
        if number is None:
            raise cell.refusal(f"is not a number of {unit}. Correct it, or leave it empty.")
        years.append(_plausible(number / PER_YEAR[unit], cell, f"Is the column really in {unit}?"))
    return per_patient(cells, years)


def _years_between_dates(columns: ClinicalColumns, ends: list[list[Cell]]) -> list[Years]:
    for name in ("start_date", "end_date"):
        columns.require(columns.heading(name) or name, name)
    groups = [columns.cells("start_date"), *ends]
    # Read together, so that one order of day and month holds for all.
    dates = iter(read_dates(list(chain(*groups)), columns.settings.date_order))
    starts, *finishes = (per_patient(cells, list(islice(dates, len(cells)))) for cells in groups)
    return [
        {
            patient: _plausible(
                (finish[patient] - starts[patient]).days / PER_YEAR["days"],
                cell,
                f"Follow-up began on {starts[patient]}.",
            )
            for cell in cells
            if (patient := cell.patient_id) in starts
        }
        for cells, finish in zip(ends, finishes, strict=True)
    ]


def _plausible(years: float, cell: Cell, hint: str) -> float:
    if years < 0:
        raise cell.refusal(f"makes the follow-up negative. {hint} Correct it, or leave it empty.")
    if years > MAX_YEARS:
        raise cell.refusal(
            f"makes {years:,.0f} years of follow-up, and the limit is {MAX_YEARS}. {hint} "
            "Correct the value or the settings."
        )
    return years


def _endings(columns: ClinicalColumns) -> dict[str, Ending]:
    meanings = _meanings(columns.settings)
    cells = columns.cells("event", keep=lambda text: value_key(text) in meanings)
    endings = [_ending(cell.text, meanings) for cell in cells]
    if None in endings:
        raise cells[endings.index(None)].refusal(_how_to_map_endings(cells))
    return per_patient(cells, endings)


def _meanings(settings: ClinicalSettings) -> dict[str, Ending]:
    given: dict[Ending, Sequence[object]] = {
        "event": settings.event_values,
        "censored": settings.censored_values,
        "competing": settings.competing_values,
    }
    meanings: dict[str, Ending] = {}
    for ending, values in given.items():
        for value in values:
            if meanings.setdefault(value_key(value), ending) != ending:
                raise SheetError(
                    f"The clinical settings list '{value}' under both `{ending}_values` and "
                    f"`{meanings[value_key(value)]}_values`. Keep it in one."
                )
    plain = {value_key(v): e for e, values in _PLAIN.items() if not given[e] for v in values}
    return meanings | {key: ending for key, ending in plain.items() if key not in meanings}


def _ending(text: str, meanings: dict[str, Ending]) -> Ending | None:
    """cBioPortal's `1:Recurred/Progressed` is known whole, by its words or by its code."""
    coded = re.fullmatch(r"(\d+)\s*:\s*(\D.*)", text)
    forms = (text, coded[2], coded[1]) if coded else (text,)
    return next((meanings[key] for key in map(value_key, forms) if key in meanings), None)


def _how_to_map_endings(cells: Sequence[Cell]) -> str:
    found = sorted({cell.text[:40] for cell in cells})
    return (
        "does not say whether the event happened. The column holds "
        f"{json.dumps(found[:12], ensure_ascii=False)}{' and more' if len(found) > 12 else ''}. "
        "In the cohort's clinical settings, share these out among `event_values = [...]`, "
        "`censored_values = [...]` and, for deaths of other causes, `competing_values = [...]`."
    )
