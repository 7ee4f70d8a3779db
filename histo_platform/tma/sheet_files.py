"""Which layout sheet belongs to which slide. No file is opened."""

from pathlib import Path, PurePosixPath

from histo_platform.settings.tma import TmaSettings
from histo_platform.sheets import SHEET_SUFFIXES

OWN_LAYOUTS = "layouts"
COHORT_LAYOUT = "layout"


def layout_files(cohort_folder: Path, slide_file: str, settings: TmaSettings) -> list[Path]:
    """The existing sheets that claim this slide; more than one is for the user to settle.

    The sheet that the settings name comes first, then `layouts/<slide>.*`, then `layout.*`.
    """
    if stated := settings.for_slide(slide_file).layout:
        return [cohort_folder / stated] if (cohort_folder / stated).is_file() else []
    slide = PurePosixPath(slide_file)
    own = _sheets_named(cohort_folder / OWN_LAYOUTS / slide.parent, {slide.stem, slide.name})
    return own or _sheets_named(cohort_folder, {COHORT_LAYOUT, COHORT_LAYOUT.title()})


def _sheets_named(folder: Path, stems: set[str]) -> list[Path]:
    if not folder.is_dir():
        return []
    return sorted(
        path
        for path in folder.iterdir()
        if path.stem in stems and path.suffix.lower() in SHEET_SUFFIXES
    )
