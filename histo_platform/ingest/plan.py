"""What is stale, for the sensor, the schedule and the command line alike. Opens no slide."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from histo_platform.errors import SettingsError
from histo_platform.ingest.cohort_plan import CohortPlan, plan_cohort
from histo_platform.ingest.imported import pair_imports
from histo_platform.ingest.planned_slide import PlannedSlide
from histo_platform.ingest.recipe import (
    embedding_space,
)
from histo_platform.ingest.vanished import (
    find_vanished,
    stamps_of,
)
from histo_platform.settings.study import NO_EFFECT_ON_RESULTS
from histo_platform.slides.formats import Listing, SlideFile, list_folder
from histo_platform.store.classifiers import classifiers_stamp
from histo_platform.store.cluster_models import ModelState, read_state
from histo_platform.store.code_version import code_version
from histo_platform.store.damage import Findings, finding_damage
from histo_platform.store.files import digest
from histo_platform.store.label_log import Edit, read_edits
from histo_platform.store.model_file import received_model_hash
from histo_platform.store.pretraining import pretraining_stamp
from histo_platform.store.records import SlideRecord, damaged_records, read_records
from histo_platform.store.reviewed_clusters import Review, current_review
from histo_platform.store.snapshots import (
    Summary,
    has_edits_to_carry,
    is_in_place,
    published_paths,
    published_summary,
)
from histo_platform.store.study import Study

MAX_SLIDES = 100_000


@dataclass(frozen=True)
class Plan:
    study: Study
    space: dict[str, Any]
    cohorts: list[CohortPlan]
    models: ModelState
    records: list[SlideRecord]
    edits: list[Edit]
    damaged: frozenset[str]
    """Places of the stored folders that are in use, but were deleted or cut short."""
    listings: dict[str, Listing]
    """What each cohort's slides folder holds."""

    @cached_property
    def review(self) -> Review:
        return current_review(self.study, self.models, self.edits)

    def reread(self, study: Study | None = None) -> "Plan":
        """Return it with the cluster state and the summary as they are now, without listing files.

        `study` is another analysis that has the same embeddings.
        """
        return replace(self, study=study or self.study, models=read_state(study or self.study))

    @property
    def slides(self) -> list[PlannedSlide]:
        return [slide for cohort in self.cohorts for slide in cohort.slides]

    @property
    def cohort_names(self) -> list[str]:
        return [cohort.name for cohort in self.cohorts]

    def check_cohorts(self, names: Iterable[str]) -> None:
        """Refuse a name that a user gave, if no cohort has it."""
        if unknown := [name for name in names if name not in self.cohort_names]:
            known = ", ".join(self.cohort_names)
            raise SettingsError(f"'{unknown[0]}' is not a cohort. Use one of: {known}.")

    @property
    def waiting_for_slides(self) -> str:
        folder = self.study.slides_folder(self.cohorts[0].name if self.cohorts else "<cohort>")
        return f"Waiting for slides. Put them in {folder}"

    @cached_property
    def shared_id(self) -> str:
        """A hash of all that every cohort's tables may depend on."""
        settings = self.study.main_settings.model_dump(exclude={"cohorts", *NO_EFFECT_ON_RESULTS})
        settings["model"] = received_model_hash(self.study)
        return digest(
            code_version(), self.space, settings, asdict(self.models), list(map(vars, self.edits))
        )

    @cached_property
    def training_id(self) -> str:
        """Changes with the tables of classifiers and pre-training, which no cohort depends on."""
        return digest(classifiers_stamp(self.study), pretraining_stamp(self.study))

    @cached_property
    def published(self) -> Summary | None:
        return published_summary(self.study)

    def stale_cohorts(self) -> list[CohortPlan]:
        if not self.published or self.published["shared_id"] != self.shared_id:
            return self.cohorts
        if self.damaged and self.damaged.intersection(published_paths(self.study)):
            return self.cohorts
        return [cohort for cohort in self.cohorts if not self._is_published(cohort)]

    def failed_cohorts(self) -> list[CohortPlan]:
        """List those with a step that failed. A run that a person starts tries them again."""
        if (self.published or {}).get("errors"):  # Of a step that they all need.
            return self.cohorts
        shown = self.published["cohorts"] if self.published else {}
        return [cohort for cohort in self.cohorts if shown.get(cohort.name, {}).get("errors")]

    def needs_publishing(self) -> bool:
        return (
            not self.published
            or self.published["shared_id"] != self.shared_id
            or self.published.get("training_id") != self.training_id
            or list(self.published["cohorts"]) != self.cohort_names
            or bool(self.stale_cohorts())
            or has_edits_to_carry(self.study)
            or not is_in_place(self.study)
        )

    @property
    def lost_records(self) -> list[Path]:
        """Damaged records that no slide file replaces, as those of imported embeddings."""
        known = {r.slide_id for r in self.records} | {slide.slide_id for slide in self.slides}
        return damaged_records(self.study, known)

    def _is_published(self, cohort: CohortPlan) -> bool:
        shown = (self.published or {})["cohorts"].get(cohort.name)
        folder = self.study.report_folder(cohort.name)
        return (
            shown is not None
            and not cohort.removed
            and not (shown["had_pending"] and not cohort.awaited)
            and shown.get("inputs") == cohort.inputs
            and all((folder / file).exists() for file in shown["report_files"])
        )


