"""The map, outcomes and history pages, and the app's status."""

import math
from collections import Counter
from functools import lru_cache

from starlette.responses import JSONResponse, Response

from histo_platform.review.browsing.collection import Collection
from histo_platform.review.browsing.colouring import colours_of
from histo_platform.review.browsing.hazards import hazard_ratios
from histo_platform.review.browsing.tile_map import (
    MAP_COLOURINGS,
    MIN_TILES,
    Point,
    map_file,
    read_map,
)
from histo_platform.review.context import RequestContext, tile_address
from histo_platform.store.cluster_models import read_state

_EDITS_SHOWN = 500


def tile_map(context: RequestContext) -> Response:
    """Show the map page, and start computing the map if it is out of date."""
    by = context.params.by if context.params.by in MAP_COLOURINGS else MAP_COLOURINGS[0]
    if _needs_map(context.collection) and context.app_state.mapping.state != "working":
        context.app_state.mapping.request(context.study.analysis)
    has_enough = context.collection.n_tiles >= MIN_TILES
    return context.show(
        "map", has_enough=has_enough, fewest=MIN_TILES, colourings=MAP_COLOURINGS, by=by
    )


def _needs_map(collection: Collection) -> bool:
    return collection.n_tiles >= MIN_TILES and not map_file(collection).exists()


def map_points(context: RequestContext) -> Response:
    """Return the map's points and legend. While a new map is computed, use the last one."""
    by, mapping = context.colouring(MAP_COLOURINGS), context.app_state.mapping
    was_idle, is_due = mapping.state == "done", _needs_map(context.collection)
    if is_due and was_idle:  # The worker was busy with another analysis when the page opened.
        mapping.request(context.study.analysis)
    state = ("failed" if mapping.state == "failed" else "working") if is_due else "done"
    points = _cached_map(context.collection, is_due)
    groups = [point.group(by, context.review) for point in points]
    colours, counts = colours_of(by, groups, context.collection, context.review), Counter(groups)
    return JSONResponse(
        {
            "state": state,
            "error": mapping.error,
            "legend": [[name, colour, counts[name]] for name, colour in colours.items()],
            "points": [
                [round(point.x, 3), round(point.y, 3), group, tile_address(point.tile)]
                for point, group in zip(points, groups, strict=True)
            ],
        }
    )


@lru_cache(maxsize=1)
def _cached_map(collection: Collection, is_due: bool) -> list[Point]:
    return read_map(collection)


def outcomes(context: RequestContext) -> Response:
    """Show the hazard ratios, or a notice while outcomes are hidden."""
    if not context.review.revealed:
        return context.show("hidden_outcomes")
    return context.show(
        "outcomes",
        ratios=hazard_ratios(context.collection, context.review),
        reveal=next(edit for edit in context.review.history if edit.action == "reveal"),
        is_behind=context.sql_is_behind,
        along=_along_axis,
    )


def _along_axis(ratio: float) -> float:
    """Per cent of the way along a logarithmic axis from 1/4 to 4."""
    return round(50 + 50 * math.log2(min(max(ratio, 1 / 4), 4)) / 2, 1)


def history(context: RequestContext) -> Response:
    """Show the latest edits of every analysis, newest first."""
    owners = (each for name, each in context.study.analyses.items() if each.clusters_owner == name)
    return context.show(
        "history",
        edits=context.review.history[::-1][:_EDITS_SHOWN],
        owner_of_model={read_state(each).in_use: each for each in owners},
    )


def status(context: RequestContext) -> Response:
    """Report whether SQL is up to date with the edits, and whether the map is ready."""
    publishing, mapping = context.app_state.publishing, context.app_state.mapping
    if context.sql_is_behind and publishing.state == "done":  # Moved, or edited before a crash.
        publishing.request()
    state = publishing.state if context.sql_is_behind else "done"
    return JSONResponse(
        {"state": state, "error": publishing.error, "map": mapping.state, "stamp": context.stamp}
    )
