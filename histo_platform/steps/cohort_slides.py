"""The step that lists a cohort's slides, with their patients, tiles and embeddings."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from histo_platform.ingest.manifest import Entry, usable, with_failures
from histo_platform.ingest.plan import Plan
from histo_platform.ingest.recipe import normalization_used
from histo_platform.steps.step import Context, shared, step
from histo_platform.store import paths
from histo_platform.store.frames import typed_frames
from histo_platform.store.step_results import Output, Stored
from histo_platform.store.tables import (
    COHORT,
    PATIENT_ID,
    SLIDE_ID,
    TILE_ID,
    Column,
    Table,
)

_FAILED_SHOWN = 50

SLIDES = Table(
    "slides",
    "One row per slide file that has been looked at",
    (
        SLIDE_ID,
        COHORT,
        Column("file", "VARCHAR", "Path relative to the cohort's slides folder"),
        Column("patient_id", "VARCHAR", "The patient, as text; null for a tissue microarray"),
        Column("status", "VARCHAR", "ok, empty (no tiles), failed or duplicate"),
        Column("reason", "VARCHAR", "Why the slide is not ok, and what to do about it"),
        Column("mpp", "DOUBLE", "Microns per pixel at level 0"),
        Column("width", "INTEGER", "Width in level-0 pixels"),
        Column("height", "INTEGER", "Height in level-0 pixels"),
        Column("n_tiles", "INTEGER", "Rows of this slide in tiles and in embeddings"),
        Column("n_tissue_tiles", "INTEGER", "The same without [tiles] sample; then an estimate"),
        Column("scanner", "VARCHAR", "The scanner's make, or else the file's format"),
        Column("site", "VARCHAR", "From slides.csv, else the cohort's settings, else the scanner"),
        Column("warning", "VARCHAR", "Set if a filter dropped over a fifth of its tissue"),
        Column("focus_plane", "INTEGER", "The plane of a focus stack that was read, from 0"),
    ),
)

TILES = Table(
    "tiles",
    "Where each embedded tile lies, and its quality; no pixels are stored",
    (
        SLIDE_ID,
        TILE_ID,
        Column("x", "INTEGER", "Left edge in level-0 pixels, on a grid anchored at 0,0"),
        Column("y", "INTEGER", "Top edge in level-0 pixels"),
        Column("size", "INTEGER", "Side in level-0 pixels"),
        Column("tissue", "FLOAT", "Share of the tile that is tissue, 0 to 1"),
        Column("sharpness", "FLOAT", "Higher is sharper; see [tiles] min_sharpness"),
        Column("pen", "FLOAT", "Share of the tile under pen marks, 0 to 1"),
        Column("core", "INTEGER", "The microarray core that holds the tile, if any"),
    ),
    kind="view by result",
)

DROPPED_TILES = Table(
    "dropped_tiles",
    "How many tiles quality control left out of each slide, by reason",
    (
        SLIDE_ID,
        Column("reason", "VARCHAR", "Why they were left out"),
        Column("n_tiles", "INTEGER", "Tiles left out for this reason; estimated, if sampled"),
    ),
)

EMBEDDINGS = Table(
    "embeddings",
    "The encoder's output for each tile",
    (
        SLIDE_ID,
        TILE_ID,
        Column("embedding", "FLOAT[n]", "The encoder's own output, stored as float16"),
    ),
    kind="view by result",
)

CORES = Table(
    "cores",
    "Each core found on a tissue microarray, and whose it is",
    (
        SLIDE_ID,
        Column("core", "INTEGER", "The core's number within its slide, as in tiles.core"),
        Column("sector", "VARCHAR", "Sector in the layout sheet"),
        Column("row", "VARCHAR", "Row in the layout sheet"),
        Column("column", "VARCHAR", "Column in the layout sheet"),
        Column("position", "VARCHAR", "The position as the overview picture labels it"),
        Column("kind", "VARCHAR", "patient, control, unlisted (in the sheet) or scrap"),
        PATIENT_ID,
        Column("x", "DOUBLE", "Centre, in level-0 pixels from the left"),
        Column("y", "DOUBLE", "Centre, in level-0 pixels from the top"),
        Column("radius", "DOUBLE", "Radius in level-0 pixels"),
        Column("n_tiles", "INTEGER", "Embedded tiles in the core"),
    ),
)

SLIDE_PROVENANCE = Table(
    "slide_provenance",
    "What each slide's tiles and embeddings were made from",
    (
        SLIDE_ID,
        Column("content_hash", "VARCHAR", "XXH3-128 of the slide's bytes, as xxh128sum prints it"),
        Column("result_id", "VARCHAR", "Name under which its tiles and embeddings are stored"),
        Column("settings", "VARCHAR", "The settings that shaped them, as JSON"),
        Column("weights_hash", "VARCHAR", "Hash of the encoder's weights"),
        Column("code_version", "VARCHAR", "Release and source hash of the code that made them"),
        Column(
            "normalize",
            "VARCHAR",
            "The mean and std that pixels were scaled with, as JSON; null for imported embeddings "
            "and where each slide has its own",
        ),
    ),
)


@dataclass(frozen=True)
class CohortSlides:
    """The slides that are not waiting to be embedded, and whose each is."""

    name: str
    entries: list[Entry]
    core_patients: Mapping[str, list[tuple[int, str]]]
    """By microarray slide: each core that has a patient."""

    @cached_property
    def usable(self) -> list[Entry]:
        return usable(self.entries)

    def patients_of(self, entry: Entry) -> dict[int, str]:
        """Return a slide's patients by core. An ordinary slide's tiles are all in core -1."""
        if entry.patient_id:
            return {-1: entry.patient_id}
        return dict(self.core_patients.get(entry.slide.slide_id, []))

    @cached_property
    def patient_sites(self) -> dict[str, list[str]]:
        """Every patient with a usable slide, and the sites of those slides in order of name."""
        sites: dict[str, set[str]] = defaultdict(set)
        for entry in self.usable:
            for patient in self.patients_of(entry).values():
                sites[patient].add(entry.site or "")
        return {patient: sorted(own) for patient, own in sorted(sites.items())}

    @cached_property
    def site_of(self) -> dict[str, str]:
        """Those patients' sites as models see them: several are joined into one of their own."""
        return {patient: " + ".join(own) for patient, own in self.patient_sites.items()}


