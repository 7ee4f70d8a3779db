"""Which files hold a cohort's clinical data. None is opened."""

from pathlib import Path

from histo_platform.settings.clinical import ClinicalSettings
from histo_platform.sheets import EXCEL_SUFFIXES

_NAMES = {f"clinical{suffix}" for suffix in (".csv", ".tsv", ".txt", *EXCEL_SUFFIXES)}


def clinical_files(cohort_folder: Path, settings: ClinicalSettings) -> list[Path]:
    """The files named in the settings, whether or not they exist; else those named `clinical`."""
    if settings.files:
        return [cohort_folder / name for name in settings.files]
    return sorted(path for path in cohort_folder.glob("*") if path.name.lower() in _NAMES)
