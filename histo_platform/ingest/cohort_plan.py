"""One cohort as the planner sees it: its slides, and a hash of each of its inputs."""

import os
import re
import shlex
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from histo_platform.annotations.files import annotation_files, annotation_stamps
from histo_platform.clinical.files import clinical_files, unread_table_notes
from histo_platform.errors import SheetError
from histo_platform.ingest.forgotten_slides import is_forgotten
from histo_platform.ingest.imported import import_recipe, import_refusal
from histo_platform.ingest.manifest import Entry, make_manifest
from histo_platform.ingest.planned_slide import PlannedSlide, slide_id
from histo_platform.ingest.recipe import (
    assumed_normalization_notes,
    recipes_for,
)
from histo_platform.ingest.slide_sheet import SlideSheet, Stated, read_slide_sheet
from histo_platform.ingest.vanished import (
    OUT_OF_SIGHT,
    Vanished,
)
from histo_platform.slides.formats import SlideFile
from histo_platform.store.files import digest, hash_files
from histo_platform.store.forgotten import Forgotten, read_forgotten
from histo_platform.store.paths import result_path
from histo_platform.store.records import SlideRecord
from histo_platform.store.regions import read_region_sets
from histo_platform.store.study import Study
from histo_platform.tma.sheet_files import layout_files
from histo_platform.wording import counted


@dataclass(frozen=True)
class CohortPlan:
    study: Study
    name: str
    slides: list[PlannedSlide]
    vanished: Vanished
    notes: list[str] = field(default_factory=list)
    clinical_hash: str | None = None
    annotations: dict[str, list[Path]] = field(default_factory=dict)
    """By slide file."""
    inputs: dict[str, str] = field(default_factory=dict)
    """A hash of each kind of input to this cohort's tables, under the name that users know."""
    forgotten: Forgotten = field(default_factory=Forgotten)

    @cached_property
    def manifest(self) -> list[Entry]:
        """An entry for each slide that is not waiting to be processed, in order of file."""
        return make_manifest(self.study, self.name, self.slides)

    @property
    def removed(self) -> list[str]:
        """Slides whose records are to go."""
        return [record.slide_id for record in self.vanished.removed]

    def without_removed(self) -> "CohortPlan":
        """Return it as it is once those records are gone."""
        return replace(self, vanished=replace(self.vanished, removed=[]))

    @property
    def held(self) -> int:
        return len(self.vanished.held)

    @cached_property
    def awaited(self) -> int:
        """Slides that belong in its results, but are not embedded under these settings yet."""
        return sum(slide.is_awaited or slide.refusal == OUT_OF_SIGHT for slide in self.slides)

    @property
    def pending(self) -> list[PlannedSlide]:
        return [slide for slide in self.slides if slide.stale]

    @property
    def held_warning(self) -> str | None:
        if not self.held:
            return None
        return (
            f"Over half of its slides ({self.held:,}) have vanished, as they would on an "
            "unmounted share, so nothing is removed. If you removed them, run "
            f"`histo run --confirm-removal {shlex.quote(self.name)}`."
        )


def plan_cohort(
    study: Study,
    space: dict[str, Any],
    name: str,
    found: list[SlideFile],
    records: dict[str, SlideRecord],
    vanished: Vanished,
    damaged: frozenset[str],
) -> CohortPlan:
    """Match a cohort's files with their records, patients and annotations."""
    files: dict[str, SlideFile | None] = {file.file: file for file in found}
    for record in [*vanished.held, *(record for record in records.values() if record.imported)]:
        files.setdefault(record.file, None)
    forgotten = read_forgotten(study.cohort_folder(name))
    slides, notes = _plan_slides(study, space, name, files, records, forgotten)
    if forgotten and not study.settings.cohort(name).tma:
        gone = {
            s.file: s.record
            for s in slides
            if is_forgotten(s, forgotten, study.slides_folder(name))
        }
        slides = [slide for slide in slides if slide.file not in gone]
        vanished = replace(vanished, removed=[*vanished.removed, *filter(None, gone.values())])
        notes += [
            f"Not read, since their patient was forgotten: {counted(len(gone), 'slide')}."
        ] * bool(gone)
    if damaged:
        slides = [_with_damage(slide, damaged) for slide in slides]
    if not found and not os.access(study.slides_folder(name), os.R_OK):
        notes.append(f"The folder {study.slides_folder(name)} is missing or cannot be read.")
    notes += unread_table_notes(study.cohort_folder(name), study.settings.cohort(name).clinical)
    annotations = annotation_files(
        study.cohort_folder(name),
        [(s.file, s.stem) for s in slides],
        partial(forgotten.has, "name"),
    )
    clinical_hash = _clinical_hash(study, name)
    cohort = CohortPlan(
        study, name, slides, vanished, notes, clinical_hash, annotations, forgotten=forgotten
    )
    return replace(cohort, inputs=_inputs(study, cohort))


