"""Clusters and labels as GeoJSON that QuPath opens: neighbouring tiles merged, holes kept."""

import colorsys
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import xxhash

from histo_platform.errors import SettingsError, SlideError
from histo_platform.exchange.outcome import Outcome, failed
from histo_platform.exchange.published import Published, check_destination
from histo_platform.pipeline.imported import slide_frame
from histo_platform.store.files import write_bytes


def export_qupath(
    published: Published, out: Path, by_label: bool = False, overwrite: bool = False
) -> Iterator[Outcome]:
    """An annotation for each cluster, classed by its label if it has one; or one for each label."""
    published.require_clusters()
    if by_label and not any(node.label for node in published.review.nodes.values()):
        raise SettingsError("No cluster has a label yet. Give one with `histo clusters label`.")
    targets = [out / f"{slide.name}.geojson" for slide in published.slides]
    check_destination(published.study, targets, overwrite)
    for slide, target in zip(published.slides, targets, strict=True):
        try:
            _, (left, top) = slide_frame(published.study, slide.planned)
        except (SlideError, OSError) as error:
            yield failed(slide.name, error)
            continue
        tiles = published.tiles_of(slide)
        key = "label" if by_label else "cluster"
        features = []
        for part in tiles.drop_nulls(key).sort(key).partition_by(key):
            x, y, size = (part[column].to_numpy() for column in ("x", "y", "size"))
            name = part["label"][0] if by_label else f"Cluster {part['cluster'][0]}"
            outline = merged_outline(x - left, y - top, int(size[0]))
            features.append(_feature(outline, name, part["label"][0] or name, part.height))
        collection = {"type": "FeatureCollection", "features": features}
        write_bytes(target, json.dumps(collection, separators=(",", ":")).encode())
        yield Outcome(slide.name, "exported", tiles[key].count())


def merged_outline(x: np.ndarray, y: np.ndarray, size: int) -> shapely.Geometry:
    """The union of squares at these corners (n,). Rows are joined first, which is much quicker."""
    order = np.lexsort((x, y))
    x, y = x[order], y[order]
    breaks = np.flatnonzero((np.diff(y) != 0) | (np.diff(x) > size))
    first, last = np.append(0, breaks + 1), np.append(breaks, len(x) - 1)
    runs = shapely.box(x[first], y[first], x[last] + size, y[first] + size)
    # With no tolerance, this only drops the points along straight edges.
    merged = shapely.simplify(shapely.union_all(runs), 0, preserve_topology=False)
    return shapely.orient_polygons(merged)


def _feature(outline: shapely.Geometry, name: str, label: str, n_tiles: int) -> dict[str, Any]:
    hue = xxhash.xxh32_intdigest(label.encode()) / 2**32
    colour = [round(255 * value) for value in colorsys.hsv_to_rgb(hue, 0.85, 0.85)]
    return {
        "type": "Feature",
        "geometry": json.loads(shapely.to_geojson(outline)),
        "properties": {
            "objectType": "annotation",
            "name": name,
            "classification": {"name": label, "color": colour},
            "isLocked": True,
            "measurements": {"Tiles": n_tiles},
        },
    }
