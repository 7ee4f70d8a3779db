"""Fit rows and columns to the cores, knowing nothing of the layout sheet.

A section turns, stretches and bends on the water bath. Steps between neighbouring cores are all
one pitch long in the block, so a smooth correction that makes them so straightens the array
without assuming anything about the width of a gap, be it between sectors or of lost cores.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from histo_platform.tma.cores import Cores

# In pitches, the distance between the centres of neighbouring cores.
STEP_TOLERANCE = 0.25
LINE_TOLERANCE = 0.33
FEWEST_CORES = 3


@dataclass(frozen=True)
class Lines:
    """The rows of cores from the top of the overview, or the columns from its left."""

    places: np.ndarray
    """(lines,) Where each line lies, in pitches."""
    of_core: np.ndarray
    """(cores,) Each core's line; -1 for a core off the grid."""

    def __len__(self) -> int:
        return len(self.places)


@dataclass(frozen=True)
class Grid:
    rows: Lines
    columns: Lines
    tilt_degrees: float

    @property
    def on_grid(self) -> np.ndarray:
        return (self.rows.of_core >= 0) & (self.columns.of_core >= 0)


def fit_grid(cores: Cores) -> Grid:
    """The grid of the whole cores, with scraps placed on it. It is empty if there is none."""
    whole = cores.whole
    nothing = Lines(np.empty(0), np.full(len(cores), -1))
    if whole.sum() < FEWEST_CORES:
        return Grid(nothing, nothing, 0.0)

    points = cores.x + 1j * cores.y
    starts, ends = _nearby_pairs(points, whole)
    tilt = _tilt((points[ends] - points[starts])[:, 0])
    points = (points - points[whole].mean()) * np.exp(-1j * tilt)
    pitch_x, pitch_y = _pitches(points[ends] - points[starts])
    rough = np.column_stack([points.real / pitch_x, points.imag / pitch_y])

    steps = rough[ends] - rough[starts]
    neighbours = (np.abs(steps.round()).sum(axis=-1) == 1) & (
        np.abs(steps - steps.round()).max(axis=-1) < STEP_TOLERANCE
    )
    bends = _bends(rough, whole)
    step_bends = (bends[ends] - bends[starts])[neighbours]
    step_errors = (steps.round() - steps)[neighbours]
    columns, rows = (
        _straight_lines(rough[:, axis], whole, bends, step_bends, step_errors[:, axis])
        for axis in (0, 1)
    )
    on_grid = (rows.of_core >= 0) & (columns.of_core >= 0)
    return Grid(
        _occupied(rows, on_grid, whole), _occupied(columns, on_grid, whole), float(np.degrees(tilt))
    )


def _nearby_pairs(points: np.ndarray, whole: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Indices (n, 1) of the whole cores, and (n, k) of those nearest to each, nearest first."""
    indices = np.flatnonzero(whole)
    xy = np.column_stack([points.real, points.imag])[indices]
    nearest = KDTree(xy).query(xy, k=min(13, len(xy)))[1][:, 1:]
    return indices[:, None], indices[nearest]


def _tilt(steps: np.ndarray) -> float:
    """The grid's angle within ±45°, from steps (complex) to each core's nearest neighbour."""
    short = steps[np.abs(steps) < 1.2 * np.median(np.abs(steps))]
    # Times four, the four directions of a square grid become one.
    return float(np.angle(np.exp(4j * np.angle(short)).sum()) / 4)


def _pitches(steps: np.ndarray) -> tuple[float, float]:
    """The pitch across and down, from levelled steps (n, k) to nearby cores."""
    pitches = []
    for along, aside in ((steps.real, steps.imag), (steps.imag, steps.real)):
        shortest = np.where(np.abs(aside) < 0.25 * np.abs(along), np.abs(along), np.inf).min(axis=1)
        shortest = shortest[np.isfinite(shortest)]
        if not len(shortest):
            shortest = np.abs(steps[:, 0])
        # Lost cores lengthen steps, so the pitch is among the shorter ones.
        guess = np.quantile(shortest, 0.3, method="lower")
        lengths = np.abs(along)[np.abs(aside) < 0.25 * guess]
        alike = lengths[np.abs(lengths / guess - 1) < STEP_TOLERANCE]
        pitches.append(float(np.median(alike) if len(alike) else guess))
    return pitches[0], pitches[1]


def _bends(rough: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Polynomial terms (cores, terms) of the correction; more cores can bear more of them."""
    degree = 1 if whole.sum() < 20 else 2 if whole.sum() < 50 else 3
    x, y = (rough / np.maximum(np.quantile(np.abs(rough[whole]), 0.95, axis=0), 1)).T
    return np.column_stack(
        [x**power * y ** (d - power) for d in range(1, degree + 1) for power in range(d + 1)]
    )


def _straight_lines(
    rough: np.ndarray,
    whole: np.ndarray,
    bends: np.ndarray,
    step_bends: np.ndarray,
    step_errors: np.ndarray,
) -> Lines:
    """Lines along one axis: corrected by the steps alone, then also by the lines found so far."""
    lines = _gather(rough + bends @ _ridge(step_bends, step_errors), whole)
    for _ in range(2):
        members = [whole & (lines.of_core == line) for line in range(len(lines))]
        terms = [step_bends, *(bends[m] - bends[m].mean(axis=0) for m in members)]
        errors = [step_errors, *(rough[m].mean() - rough[m] for m in members)]
        lines = _gather(rough + bends @ _ridge(np.vstack(terms), np.hstack(errors)), whole)
    return lines


def _ridge(terms: np.ndarray, errors: np.ndarray) -> np.ndarray:
    return np.linalg.solve(terms.T @ terms + 0.05 * np.eye(terms.shape[1]), terms.T @ errors)


def _gather(places: np.ndarray, whole: np.ndarray) -> Lines:
    """Group places into lines, fullest first; what lies between two lines belongs to neither."""
    left = np.sort(places[whole])
    found = []
    while len(left):
        first = np.searchsorted(left, left - STEP_TOLERANCE)
        last = np.searchsorted(left, left + STEP_TOLERANCE)
        fullest = np.argmax(last - first)
        found.append(left[first[fullest] : last[fullest]].mean())
        left = left[np.abs(left - found[-1]) > 2 * LINE_TOLERANCE]
    lines = np.sort(found)
    distances = np.abs(places[:, None] - lines)
    return Lines(lines, np.where(distances.min(axis=1) <= LINE_TOLERANCE, distances.argmin(1), -1))


def _occupied(lines: Lines, on_grid: np.ndarray, whole: np.ndarray) -> Lines:
    """Without the lines that only scraps or off-grid cores stand on."""
    kept = np.unique(lines.of_core[on_grid & whole])
    member = on_grid & np.isin(lines.of_core, kept)
    return Lines(lines.places[kept], np.where(member, np.searchsorted(kept, lines.of_core), -1))