def _with_damage(slide: PlannedSlide, damaged: frozenset[str]) -> PlannedSlide:
    """Mark a slide whose stored result is damaged. It fails if it cannot be embedded again."""
    if not slide.record or not slide.result:
        return slide
    if (place := result_path(slide.result.result_id)) not in damaged:
        return slide
    if slide.found and not slide.record.imported:
        return replace(slide, is_damaged=True)
    remedy = "Import them again" if slide.record.imported else "Bring its file back"
    refusal = (
        f"Its stored embeddings are damaged, and cannot be computed again. {remedy}, or restore "
        f".histo/{place} from a backup."
    )
    return replace(slide, is_damaged=True, refusal=refusal)


def _plan_slides(
    study: Study,
    space: dict[str, Any],
    cohort: str,
    files: dict[str, SlideFile | None],
    records: dict[str, SlideRecord],
    forgotten: Forgotten,
) -> tuple[list[PlannedSlide], list[str]]:
    settings = study.settings.cohort(cohort)
    try:
        sheet, sheet_error = (
            read_slide_sheet(study.cohort_folder(cohort), list(files), forgotten),
            None,
        )
    except SheetError as error:
        sheet, sheet_error = SlideSheet(), str(error)
    recipes = cache(lambda mpp: recipes_for(study, space, cohort, mpp))
    of_imports, unstated = import_recipe(space), Stated()
    slides = []
    for file, found in sorted(files.items()):
        stated = sheet.by_file.get(file, unstated)
        record = records.get(file)
        fitting, unfit = recipes(stated.mpp), found and found.unsupported
        if record and record.imported:
            fitting, unfit = [of_imports], import_refusal(record, of_imports)
        patient, refusal = stated.patient_id, unfit or sheet_error
        if not patient and settings.patient_pattern and not settings.tma:
            patient = _patient_by_pattern(settings.patient_pattern, file)
            if not patient:
                refusal = refusal or (
                    f"patient_pattern = '{settings.patient_pattern}' finds no patient in its "
                    "path. Rename the file, fix the pattern, or give its patient in slides.csv."
                )
        if not found and record and not record.imported and record.result:
            fits = record.recipe_id in [
                r.id for latest in fitting for r in (latest, *latest.earlier)
            ]
            refusal = refusal or (None if fits else OUT_OF_SIGHT)
        slides.append(
            PlannedSlide(
                slide_id=record.slide_id
                if record and not record.imported
                else slide_id(cohort, file),
                cohort=cohort,
                file=file,
                found=found,
                record=record,
                recipes=fitting,
                stated_patient=patient,
                stated_site=stated.site or settings.site,
                refusal=refusal,
            )
        )
    has_own_embeddings = any(record.result and not record.imported for record in records.values())
    return slides, [
        *sheet.notes,
        *(assumed_normalization_notes(study) if has_own_embeddings else []),
    ]


def _patient_by_pattern(pattern: str, file: str) -> str | None:
    match = re.search(pattern, file)
    return match[match.re.groups] if match else None


def _clinical_hash(study: Study, cohort: str) -> str | None:
    try:
        paths = clinical_files(study.cohort_folder(cohort), study.settings.cohort(cohort).clinical)
        return hash_files(paths) if paths else None
    except (SheetError, OSError) as error:
        # Reading the table reports the error; here it only has to count as a change.
        return digest(str(error))


def _inputs(study: Study, cohort: CohortPlan) -> dict[str, str]:
    settings, folder = study.settings.cohort(cohort.name), study.cohort_folder(cohort.name)
    layouts = [
        hash_files(layout_files(folder, slide.file, settings.tma))
        for slide in cohort.slides
        if settings.tma
    ]
    slides = [slide.state for slide in cohort.slides if not slide.is_awaited]
    return {
        "settings": digest(settings.model_dump()),
        "clinical table": digest(cohort.clinical_hash),
        "slides or slide sheet": digest(slides, cohort.held, cohort.notes),
        "layout sheets": digest(layouts),
        "annotations": digest(annotation_stamps(cohort.annotations)),
        "forgotten patients": digest(cohort.forgotten.patients),
        "regions": digest(read_region_sets(study, cohort.name)),
    }