def make_plans(
    study: Study, confirmed_removals: tuple[str, ...] = (), verify: bool = False
) -> dict[str, Plan]:
    """Plan every analysis of a study, by name. Those that share embeddings share the work."""
    plans: dict[str, Plan] = {}
    for name, each in study.analyses.items():
        if each.embeddings_owner == name:
            plans[name] = make_plan(each, confirmed_removals, verify)
        else:
            plans[name] = plans[each.embeddings_owner].reread(each)
    return plans


def stale_cohort_names(plans: Mapping[str, Plan], retry: bool = False) -> list[str]:
    """Name the cohorts that are stale in any analysis. `retry` adds those with a failed step."""
    found = ([*plan.stale_cohorts(), *plan.failed_cohorts() * retry] for plan in plans.values())
    return sorted({cohort.name for cohorts in found for cohort in cohorts})


def make_plan(study: Study, confirmed_removals: tuple[str, ...] = (), verify: bool = False) -> Plan:
    """Compare a study's files with what is stored. `verify` also looks for damaged results."""
    with finding_damage(study, verify) as find_damage:
        return _make_plan(study, confirmed_removals, find_damage)


def _make_plan(study: Study, confirmed_removals: tuple[str, ...], find_damage: Findings) -> Plan:
    space = embedding_space(study)
    records: dict[str, dict[str, SlideRecord]] = defaultdict(dict)
    stored = list(read_records(study).values())
    for record in stored:
        records[record.cohort][record.file] = record
    names = sorted({*study.cohorts(), *records})
    _check_cohort_names(study, names, confirmed_removals)
    listings = {name: _list_folder(study, name) for name in names}
    found = {name: list(map(_refuse_unless_text, listings[name].slides)) for name in names}
    if (count := sum(map(len, found.values()))) > MAX_SLIDES:
        raise SettingsError(
            f"{study.root} has {count:,} slides, and the limit is {MAX_SLIDES:,}. If these are "
            "ready-cut tiles, set tile_folders = true for their cohort; else split the study."
        )
    for name in names:
        records[name] = pair_imports(records[name], found[name], space)
    stamps, shown = stamps_of(found.values()), (published_summary(study) or {}).get("cohorts", {})
    damaged, cohorts = find_damage(stored), []
    for name in names:
        present, size = {file.file for file in found[name]}, shown.get(name, {}).get("out_of")
        vanished = find_vanished(records[name], present, stamps, size, name in confirmed_removals)
        cohorts.append(
            plan_cohort(study, space, name, found[name], records[name], vanished, damaged)
        )
    return Plan(
        study, space, cohorts, read_state(study), stored, read_edits(study), damaged, listings
    )


def _check_cohort_names(study: Study, names: list[str], confirmed: tuple[str, ...]) -> None:
    settings = study.settings
    mentions = [(f"[cohorts.{name}]", name) for name in settings.cohorts]
    mentions += [("[clusters] fit_on", name) for name in settings.clusters.fit_on or []]
    mentions += [("--confirm-removal", name) for name in confirmed]
    for name, cohort in settings.cohorts.items():
        if cohort.validate_with is not None:
            mentions.append((f"[cohorts.{name}] validate_with", cohort.validate_with))
    for key, name in mentions:
        if name not in names:
            raise SettingsError(
                f"{key} names '{name}', which is not a cohort. Make the folder "
                f"{study.cohort_folder(name)}, or use one of: {', '.join(names) or '(none yet)'}."
            )


def _list_folder(study: Study, cohort: str) -> Listing:
    folder = study.slides_folder(cohort)
    try:
        return list_folder(folder, study.settings.cohort(cohort).tile_folders)
    except OSError:
        return Listing(folder, [], [])


def _refuse_unless_text(slide: SlideFile) -> SlideFile:
    """A name in an old encoding, as on some shares, cannot be put in a table."""
    if slide.file.isascii():
        return slide
    file, stem = (
        os.fsencode(name).decode(errors="backslashreplace") for name in (slide.file, slide.stem)
    )
    if file == slide.file:
        return slide
    return replace(slide, file=file, stem=stem, unsupported="Its name is not UTF-8. Rename it.")