@step(
    group="slides",
    needs=["embeddings"],
    tables=[SLIDES, TILES, DROPPED_TILES, EMBEDDINGS, CORES, SLIDE_PROVENANCE],
    inputs=lambda context: [context.plan.space, context.cohort.inputs],
)
def cohort_slides(context: Context) -> Output:
    """The cohort's slides as SQL shows them: whose each is, which failed, and which are copies.
    On microarrays, each core is credited to its patient.
    """
    entries, arrays = context.cohort.manifest, dict[str, Stored]()
    if context.settings.cohort(context.cohort.name).tma:
        from histo_platform.steps.microarrays import credit_microarrays

        entries, arrays = credit_microarrays(context.study, context.cohort, entries)
    ok, failed = usable(entries), {e.slide.file: e.reason for e in entries if e.status == "failed"}
    results = list(dict.fromkeys(paths.result_path(entry.result.result_id) for entry in ok))
    credited = {slide: stored for slide, stored in arrays.items() if stored.table_names}
    rows = {
        "slides": [_slide_row(entry) for entry in entries],
        "slide_provenance": _provenance_rows(context.plan, ok),
        "dropped_tiles": [
            {"slide_id": entry.slide.slide_id, "reason": reason, "n_tiles": n_tiles}
            for entry in entries
            if entry.status in ("ok", "empty")
            for reason, n_tiles in entry.result.dropped.items()
            if n_tiles
        ],
    }
    statuses, n_tiles = Counter[str](e.status for e in entries), sum(e.result.n_tiles for e in ok)
    dim = ok[0].result.dim if ok else None
    return Output(
        typed_frames([SLIDES, SLIDE_PROVENANCE, DROPPED_TILES], rows),
        links={
            "tiles": [f"{result}/{paths.TILES}" for result in results],
            "embeddings": [f"{result}/{paths.EMBEDDINGS}" for result in results],
            "cores": [stored.path_of("cores.parquet") for stored in credited.values()],
        },
        report_links={k: v for stored in arrays.values() for k, v in stored.report_files.items()},
        facts={"cores": {slide: stored.facts["patients"] for slide, stored in credited.items()}},
        errors=[
            f"No slide can be used: {len(failed):,} failed, {n:,} of them for this reason: {reason}"
            for reason, n in Counter(failed.values()).most_common(0 if ok else 1)
        ],
        metadata={
            "slides": len(entries),
            # Zeros too, since Dagster's UI fills a gap with the number from an earlier run.
            **{status: statuses[status] for status in ("ok", "empty", "duplicate", "failed")},
            "tiles": n_tiles,
            "failed slides": [f"{file}: {why}" for file, why in failed.items()][:_FAILED_SHOWN],
        },
        status={"slides": statuses, "tiles": n_tiles, "dim": dim, "failed": failed},
    )


@shared
def slides_of(context: Context) -> CohortSlides:
    """Return the cohort's slides, for a step that needs `cohort_slides`."""
    stored = context.require("cohort_slides")
    entries = with_failures(context.cohort.manifest, stored.status["failed"])
    return CohortSlides(context.cohort.name, entries, stored.facts["cores"])


def _slide_row(entry: Entry) -> dict[str, Any]:
    slide, result = entry.slide, entry.slide.result
    return {
        "slide_id": slide.slide_id,
        "cohort": slide.cohort,
        "file": slide.file,
        "patient_id": entry.patient_id,
        "site": entry.site,
        "status": entry.status,
        "reason": entry.reason,
        "warning": slide.warning,
        **(vars(result) if result else {}),
        "n_tiles": entry.n_tiles,
        "n_tissue_tiles": entry.n_tiles and entry.result.n_tissue_tiles,
    }


def _provenance_rows(plan: Plan, entries: list[Entry]) -> list[dict[str, Any]]:
    recipes = [entry.slide.stored_recipe for entry in entries if entry.slide.stored_recipe]
    has_own_embeddings = any(recipe.space == plan.space for recipe in recipes)
    used = normalization_used(plan.study, plan.space) if has_own_embeddings else None
    normalize = json.dumps(used) if used else None
    return [
        vars(entry.result)
        | {
            "slide_id": entry.slide.slide_id,
            "content_hash": entry.slide.content_hash,
            "settings": recipe.as_json,
            "normalize": normalize if recipe.space == plan.space else None,
        }
        for entry, recipe in zip(entries, recipes, strict=True)
    ]
