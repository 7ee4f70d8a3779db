"""Tiles that are read together, so that the file's own tiles are decoded once."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from histo_platform.slides.grid import Squares
from histo_platform.slides.levels import WIDE_STRIP_PX, Allocate, Level, ReadWindows, Windows
from histo_platform.slides.quality import corrupt_shares
from histo_platform.slides.slide import Slide

BLOCK_PX = 7 * 10**6
"""In the level that is read: about 21 MB for each thread, and as much again for its tiles."""
MAX_BLOCK_TILES = 256
"""In each `BLOCK_PX`, however small the tiles are."""

_NEW_ARRAY: Allocate = partial(np.empty, dtype=np.uint8)


@dataclass(frozen=True)
class TileBlock:
    """A unit of work for a reader thread. Each tile is made from its own window of the level."""

    indices: np.ndarray
    """Its tiles' places among the squares that were asked for."""
    squares: Squares
    """Its own tiles, in that order."""
    slide: Slide
    downsample: tuple[float, float]
    side_px: int
    """Side of a tile once it is resampled."""
    read_windows: ReadWindows

    def __len__(self) -> int:
        return len(self.indices)

    def decode(self, allocate: Allocate = _NEW_ARRAY) -> Windows:
        """Read and decode the tiles' windows."""
        return self.read_windows(allocate)

    @property
    def span(self) -> np.ndarray:
        """A tile's width and height in the level's pixels, which need not be whole."""
        return self.squares.size / np.array(self.downsample)

    @property
    def starts(self) -> np.ndarray:
        """(n, 2): each tile's left and top from its window's corner, in the level's pixels."""
        return _corners(self.squares, self.downsample) % 1

    def corrupt_shares(self, windows: Windows) -> np.ndarray:
        """float32 (n,): how much of each tile could not be decoded."""
        shares = np.zeros(len(self), np.float32)
        if windows.corrupt:
            x, y, size = self.squares.x, self.squares.y, self.squares.size
            by_row = np.argsort(y)
            areas = [area.scaled(*self.downsample) for area in windows.corrupt]
            shares[by_row] = corrupt_shares(x[by_row], y[by_row], size, areas)
        return shares


def tile_blocks(
    slide: Slide, squares: Squares, side_px: int, block_px: int = BLOCK_PX
) -> list[TileBlock]:
    """Divide squares into blocks. Neighbouring blocks share work if started in this order."""
    if len(squares) == 0:
        return []
    level = slide.level_for(squares.size / side_px)
    corners = _corners(squares, level.downsample)
    ends = np.ceil(corners + squares.size / np.array(level.downsample))
    groups = _group(squares, level, side_px, block_px)
    reads = level.plan_windows(np.hstack([corners // 1, ends]).astype(np.int64), groups)
    return [
        TileBlock(group, squares[group], slide, level.downsample, side_px, read)
        for group, read in zip(groups, reads, strict=True)
    ]


def _corners(squares: Squares, downsample: tuple[float, float]) -> np.ndarray:
    return np.column_stack([squares.x, squares.y]) / downsample


def _group(squares: Squares, level: Level, side_px: int, block_px: int) -> list[np.ndarray]:
    """Walk along bands of the slide, column by column, and cut the walk into blocks."""
    if len(squares) == 1:
        return [np.zeros(1, int)]
    x, y, size = squares.x.astype(np.int64), squares.y.astype(np.int64), squares.size
    tile_px = max(size / level.downsample[0], side_px)
    fitting = max(1, int(block_px // max(tile_px**2, BLOCK_PX // MAX_BLOCK_TILES)))
    # Tall, because a column of stored tiles can be decoded in one call. But strips are decoded
    # from end to end, so there blocks take on their shape.
    rows = round((2 * fitting) ** 0.5)
    if level.tile[0] > 4 * level.tile[1]:
        rows = 1 if level.tile[0] > WIDE_STRIP_PX else min(rows, 3)
    band = y // (rows * size)
    order = np.lexsort((y, x, band))
    x, y, band = x[order], y[order], band[order]
    if level.reads_scattered:
        # A tile with no neighbour on its left, or above it, costs more stored pixels.
        width, height = (
            1 + stored / tile_px * ~_follows_another(along, line, size)
            for stored, along, line in ((level.tile[0], x, y), (level.tile[1], y, x))
        )
        cost = width * height
        breaks = np.diff((cost.cumsum() - cost) // fitting) != 0
    else:
        breaks = (np.diff(x // (fitting // rows * size)) != 0) | (np.diff(band) != 0)
    return [
        group[start : start + fitting]  # Tiles may overlap, so an area can hold more.
        for group in np.split(order, np.flatnonzero(breaks) + 1)
        for start in range(0, len(group), fitting)
    ]


def _follows_another(along: np.ndarray, line: np.ndarray, size: int) -> np.ndarray:
    """bool (n,): whether another square on the same line touches this one from before."""
    order = np.lexsort((along, line))
    follows = np.zeros(len(order), bool)
    follows[order[1:]] = (np.diff(line[order]) == 0) & (np.diff(along[order]) <= size)
    return follows
