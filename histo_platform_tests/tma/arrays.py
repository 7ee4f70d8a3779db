"""Synthetic tissue microarrays whose truth is known: layouts, sections, pixels and sheets.

For an end-to-end test, `write_tma_cohort(folder)` writes slides and sheets that need no settings
but an empty `[cohorts.NAME.tma]`.
"""

import csv
from dataclasses import dataclass
from string import ascii_uppercase

import cv2
import numpy as np
import xlsxwriter

from histo_platform.slides.tissue import find_tissue
from histo_platform.tma.cores import Cores, find_cores
from histo_platform_tests.slide_files import GLASS, glass, tissue_pixels, write_slide

CORNERS = ("top-left", "top-right", "bottom-left", "bottom-right")
ORIENTATIONS = [(corner, direction) for corner in CORNERS for direction in ("across", "down")]


def block(rows, columns, sectors=(1, 1), replicates=1, prefix="P"):
    """Cells of a full array, (rows, columns) per sector, with a blank line between sectors."""
    cells = np.full((sectors[0] * (rows + 1) - 1, sectors[1] * (columns + 1) - 1), "", object)
    places = [
        (i, j)
        for i, j in np.ndindex(cells.shape)
        if (i + 1) % (rows + 1) and (j + 1) % (columns + 1)
    ]
    for number, place in enumerate(places):
        cells[place] = f"{prefix}{number // replicates + 1:03}"
    return cells


def with_marker(cells):
    """A marker core left of the first row, which leaves the array only one orientation."""
    cells = np.pad(cells, ((0, 0), (1, 0)), constant_values="")
    cells[0, 0] = "marker"
    return cells


@dataclass(frozen=True)
class Section:
    """Cores on a slide, in pitches, with the patient whose tissue each really is, or None."""

    xy: np.ndarray
    patients: list

    def cores(self, pitch_px=1000):
        """As a faultless detector would report them."""
        x, y = self.xy.T * pitch_px
        return Cores(x, y, np.full(len(x), 0.35 * pitch_px), np.ones(len(x)))

    def patients_at(self, x, y, pitch_px):
        """The true patient at each point in pixels; None away from every core."""
        distances = np.linalg.norm(np.column_stack([x, y])[:, None] / pitch_px - self.xy, axis=-1)
        return [self.patients[row.argmin()] if row.min() < 0.45 else None for row in distances]


def cut(
    cells,
    orientation=("top-left", "across"),
    *,
    lost=(),
    extra=(),
    gap=1.0,
    tilt_degrees=0.0,
    stretch=1.0,
    shear=0.0,
    warp=0.0,
    jitter=0.0,
    seed=0,
):
    """A section of the block that `cells` describe.

    `lost` are (row, column) cells whose cores fell off, and `extra` (row, column) places of cores
    that the sheet lacks. A blank line is `gap` pitches wide. Lines bow by up to `warp` pitches.
    """
    rng = np.random.default_rng(seed)
    filled = cells != ""
    y, x = (np.cumsum(np.where(filled.any(axis=axis), 1, gap)) - 1 for axis in (1, 0))
    lost = {tuple(place) for place in lost}
    kept = [(i, j) for i, j in np.argwhere(filled) if (i, j) not in lost]
    xy = np.array([(x[j], y[i]) for i, j in kept] + [(j, i) for i, j in extra], float)
    patients = [None if cells[at] in ("marker", "control") else cells[at] for at in kept]

    corner, direction = orientation
    xy = xy[:, ::-1] if direction == "down" else xy
    xy = xy * [-1 if "right" in corner else 1, -1 if "bottom" in corner else 1]
    xy -= xy.mean(axis=0)
    u, v = (xy / max(np.abs(xy).max(), 3)).T
    bows = np.column_stack([u * v, u * u, v * v, np.sin(2.5 * u) / 2, np.sin(2.5 * v) / 2])
    xy += warp * bows @ rng.uniform(-1, 1, (5, 2)) + rng.normal(0, jitter, xy.shape)
    cos, sin = np.cos(np.radians(tilt_degrees)), np.sin(np.radians(tilt_degrees))
    xy = xy @ np.array([[stretch, 0], [shear, 1]]) @ np.array([[cos, sin], [-sin, cos]])
    return Section(xy - xy.min(axis=0) + 1, patients + [None] * len(extra))


