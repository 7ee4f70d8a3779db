"""Neighbouring tiles, read together so that the file's own tiles are decoded once."""

from dataclasses import dataclass

import numpy as np

from histo_platform.settings.tiles import TileSettings
from histo_platform.slides.grid import Squares
from histo_platform.slides.levels import WIDE_STRIP_PX, Level, enclosing
from histo_platform.slides.quality import TilePixels, corrupt_shares, sharpness
from histo_platform.slides.resample import Span, plan_resampling
from histo_platform.slides.slide import Slide

BLOCK_PX = 7 * 10**6
"""In the level that is read: 21 MB for each thread, and as much again for its tiles."""
MAX_BLOCK_TILES = 256


@dataclass(frozen=True)
class TileBlock:
    """A unit of work for a reader thread."""

    indices: np.ndarray
    """Its tiles' places in the grid, column by column."""
    slide: Slide
    level: Level
    grid: Squares
    side_px: int

    def __len__(self) -> int:
        return len(self.indices)

    def read(self) -> TilePixels:
        x, y, size = self.grid.x[self.indices], self.grid.y[self.indices], self.grid.size
        across, down = self.level.downsample
        # Tiles that lie one below another are one picture, in the slide and in the output alike.
        starts = [0, *(np.flatnonzero((np.diff(x) != 0) | (np.diff(y) != size)) + 1).tolist()]
        runs = list(zip(starts, [*starts[1:], len(x)], strict=True))
        plans = []
        for start, stop in runs:
            left, top, count = int(x[start]), int(y[start]), stop - start
            plans.append(
                plan_resampling(
                    Span(left / across, (left + size) / across, self.side_px),
                    Span(top / down, (top + count * size) / down, count * self.side_px),
                )
            )
        box = enclosing([plan.window for plan in plans])
        region = self.level.read(box, [plan.needed for plan in plans])

        pixels = np.empty((len(x), self.side_px, self.side_px, 3), np.uint8)
        for plan, (start, stop) in zip(plans, runs, strict=True):
            column = pixels[start:stop].reshape(-1, self.side_px, 3)
            plan.apply(region.pixels[plan.window.inside(box)], column)

        corrupt = np.zeros(len(x), np.float32)
        if region.corrupt:
            by_row = np.argsort(y)
            areas = [area.scaled(across, down) for area in region.corrupt]
            corrupt[by_row] = corrupt_shares(x[by_row], y[by_row], size, areas)
        return TilePixels(self.slide.in_output_colours(pixels), sharpness(pixels), corrupt)


def tile_blocks(slide: Slide, grid: Squares, settings: TileSettings) -> list[TileBlock]:
    """Blocks that together hold each tile once. Neighbours share work if started in this order."""
    if len(grid) == 0:
        return []
    level = slide.level_for(grid.size / settings.size)
    tile_px = max(grid.size / level.downsample[0], settings.size)
    fitting = int(np.clip(BLOCK_PX // tile_px**2, 1, MAX_BLOCK_TILES))
    # Tall, because a column of tiles costs the interpreter little more than one tile does. But
    # strips are decoded from end to end, so there blocks take on their shape.
    rows = round((2 * fitting) ** 0.5)
    if level.tile[0] > 4 * level.tile[1]:
        rows = 1 if level.tile[0] > WIDE_STRIP_PX else min(rows, 3)
    columns = fitting // rows
    stride = max(1, round(grid.size * (1 - settings.overlap)))
    block_x, block_y = grid.x // (columns * stride), grid.y // (rows * stride)
    # Every other block first: one that starts while its neighbour runs can share nothing with it.
    order = np.lexsort((grid.y, grid.x, block_x, block_x % 2, block_y))
    changes = (np.diff(block_x[order]) != 0) | (np.diff(block_y[order]) != 0)
    return [
        TileBlock(indices[start : start + columns * rows], slide, level, grid, settings.size)
        for indices in np.split(order, np.flatnonzero(changes) + 1)
        for start in range(0, len(indices), columns * rows)  # ready-cut tiles may overlap
    ]
