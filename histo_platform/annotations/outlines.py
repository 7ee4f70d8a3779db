"""What the readers of outline files return."""

import unicodedata
from dataclasses import dataclass

import numpy as np
import shapely

from histo_platform.wording import printable


@dataclass(frozen=True)
class Outline:
    label: str | None
    """None when whoever drew it gave it no class."""
    shape: shapely.Geometry
    """In level-0 pixels, with its holes."""


@dataclass(frozen=True)
class Drawing:
    outlines: list[Outline]
    n_marks: int = 0
    """Points, lines and detected cells, which label no tile."""


def polygon(*rings: object) -> shapely.Geometry:
    """From an outer ring and its holes, each (n, 2). Empty if it encloses nothing."""
    points = [np.array(ring, np.float64, ndmin=2)[:, :2] for ring in rings]
    if not all((np.abs(ring) < 1e9).all() for ring in points):
        raise ValueError("a coordinate is not a number")
    if not points or len(points[0]) < 3:
        return shapely.Polygon()
    shape = shapely.Polygon(points[0], [hole for hole in points[1:] if len(hole) >= 3])
    if shape.is_valid:
        return shape
    # A freehand outline often crosses itself.
    return shapely.make_valid(shape, method="structure", keep_collapsed=False)


def tidy(label: object) -> str | None:
    text = printable(str("" if label is None else label))
    return " ".join(unicodedata.normalize("NFC", text).split()) or None
