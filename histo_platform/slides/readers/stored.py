"""One level, read through the file's own table of tiles or strips."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, product
from threading import Lock
from typing import BinaryIO

import numpy as np

from histo_platform.slides.damage import incomplete
from histo_platform.slides.levels import BACKGROUND, CHUNK_PX, WIDE_STRIP_PX, Box, Level, enclosing

SHARED_BYTES = 96 * 2**20
MAX_GAP_BYTES = 2**15
"""Tiles this close together in the file are fetched in one call."""

Place = tuple[int, int]
"""A stored tile's column and row."""


@dataclass(frozen=True)
class StoredTiles:
    """Where a level's tiles lie in its file, and how to decode them."""

    width: int
    height: int
    tile: tuple[int, int]
    offsets: np.ndarray
    """In bytes, (pieces, rows, columns): a tile is in several pieces if, say, each colour is."""
    counts: np.ndarray
    """Likewise; 0 for a tile that was never scanned."""
    decode: Callable[[Place, list[list[memoryview]], int], np.ndarray]
    """From the first place of a column, its tiles' pieces and a shrink, to the tiles one below
    another as uint8 RGB. Raises ValueError or RuntimeError if any is corrupt."""
    max_shrink: int = 1
    """The greatest power of two by which the decoder itself can reduce a tile."""


