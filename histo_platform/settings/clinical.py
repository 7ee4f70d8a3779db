"""`[cohorts.NAME.clinical]`: where a cohort's clinical table is, and what its columns mean."""

from histo_platform.settings.section import Section


class ClinicalSettings(Section):
    files: list[str] | None = None
    """Tables in the cohort's folder, joined by patient; by default the one named `clinical`."""
