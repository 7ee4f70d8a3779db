"""`[cohorts.NAME.clinical]`: where a cohort's clinical table is, and what its columns mean."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from histo_platform.settings.section import Section

TIME_KEYS = ("time", "time_years", "time_months", "time_days")
STANDARD_BASELINES = {"grade_group": "grade group", "capra_s": "CAPRA-S", "mskcc_s": "MSKCC-S"}
"""Each built-in baseline's name in SQL, and in a sentence."""
NO_BASELINE = "none"
"""The baseline of a model of histology alone."""

CellValue = str | int | float | bool


def baseline_title(name: str) -> str:
    """Return a baseline's name as it is written in a sentence."""
    titles = STANDARD_BASELINES | {NO_BASELINE: "no clinical baseline"}
    return titles.get(name, f"baseline '{name}'")


class ClinicalSettings(Section):
    files: list[str] | None = Field(None, min_length=1)
    """Tables in the cohort's folder, joined by patient; by default the one named `clinical`."""
    sheet: str | None = None
    """The worksheet to read, where a workbook has several with patients on them."""
    skip_rows: list[PositiveInt] | dict[str, list[PositiveInt]] = Field(default_factory=list)
    """Rows under the header that are not patients, counted from 1 at the top of the file:
    `[2, 3]` for every file, or `{ "patients.txt" = [2, 3] }` for one."""
    patient_id: str = "patient_id"
    """The column that names the patient, as the slides do."""

    time: str | None = None
    """The column of follow-up times, to the event or the last contact. Needs `time_unit`."""
    time_unit: Literal["years", "months", "days"] | None = None
    """The unit of `time`."""
    time_years: str | None = None
    """A column of follow-up in years, instead of `time` and `time_unit`."""
    time_months: str | None = None
    """A column of follow-up in months, likewise."""
    time_days: str | None = None
    """A column of follow-up in days, likewise."""
    start_date: str | None = None
    """The column of dates on which follow-up began, such as that of surgery."""
    end_date: str | None = None
    """The column of dates of the event or the last contact."""
    event_date: str | None = None
    """The column of dates of the event, where `end_date` holds the last contact of everyone."""
    event_time: str | None = None
    """Likewise the column of times to the event, in the unit of the follow-up times."""
    date_order: Literal["dmy", "mdy"] | None = None
    """Whether 01/02/2020 is in February (`"dmy"`) or January, where the dates leave it open."""

    event: str | None = None
    """The column that says how follow-up ended."""
    event_values: list[CellValue] = Field(default_factory=list)
    """Its values that mean the event; by default 1, yes and true."""
    censored_values: list[CellValue] = Field(default_factory=list)
    """Its values that mean no event by the last contact; by default 0, no and false."""
    competing_values: list[CellValue] = Field(default_factory=list)
    """Its values that mean something which rules the event out, such as death of another cause."""

    gleason: str | None = None
    """The column with the Gleason score in one piece: `3+4`, `4+3=7` or `8`."""
    gleason_primary: str | None = None
    """The column of primary Gleason patterns."""
    gleason_secondary: str | None = None
    """The column of secondary Gleason patterns."""
    grade_group: str | None = None
    """The column of ISUP grade groups; where it is blank they come from the Gleason score."""
    psa: str | None = None
    """The column of pre-operative PSA, in ng/mL."""
    age: str | None = None
    """The column of age at surgery, in years."""
    margin: str | None = None
    """The column for a positive surgical margin."""
    ece: str | None = None
    """The column for extracapsular extension."""
    svi: str | None = None
    """The column for seminal vesicle invasion."""
    lni: str | None = None
    """The column for lymph node involvement."""
    capra_s: str | None = None
    """A column of CAPRA-S scores, used instead of computing them."""
    mskcc_s: str | None = None
    """A column of MSKCC-S probabilities or percentages, used instead of computing them."""

    baselines: dict[str, Annotated[list[str], Field(min_length=1, max_length=30)]] = Field(
        default_factory=dict
    )
    """Baselines of your own, each a list of columns: `{ staged = ["age", "T stage"] }`."""
    variables: list[str] = Field(default_factory=list, max_length=200)
    """Further columns for `patient_variables`, the report's Table 1 and `cluster_associations`."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Other names for those columns, so that cohorts can agree: `{ stage = "PATH_T_STAGE" }`."""
    values: dict[str, dict[str, CellValue]] = Field(default_factory=dict)
    """What to read a value as, by column: `{ lni = { "Not Done" = "no" } }`; `""` is missing."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.time and not self.time_unit:
            raise ValueError('`time` needs `time_unit`: "years", "months" or "days"')
        given = [key for key in TIME_KEYS if getattr(self, key)]
        given += ["dates"] if self.start_date or self.end_date else []
        if len(given) > 1:
            raise ValueError(f"follow-up is given as {' and as '.join(given)}: keep one")
        if self.event_date and self.event_time:
            raise ValueError("the event is timed by `event_date` and by `event_time`: keep one")
        if isinstance(self.skip_rows, dict) and self.skip_rows.keys() - set(self.files or ()):
            raise ValueError("`skip_rows` names a file that is not under `files`: spell them alike")
        for name in self.baselines.keys() & {*STANDARD_BASELINES, NO_BASELINE}:
            raise ValueError(f"`{name}` is a built-in baseline: give yours another name")
        return self