class StoredLevel(Level):
    """A stored tile that reaches beyond one read is kept for the next, so it is decoded once."""

    def __init__(
        self, file: BinaryIO, tiles: StoredTiles, downsample: tuple[float, float], shrink: int = 1
    ) -> None:
        width, height = -(-tiles.width // shrink), -(-tiles.height // shrink)
        tile = tiles.tile[0] // shrink, tiles.tile[1] // shrink
        super().__init__(width, height, (downsample[0] * shrink, downsample[1] * shrink), tile)
        self._file, self._tiles, self._shrink = file, tiles, shrink
        self.halves_cheaply = tiles.max_shrink > shrink
        self.chunk_px = min(CHUNK_PX, 4 * CHUNK_PX // shrink)  # bounds the compressed bytes too
        self._shared: dict[Place, np.ndarray] = {}
        self._lock = Lock()
        self._shrunk: dict[int, StoredLevel] = {}

    def reduced(self, factor: int) -> Level:
        shrink = min(factor, self._tiles.max_shrink)
        if shrink == 1 or self._shrink > 1:
            return super().reduced(factor)
        level = StoredLevel(self._file, self._tiles, self.downsample, shrink)
        return self._shrunk.setdefault(shrink, level).reduced(factor // shrink)

    def paint(self, pixels: np.ndarray, box: Box, parts: list[Box]) -> list[Box]:
        if self.tile[0] <= WIDE_STRIP_PX:
            return self._paint(pixels, box, parts)
        corrupt = []
        for band in enclosing(parts).pieces(*self.chunk):  # a few strips at a time
            if within := [common for part in parts if (common := part & band)]:
                corrupt += self._paint(pixels, box, within)
        return corrupt

    def _paint(self, pixels: np.ndarray, box: Box, parts: list[Box]) -> list[Box]:
        width, height = self.tile
        places: set[Place] = set()
        for left, top, right, bottom in parts:
            columns = range(left // width, (right - 1) // width + 1)
            places.update(product(columns, range(top // height, (bottom - 1) // height + 1)))
        shown, wanted = box & self.extent, enclosing(parts)
        # Columns and rows whose tiles the reads next to this one will want too.
        edge_columns = {x // width for x in wanted[::2] if x % width and x != self.extent.right}
        edge_rows = {y // height for y in wanted[1::2] if y % height and y != self.extent.bottom}

        def area_of(place: Place, count: int) -> Box:
            left, top = place[0] * width, place[1] * height
            return Box(left, top, left + width, top + count * height)

        canvas, (x0, y0, x1, y1) = pixels[shown.inside(box)], shown

        def paste(place: Place, tiles: np.ndarray) -> None:
            # In plain numbers, because this runs for most tiles with the interpreter's lock held.
            x, y = place[0] * width - x0, place[1] * height - y0
            left, top = (x if x > 0 else 0), (y if y > 0 else 0)
            piece = tiles[top - y : y1 - y0 - y, left - x : x1 - x0 - x]
            canvas[top : top + len(piece), left : x + width] = piece

        for place, tile in self._take_shared(places, set(product(edge_columns, edge_rows))):
            paste(place, tile)
            places.remove(place)
        stored, corrupt, to_share = self._fetch(places), [], {}
        for place in places - stored.keys():
            pixels[(area_of(place, 1) & shown).inside(box)] = BACKGROUND
        for (column, first), count, tiles in self._decode(stored):
            if tiles is None:
                corrupt.append(area_of((column, first), count) & shown)
                pixels[corrupt[-1].inside(box)] = BACKGROUND
                continue
            paste((column, first), tiles)
            whole_run = column in edge_columns
            rows = range(first, first + count)
            for row in rows if whole_run else edge_rows.intersection(rows):
                tile = tiles[(row - first) * height : (row - first + 1) * height]
                to_share[column, row] = tile if whole_run else tile.copy()
        self._share(to_share)
        return corrupt

    def _take_shared(
        self, places: set[Place], corners: set[Place]
    ) -> list[tuple[Place, np.ndarray]]:
        """A tile on an edge is wanted by two reads, and one on a corner by four."""
        with self._lock:
            return [
                (place, self._shared[place] if place in corners else self._shared.pop(place))
                for place in self._shared.keys() & places
            ]

    def _share(self, tiles: dict[Place, np.ndarray]) -> None:
        with self._lock:
            self._shared.update(tiles)
            surplus = len(self._shared) - SHARED_BYTES // (3 * self.tile[0] * self.tile[1])
            for oldest in list(islice(self._shared, max(0, surplus))):
                del self._shared[oldest]

    def _fetch(self, places: set[Place]) -> dict[Place, list[memoryview]]:
        """The bytes of each tile that the file has, in its pieces."""
        stored: dict[Place, list[memoryview]] = defaultdict(list)
        columns, rows = np.array(list(places), int).reshape(-1, 2).T
        present = self._tiles.counts[:, rows, columns].all(axis=0)
        columns, rows = columns[present], rows[present]
        listed = list(zip(columns.tolist(), rows.tolist(), strict=True))
        offsets = self._tiles.offsets[:, rows, columns]
        limits = offsets + self._tiles.counts[:, rows, columns]
        for starts, ends in zip(offsets.tolist(), limits.tolist(), strict=True):
            batches: list[list[tuple[int, int, Place]]] = []
            for piece in sorted(zip(starts, ends, listed, strict=True)):
                if not (batches and 0 <= piece[0] - batches[-1][-1][1] <= MAX_GAP_BYTES):
                    batches.append([])
                batches[-1].append(piece)
            for batch in batches:
                first, last = batch[0][0], batch[-1][1]
                data = memoryview(os.pread(self._file.fileno(), last - first, first))
                if len(data) < last - first:
                    raise incomplete("it became shorter while it was being read")
                for start, end, place in batch:
                    stored[place].append(data[start - first : end - first])
        return stored

    def _decode(
        self, stored: dict[Place, list[memoryview]]
    ) -> Iterator[tuple[Place, int, np.ndarray | None]]:
        """Runs of tiles down a column: the first, how many, and pixels or None if corrupt."""
        runs: list[list[Place]] = []
        for column, row in sorted(stored):
            if not (runs and runs[-1][-1] == (column, row - 1)):
                runs.append([])
            runs[-1].append((column, row))
        while runs:
            run, tiles = runs.pop(), None
            with suppress(ValueError, RuntimeError):
                tiles = self._tiles.decode(run[0], [stored[place] for place in run], self._shrink)
            if tiles is None and len(run) > 1:
                runs += [[place] for place in run]
            else:
                yield run[0], len(run), tiles
