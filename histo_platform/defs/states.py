"""What Dagster should show of each asset and partition, according to the study's store."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any, Literal, NamedTuple

import dagster as dg

from histo_platform.defs.location import Location
from histo_platform.defs.metadata import review_link, step_metadata, thumbnail
from histo_platform.ingest.manifest import Entry, with_failures
from histo_platform.ingest.plan import Plan
from histo_platform.ingest.planned_slide import PlannedSlide, cohort_key
from histo_platform.ingest.quality import quality_warnings, tissue_mm2
from histo_platform.settings.analysis import MAIN
from histo_platform.steps.evaluation import published_step, targets_of
from histo_platform.steps.registry import STEPS
from histo_platform.steps.step import SLIDE_ASSETS
from histo_platform.store.files import digest
from histo_platform.store.paths import THUMBNAIL, result_folder
from histo_platform.store.step_results import read_stored
from histo_platform.store.study import Study

READABLE, ENOUGH_TISSUE = "readable", "enough_sharp_tissue"


@dataclass(frozen=True)
class Details:
    metadata: dict[str, Any] = field(default_factory=dict)
    checks: Mapping[str, str | None] = field(default_factory=dict)
    """By check: what is wrong, or None if it passes."""


class State(NamedTuple):
    key: dg.AssetKey
    partition: str | None
    status: Literal["done", "failed", "missing"]
    version: str = ""
    """Changes whenever the details do."""
    details: Callable[[], Details] = Details
    """Called only if they are to be recorded, since they hold pictures."""
    reason: str = ""
    """Why it failed."""
    needs: Collection[dg.AssetKey] = ()
    """The assets that it is made from."""
    is_synced: bool = False
    """Whether the lineage must show it as up to date. It judges only unpartitioned assets."""


def study_states(location: Location, plans: Mapping[str, Plan]) -> Iterator[State]:
    """Yield the state of every asset and partition."""
    for analysis, name, cohort in targets_of(plans):
        yield _step_state(location, plans[analysis], name, cohort)
    for analysis, plan in plans.items():
        if plan.study.embeddings_owner == analysis:
            yield from slide_states(location, plan.study, _entries(plan))


def asset_keys(location: Location, study: Study) -> set[dg.AssetKey]:
    """List the assets of all the study's analyses."""
    return {
        location.key(each, name)
        for each in study.analyses.values()
        for name in (*SLIDE_ASSETS, *(step.name for step in STEPS.values() if step.applies(each)))
    }


def slide_assets_of(study: Study) -> tuple[str, ...]:
    """List the assets by slide that an analysis has of its own."""
    if study.analysis == MAIN:
        return SLIDE_ASSETS
    return SLIDE_ASSETS[1:] if study.embeddings_owner == study.analysis else ()


def slide_states(
    location: Location, study: Study, slides: Iterable[tuple[PlannedSlide, Entry | None]]
) -> Iterator[State]:
    """Yield each slide's state in each asset. Without an entry, it is waiting to be embedded."""
    keys = {asset: location.key(study, asset) for asset in SLIDE_ASSETS}
    needs = {"slides": [], "tiles": [keys["slides"]], "embeddings": [keys["tiles"]]}
    for (slide, entry), asset in product(slides, slide_assets_of(study)):
        state = partial(State, keys[asset], slide.slide_id, needs=needs[asset])
        if not entry:
            yield state("missing")
        elif entry.status == "failed":
            # The UI shows these over those of the last success, so they replace its status.
            why = {"file": slide.file, "failed because": entry.reason} | (
                {"status": entry.status} if asset == "slides" else {"tiles": 0}
            )
            details = partial(Details, why, {READABLE: entry.reason} if asset == "slides" else {})
            yield state("failed", digest(entry.reason), details, f"{slide.name}: {entry.reason}")
        else:
            version = entry.result.result_id
            if asset == "slides" or entry.status == "duplicate":
                version = digest(version, entry.status, entry.reason, entry.patient_id, entry.site)
            yield state("done", version, partial(_slide_details, study, entry, asset))


def _entries(plan: Plan) -> Iterator[tuple[PlannedSlide, Entry | None]]:
    for cohort in plan.cohorts:
        manifest = cohort.manifest
        published = (plan.published or {}).get("cohorts", {}).get(cohort.name, {})
        if published.get("inputs") == cohort.inputs:
            manifest = with_failures(manifest, published.get("failed", {}))
        elif cohort.forgotten and plan.study.settings.cohort(cohort.name).tma:
            continue  # Its pictures may show forgotten cores until it is published.
        by_file = {entry.slide.file: entry for entry in manifest}
        yield from ((slide, by_file.get(slide.file)) for slide in cohort.slides)


def _slide_details(study: Study, entry: Entry, asset: str) -> Details:
    slide, result, tiles = entry.slide, entry.result, study.settings.tiles
    metadata: dict[str, Any]
    if asset == "embeddings":
        encoder = study.settings.encoder.name
        return Details({"tiles": entry.n_tiles, "dimensions": result.dim, "encoder": encoder})
    if asset == "slides":
        metadata = {
            "cohort": slide.cohort,
            "file": slide.file,
            "patient": entry.patient_id,
            "site": entry.site,
            "status": entry.status,
            "reason": entry.reason,
            "pixels": result.width and f"{result.width:,} x {result.height:,}",
            "microns per pixel": result.mpp,
            "scanner": result.scanner,
        }
        return Details({k: v for k, v in metadata.items() if v is not None}, {READABLE: None})
    overlay = result_folder(study.storage, result.result_id) / THUMBNAIL
    metadata = {
        "tiles": entry.n_tiles,
        "tissue (mm²)": round(tissue_mm2(result, tiles), 2),
        **{f"dropped for {reason}": count for reason, count in result.dropped.items()},
        "tile grid": thumbnail(overlay),
        "in the review app": review_link(study, f"slides/{slide.slide_id}"),
        "larger picture": dg.MetadataValue.path(overlay),
    }
    return Details(metadata, {ENOUGH_TISSUE: " ".join(quality_warnings(result, tiles)) or None})


def _step_state(location: Location, plan: Plan, name: str, cohort: str | None) -> State:
    study, summary = plan.study, plan.published or {}
    state = partial(
        State,
        location.key(study, name),
        cohort and cohort_key(cohort),
        needs=location.needs(study, name),
    )
    if not (published := published_step(summary, name, cohort)):
        return state("missing")
    reason = "\n".join([*published["errors"], *published["blocked_by"]])

    def details() -> Details:
        stored = read_stored(study, published["id"]) if published["id"] else None
        metadata = step_metadata(study, cohort, stored, location.is_standalone) if stored else {}
        if reason:
            return Details(
                {"failed because": reason, **metadata}, dict.fromkeys(STEPS[name].checks, reason)
            )
        return Details(metadata, stored.warnings if stored else {})

    if reason:
        where = f"{cohort}: " if cohort else ""
        return state("failed", digest(published["id"], reason), details, where + reason)
    if not published["id"]:
        return state("missing")
    is_synced = bool(summary.get("shared_id")) and not cohort
    return state("done", published["id"], details, is_synced=is_synced)