def paint(section, pitch_px=40, radius=0.36, damage=0.0, debris=0, seed=0):
    """uint8 (h, w, 3). A share `damage` of the cores is pale, torn, halved or full of holes."""
    rng = np.random.default_rng(seed)
    width, height = np.ceil((section.xy.max(axis=0) + 1) * pitch_px).astype(int)
    stain = np.zeros((height, width), np.float32)
    reach = int(0.6 * pitch_px)
    y, x = np.mgrid[-reach : reach + 1, -reach : reach + 1] / (radius * pitch_px)
    for column, row in (section.xy * pitch_px).round().astype(int):
        core = (np.hypot(x, y) <= rng.uniform(0.94, 1.04)).astype(np.float32)
        if rng.random() < damage:
            core *= _damage(x, y, rng)
        window = stain[row - reach : row + reach + 1, column - reach : column + reach + 1]
        np.maximum(window, core, out=window)
    for _ in range(debris):
        size = max(round(rng.uniform(0.05, 0.3) * radius * pitch_px), 1)
        cv2.circle(stain, (int(rng.integers(width)), int(rng.integers(height))), size, 1, -1)
    texture = tissue_pixels(height, width, seed).astype(np.float32) - GLASS
    return (glass(height, width) + stain[..., None] * texture).astype(np.uint8)


def _damage(x, y, rng):
    angle = rng.uniform(0, 2 * np.pi)
    along, aside = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    pale = 0.15
    torn = (np.abs(along) > 0.13) & (np.abs(aside - 0.2) > 0.1)
    partial = along > rng.uniform(-0.5, 0.3)
    holed = np.sin(7 * along) * np.sin(7 * aside) < 0.3
    hollow = np.hypot(x, y) > 0.6
    return (pale, torn, partial, holed, hollow)[rng.integers(5)]


def cores_in(pixels, downsample=1, mpp=1, diameter_mm=None):
    return find_cores(find_tissue(pixels).tissue, downsample, mpp, diameter_mm)


def with_headers(cells):
    """Rows of text with letters down the left and numbers along the top; gaps get no label."""
    letters, numbers = iter(ascii_uppercase), iter(range(1, 1000))
    top = ["", *(str(next(numbers)) if any(column) else "" for column in cells.T)]
    return [top, *([next(letters) if any(row) else "", *row] for row in cells)]


def as_list(cells):
    """Rows of text, one per core; a gap shows as a skipped number."""
    cores = [[str(i + 1), str(j + 1), cells[i, j]] for i, j in np.argwhere(cells != "")]
    return [["row", "column", "patient_id"], *cores]


def write_sheet(path, rows):
    """CSV, or Excel for `.xlsx`, where `rows` may also map worksheets' names to their rows."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".xlsx":
        with xlsxwriter.Workbook(path) as book:
            for name, lines in (rows if isinstance(rows, dict) else {"Sheet1": rows}).items():
                worksheet = book.add_worksheet(name)
                for number, line in enumerate(lines):
                    worksheet.write_row(number, 0, list(line))
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
    return path


def write_tma_cohort(folder, slides=2, pitch_px=320, mpp=0.5, marker=True):
    """Write `slides/tma1.tiff`, `layouts/tma1.csv` and so on; returns each file's `Section`.

    Each slide has a marker and 3 x 4 cores, two per patient, of which one fell off, and lies
    another way round. A core is 0.72 `pitch_px` wide. With `marker=False` the orientation is
    ambiguous. `Section.patients_at(x, y, pitch_px)` gives the truth.
    """
    sections = {}
    for number in range(1, slides + 1):
        cells = block(3, 4, replicates=2, prefix=f"T{number}-")
        cells = with_marker(cells) if marker else cells
        orientation = ORIENTATIONS[3 * (number - 1) % 8]
        section = cut(cells, orientation, lost=[(1, 2)], tilt_degrees=3, jitter=0.02, seed=number)
        pixels = paint(section, pitch_px, seed=number)
        write_slide(folder / "slides" / f"tma{number}.tiff", pixels, mpp)
        write_sheet(folder / "layouts" / f"tma{number}.csv", with_headers(cells))
        sections[f"tma{number}.tiff"] = section
    return sections
