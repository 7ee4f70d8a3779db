"""`[cohorts.NAME.tma]`: marks a cohort's slides as tissue microarrays."""

from typing import Literal

from pydantic import Field

from histo_platform.settings.section import Section

Corner = Literal["top-left", "top-right", "bottom-left", "bottom-right"]
Direction = Literal["across", "down"]
Headers = Literal["both", "top", "left", "none"]


class ArraySettings(Section):
    """What can be stated for a whole cohort, and again for one slide."""

    layout: str | None = Field(None, min_length=1)
    """The layout sheet, in the cohort's folder; by default `layouts/<slide>.*`, else `layout.*`."""
    worksheet: str | None = Field(None, min_length=1)
    """The worksheet of an Excel layout; by default the only one, or the one named as the slide."""
    headers: Headers | None = None
    """Where a grid-shaped sheet labels its rows and columns; by default this is recognised."""
    sectors: list[list[str]] | None = None
    """How the sectors of a sheet with one row per core lie, such as `[["A", "B"], ["C", "D"]]`."""
    first_corner: Corner | None = None
    """The corner of the overview at which the sheet's first row and first column meet."""
    rows_run: Direction | None = None
    """Whether a row of the sheet runs `"across"` or `"down"` the overview."""


class TmaSlideSettings(ArraySettings):
    missing_rows: list[str | int] | None = None
    """All the rows of the sheet that have no core left on this slide; `[]` if there are none."""
    missing_columns: list[str | int] | None = None
    """All the columns of the sheet that have no core left on this slide."""


class TmaSettings(ArraySettings):
    core_diameter_mm: float | None = Field(None, ge=0.1, le=10)
    """Diameter of a core; by default it is measured on each slide."""
    blank_words: list[str] = Field(["blank", "empty", "none", "gap", "na", "n/a", "-"])
    """What the sheet says, besides nothing, where no core was placed."""
    control_words: list[str] = Field(
        [
            *("control", "ctrl", "marker", "orientation", "ink", "x"),
            *("liver", "kidney", "tonsil", "placenta", "spleen"),
        ]
    )
    """Words that mark a core as a control or marker, and so no patient's."""
    slides: dict[str, TmaSlideSettings] = Field(default_factory=dict)
    """Settings for single slides, by their path in the slides folder."""

    def for_slide(self, slide_file: str) -> TmaSlideSettings:
        """The slide's own settings, with the cohort's where it states none."""
        shared = self.model_dump(include=set(ArraySettings.model_fields))
        own = self.slides.get(slide_file, TmaSlideSettings()).model_dump(exclude_none=True)
        return TmaSlideSettings(**(shared | own))
