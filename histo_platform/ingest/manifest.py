"""The `slides` table of one cohort: whose each slide is, and which are copies of another."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import PurePosixPath
from typing import Literal

from histo_platform.errors import SheetError
from histo_platform.ingest.planned_slide import PlannedSlide
from histo_platform.store.records import SlideResult
from histo_platform.store.study import Study
from histo_platform.wording import some_of

Status = Literal["ok", "empty", "failed", "duplicate"]


@dataclass
class Entry:
    slide: PlannedSlide
    patient_id: str | None
    status: Status
    reason: str | None = None

    @property
    def result(self) -> SlideResult:
        assert self.slide.result, "only failed slides lack a result"
        return self.slide.result

    @property
    def n_tiles(self) -> int:
        """Its rows in `tiles` and in `embeddings`."""
        return self.result.n_tiles if self.status == "ok" else 0

    @property
    def site(self) -> str | None:
        """The hospital that the slide comes from, as stated; else its scanner."""
        return self.slide.stated_site or (self.slide.result.scanner if self.slide.result else None)


def make_manifest(study: Study, cohort: str, slides: list[PlannedSlide]) -> list[Entry]:
    """Make an entry for each slide that is not waiting to be processed."""
    patients = {} if study.settings.cohort(cohort).tma else patients_of(slides)
    entries = {s.file: _entry(s, patients.get(s.file)) for s in slides if s.result or s.failure}
    copies: dict[str | None, list[Entry]] = defaultdict(list)
    for entry in entries.values():
        if entry.status == "ok":
            copies[_content(entry.slide)].append(entry)
    known_patients = cache(lambda: _clinical_patients(study, cohort))
    for group in copies.values():
        if len(group) > 1:
            entries |= {entry.slide.file: entry for entry in _count_once(group, known_patients)}
    return list(entries.values())


def lone_entry(study: Study, slide: PlannedSlide) -> Entry:
    """Make a processed slide's entry without looking at the others, which may be its copies."""
    is_tma = study.settings.cohort(slide.cohort).tma
    return _entry(slide, None if is_tma else slide.stated_patient or slide.stem)


def with_failures(manifest: list[Entry], reasons: Mapping[str, str | None]) -> list[Entry]:
    """Mark slides as failed, by file. A microarray fails later than it is listed here."""
    return [
        replace(entry, status="failed", reason=reasons[entry.slide.file])
        if entry.slide.file in reasons
        else entry
        for entry in manifest
    ]


def usable(manifest: list[Entry]) -> list[Entry]:
    """Keep the slides whose tiles count."""
    return [entry for entry in manifest if entry.status == "ok"]


def _entry(slide: PlannedSlide, patient_id: str | None) -> Entry:
    if not slide.result:
        return Entry(
            slide, slide.stated_patient if slide.refusal else patient_id, "failed", slide.failure
        )
    if slide.result.n_tiles:
        return Entry(slide, patient_id, "ok")
    return Entry(slide, patient_id, "empty", slide.result.empty_reason)


def _content(slide: PlannedSlide) -> str:
    return slide.content_hash or slide.file


def patients_of(slides: list[PlannedSlide]) -> dict[str, str]:
    """Give each file its patient: the one stated, or else the file's stem.

    The stem gets its folder where different scans in different folders share it.
    """
    sharing: dict[str, list[PlannedSlide]] = defaultdict(list)
    for slide in slides:
        if not slide.stated_patient:
            sharing[slide.stem].append(slide)
    patients = {slide.file: slide.stated_patient for slide in slides if slide.stated_patient}
    for stem, group in sharing.items():
        folders = [PurePosixPath(slide.file).parent for slide in group] if group[1:] else []
        # A stray thumbnail, which fails or is empty, must not rename its slide's patient.
        tiled = [
            index for index, slide in enumerate(group) if slide.result and slide.result.n_tiles
        ]
        scans = {_content(group[index]) for index in tiled}
        apart = len(scans) > 1 and len({folders[index] for index in tiled}) > 1
        for index, slide in enumerate(group):
            patients[slide.file] = str(folders[index] / stem) if apart else stem
    return patients


def _count_once(group: list[Entry], known_patients: Callable[[], set[str]]) -> list[Entry]:
    """Keep one of identical files, unless someone has said that they are different patients'.

    A stem alone says so only if the clinical table knows it: `A copy.svs` is no patient.
    """
    credited = [e for e in group if e.slide.stated_patient or e.patient_id in known_patients()]
    patients = sorted({entry.patient_id for entry in credited if entry.patient_id})
    if len(patients) > 1:
        reason = (
            f"The identical files {some_of([entry.slide.file for entry in group])} are credited "
            f"to different patients ({some_of(patients)}). Remove the wrong one, or fix "
            "slides.csv."
        )
        return [replace(entry, status="failed", reason=reason) for entry in group]
    kept = min(credited or group, key=lambda entry: (len(entry.slide.file), entry.slide.file))
    reason = f"The same bytes as {kept.slide.file}, which is counted instead."
    return [
        Entry(entry.slide, kept.patient_id, "duplicate", reason)
        for entry in group
        if entry is not kept
    ]


def _clinical_patients(study: Study, cohort: str) -> set[str]:
    from histo_platform.clinical.patients import read_clinical

    settings = study.settings.cohort(cohort).clinical
    try:
        return set(read_clinical(study.cohort_folder(cohort), settings).patient_ids)
    except SheetError:
        return set()  # Reported with the cohort's patients, and no model is fitted meanwhile.
