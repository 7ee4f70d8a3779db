"""Which of a study's tiles a pre-training run uses."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from histo_platform.errors import SettingsError
from histo_platform.ingest.plan import make_plan
from histo_platform.ingest.planned_slide import PlannedSlide
from histo_platform.settings.pretraining import PretrainingSettings
from histo_platform.slides.scale import MPP_AT_1X
from histo_platform.store.catalog import open_catalog
from histo_platform.store.snapshots import published_summary
from histo_platform.store.study import Study
from histo_platform.training.pretraining.balance import Predictions, balance, mean_scores
from histo_platform.training.pretraining.grids import Grid, Source, plan_slides
from histo_platform.training.pretraining.index import MAX_TILES, list_tiles

Say = Callable[[str], None]

SCALE_COLUMNS = ("mpp", "magnification", "slides", "tiles", "positive", "unscored", "used")
_SLIDES_PER_QUERY = 64
_SAY_EVERY_SECONDS = 15


@dataclass(frozen=True)
class Selection:
    """The tiles chosen for a run, with their counts and the skipped slides."""

    slides: list[PlannedSlide]
    """Those with a tile in use."""
    tiles: np.ndarray
    """Of `TILE`; its slide numbers are places in `slides`."""
    scales: list[dict[str, Any]]
    """`SCALE_COLUMNS`, for each magnification."""
    classifier: str | None
    left_out: dict[str, str]
    """Why, by slide."""


def source_of(study: Study, slide: PlannedSlide) -> Source:
    """Describe a planned slide as a source of training tiles."""
    recipe, path = slide.recipes[-1], study.slide_path(slide.cohort, slide.file)
    return Source(slide.name, path, recipe.mpp, recipe.fallback_mpp)


def slide_files(study: Study, settings: PretrainingSettings) -> list[PlannedSlide]:
    """List the slides to train on, whether embedded or not. Known copies count once."""
    cohorts = {cohort.name: cohort for cohort in make_plan(study).cohorts}
    for name in settings.cohorts or []:
        if name not in cohorts:
            raise SettingsError(
                f"[pretraining] cohorts names '{name}', which is not a cohort. Use one of: "
                f"{', '.join(cohorts) or '(none yet)'}."
            )
    slides = []
    for name, cohort in cohorts.items():
        if name in (settings.cohorts or cohorts):
            copies = {e.slide.file for e in cohort.manifest if e.status == "duplicate"}
            slides += [slide for slide in cohort.slides if slide.found and slide.file not in copies]
    return slides


def select_tiles(study: Study, settings: PretrainingSettings, say: Say) -> Selection:
    """Find the tiles at each magnification, and balance them if they have been scored."""
    slides = slide_files(study, settings)
    classifier = _choose_classifier(study, settings, say)
    grids, left_out = _find_tiles(study, settings, slides, say)
    listed = [(number, grid) for number, of_slide in enumerate(grids) for grid in of_slide]
    if not listed:
        raise SettingsError(
            f"None of the study's {len(slides):,} slides has a tile of {settings.size} pixels at "
            f"{' or '.join(f'{mpp:g}' for mpp in settings.mpp)} um/px with tissue in it. Add "
            "slides, or lower `size` under [pretraining]."
        )
    counts: dict[str, list[int]] = {"tiles": [len(grid.corners) for _, grid in listed]}
    if classifier:
        positive, counts["unscored"] = [], []
        for of_slide, found in zip(grids, _predictions(study, classifier, slides), strict=True):
            for grid in of_slide:
                scores = mean_scores(grid, found) if found else np.full(len(grid.corners), np.nan)
                positive.append(scores > np.float32(settings.score_threshold))
                counts["unscored"].append(int(np.isnan(scores).sum()))
        counts["positive"] = [int(flags.sum()) for flags in positive]
        _check_scores(counts, classifier, settings, say)
        used = balance(positive, settings.others_per_positive, settings.seed)
        listed = [
            (number, replace(grid, corners=grid.corners[flags]))
            for (number, grid), flags in zip(listed, used, strict=True)
        ]
    counts["used"] = [len(grid.corners) for _, grid in listed]
    scales = [_scale_row(mpp, [grid for _, grid in listed], counts) for mpp in settings.mpp]

    listed = [(number, grid) for number, grid in listed if len(grid.corners)]
    places = {number: place for place, number in enumerate(sorted({n for n, _ in listed}))}
    tiles = list_tiles([(places[number], grid) for number, grid in listed])
    return Selection([slides[number] for number in places], tiles, scales, classifier, left_out)


def _find_tiles(
    study: Study, settings: PretrainingSettings, slides: list[PlannedSlide], say: Say
) -> tuple[list[list[Grid]], dict[str, str]]:
    shape = {"size": settings.size, "overlap": settings.overlap}
    scales = [study.settings.tiles.model_copy(update=shape | {"mpp": mpp}) for mpp in settings.mpp]
    say(f"Looking for tissue in {len(slides):,} slides...")
    planned = plan_slides([source_of(study, s) for s in slides if not s.refusal], scales)
    grids: list[list[Grid]] = []
    left_out, total, last_said = {}, 0, time.monotonic()
    for slide in slides:
        found = None if slide.refusal else next(planned)
        grids.append(found.grids if found else [])
        if error := found.error if found else slide.refusal:
            left_out[slide.name] = error
            say(f"Skipped {slide.name}: {error}")
        total += sum(len(grid.corners) for grid in grids[-1])
        if total > MAX_TILES:
            raise SettingsError(
                f"The slides hold over {MAX_TILES:,} tiles, which is the limit. Under "
                "[pretraining], lower `overlap` or name fewer `cohorts`."
            )
        if time.monotonic() - last_said > _SAY_EVERY_SECONDS:
            last_said = time.monotonic()
            say(f"{len(grids):,}/{len(slides):,} slides, {total:,} tiles")
    if bare := sum(not of_slide for of_slide in grids) - len(left_out):
        say(f"{bare:,} slides have no tile of this size with enough tissue.")
    return grids, left_out


def _choose_classifier(study: Study, settings: PretrainingSettings, say: Say) -> str | None:
    if not settings.balance:
        return None
    names = []
    if published_summary(study):
        with open_catalog(study, spare=True) as catalog:
            query = "SELECT DISTINCT classifier FROM tile_predictions WHERE score IS NOT NULL"
            names = sorted(name for (name,) in catalog.execute(query).fetchall())
    if settings.classifier and settings.classifier not in names:
        raise SettingsError(
            f"tile_predictions has no two-class scores from a classifier '{settings.classifier}'. "
            f"Run `histo classifier predict` with it, or use: {', '.join(names) or '(none)'}."
        )
    if len(names) > 1 and not settings.classifier:
        raise SettingsError(
            f"Several classifiers have scored the tiles: {', '.join(names)}. Say which to balance "
            "by with --classifier, or use every tile with --no-balance."
        )
    if not names:
        say(
            "No two-class classifier has scored this study's tiles, so all are used, unbalanced. "
            "To balance them, run `histo classifier predict` first."
        )
    return settings.classifier or next(iter(names), None)


def _predictions(
    study: Study, classifier: str, slides: list[PlannedSlide]
) -> Iterator[Predictions | None]:
    """For each slide in turn. A file that has changed since it was scored has none."""
    # Each side is narrowed by itself, or DuckDB would open every slide's file for each query.
    query = """
        WITH placed AS MATERIALIZED (
            SELECT slide_id, tile_id, x, y, size FROM tiles WHERE slide_id IN $slides
        ), scored AS MATERIALIZED (
            SELECT slide_id, tile_id, score FROM tile_predictions
            WHERE slide_id IN $slides AND classifier = $classifier AND score IS NOT NULL
        )
        SELECT list_position($slides, slide_id) - 1 AS place, x, y, size, score
        FROM placed JOIN scored USING (slide_id, tile_id) ORDER BY place, tile_id
    """
    with open_catalog(study, spare=True) as catalog:
        for start in range(0, len(slides), _SLIDES_PER_QUERY):
            some = slides[start : start + _SLIDES_PER_QUERY]
            parameters = {"slides": [slide.slide_id for slide in some], "classifier": classifier}
            found = catalog.execute(query, parameters).fetchnumpy()
            edges = np.searchsorted(found["place"], np.arange(len(some) + 1))
            for slide, first, stop in zip(some, edges, edges[1:], strict=False):
                if first == stop or not slide.file_is_unchanged:
                    yield None
                    continue
                corners = np.column_stack([found["x"][first:stop], found["y"][first:stop]])
                yield Predictions(corners, int(found["size"][first]), found["score"][first:stop])


def _check_scores(
    counts: dict[str, list[int]], classifier: str, settings: PretrainingSettings, say: Say
) -> None:
    if not any(counts["positive"]):
        raise SettingsError(
            f"No tile scores above {settings.score_threshold:g} under '{classifier}', so balancing "
            "would leave none. Use --no-balance, or lower `score_threshold` under [pretraining]."
        )
    say(f"Balancing by the scores of '{classifier}'.")
    if unscored := sum(counts["unscored"]):
        say(
            f"{unscored:,} of {sum(counts['tiles']):,} tiles overlap no prediction, and count as "
            "low-scoring. `histo run` and `histo classifier predict` score new slides."
        )


def _scale_row(mpp: float, grids: list[Grid], counts: dict[str, list[int]]) -> dict[str, Any]:
    here = [place for place, grid in enumerate(grids) if grid.mpp == mpp]
    sums = {name: sum(values[place] for place in here) for name, values in counts.items()}
    row = {"mpp": mpp, "magnification": f"{MPP_AT_1X / mpp:.3g}x", "slides": len(here), **sums}
    return {column: row.get(column) for column in SCALE_COLUMNS}
