"""Whether the published tables lag behind the study. Quick when they do not."""

from contextlib import suppress

from histo_platform.clinical.files import clinical_files
from histo_platform.errors import HistoError
from histo_platform.store.files import hash_files
from histo_platform.store.snapshots import (
    CohortSummary,
    has_edits_to_carry,
    published_summary,
    settings_id,
)
from histo_platform.store.study import Study


def lag(study: Study) -> str | None:
    """What the tables lack. Slides that arrived since are not looked for: that lists folders."""
    if not (summary := published_summary(study)):
        return None
    if summary.get("settings_id") != settings_id(study) and _settings_matter(study):
        return "The tables are from before histo.toml was changed."
    for name, cohort in summary["cohorts"].items():
        if _clinical_has_changed(study, name, cohort):
            return f"The tables are from before the clinical table of {name} was changed."
        if cohort["had_pending"]:
            return f"The tables lack slides of {name} that are yet to be embedded."
    if has_edits_to_carry(study):
        return "The tables lack what a client made while they were being replaced."
    return None


def _settings_matter(study: Study) -> bool:
    from histo_platform.pipeline.planning.plan import make_plan

    with suppress(HistoError):
        return bool(make_plan(study).stale_cohorts())
    return True


def _clinical_has_changed(study: Study, name: str, cohort: CohortSummary) -> bool:
    paths = clinical_files(study.cohort_folder(name), study.settings.cohort(name).clinical)
    with suppress(OSError):  # A run names the file that cannot be read.
        return bool(cohort["clinical_hash"] != (hash_files(paths) if paths else None))
    return False
