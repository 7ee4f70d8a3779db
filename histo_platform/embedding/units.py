"""Which tiles share a normalisation, and which of them it is measured on."""

from dataclasses import dataclass

import numpy as np

# HistoEncoder measures a slide on 1,000 tiles. Large tiles get fewer, since the sample's pixels
# wait in memory so that they need not be read again.
SAMPLE_TILES = 1000
SAMPLE_BYTES = 160_000_000

# Steps of the plastic-number sequence, whose lowest values are spread evenly over any region.
_COLUMN_STEP, _ROW_STEP = 0.7548776662466927, 0.5698402909980532


@dataclass(frozen=True)
class Unit:
    """A whole slide, or one core of a TMA. Both arrays index the grid, in ascending order."""

    core: int
    sample: np.ndarray
    rest: np.ndarray


def plan_units(x: np.ndarray, y: np.ndarray, core: np.ndarray, tile_px: int) -> list[Unit]:
    """One unit for each value of `core`. The choice depends on the tiles' positions alone."""
    wanted = min(SAMPLE_TILES, SAMPLE_BYTES // (tile_px * tile_px * 3))
    units = []
    for number in np.unique(core):
        tiles = np.flatnonzero(core == number)
        # A sample of over half the tiles would cost more to read than all of them.
        count = len(tiles) if len(tiles) <= 2 * wanted else wanted
        ranked = tiles[np.argsort(_spread(x[tiles], y[tiles]), kind="stable")]
        units.append(Unit(int(number), np.sort(ranked[:count]), np.sort(ranked[count:])))
    return units


def _spread(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """A rank for each tile, equal within clumps of 2 x 2, which share the file's own tiles."""
    column, row = (np.unique(values, return_inverse=True)[1] // 2 for values in (x, y))
    return (column * _COLUMN_STEP + row * _ROW_STEP) % 1
