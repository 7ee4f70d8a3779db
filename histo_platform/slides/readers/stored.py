"""One level, read through the file's own table of tiles or strips."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress, pairwise
from typing import BinaryIO

import numpy as np

from histo_platform.slides.damage import incomplete
from histo_platform.slides.levels import (
    BACKGROUND,
    CHUNK_PX,
    WIDE_STRIP_PX,
    Allocate,
    Box,
    Level,
    ReadWindows,
    Windows,
    enclosing,
)
from histo_platform.slides.readers.shared_tiles import SharedTiles

MAX_GAP_BYTES = 2**15
"""Tiles this close together in the file are fetched in one call."""
MAX_PIECE_SIDE_PX = 1024
"""Windows are copied out of stored tiles that are larger, since they need little of each."""

Place = tuple[int, int]
"""A stored tile's column and row."""
Column = Sequence[Sequence[memoryview]]
"""The bytes of stored tiles that lie one below another, each in its pieces."""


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
    decode: Callable[[Place, Column, int, np.ndarray], object]
    """Given the first place of a column, its bytes and a shrink, fills a contiguous uint8 RGB
    array with the tiles one below another. Raises ValueError or RuntimeError if any is corrupt."""
    max_shrink: int = 1
    """The greatest power of two by which the decoder itself can reduce a tile."""


class StoredLevel(Level):
    """A level whose stored tiles are each decoded once, also where several reads need them.

    A stored tile's key is its column times the number of rows, plus its row.
    """

    def __init__(
        self, file: BinaryIO, tiles: StoredTiles, downsample: tuple[float, float], shrink: int = 1
    ) -> None:
        width, height = -(-tiles.width // shrink), -(-tiles.height // shrink)
        tile = tiles.tile[0] // shrink, tiles.tile[1] // shrink
        super().__init__(width, height, (downsample[0] * shrink, downsample[1] * shrink), tile)
        self._file, self._tiles, self._shrink = file, tiles, shrink
        self.halves_cheaply = tiles.max_shrink > shrink
        self.chunk_px = min(CHUNK_PX, 4 * CHUNK_PX // shrink)  # bounds the compressed bytes too
        self.reads_scattered = max(tile) <= MAX_PIECE_SIDE_PX
        self._rows, self._columns = tiles.counts.shape[1:]
        self._shared = SharedTiles(tile)
        self._shrunk: dict[int, StoredLevel] = {}

    def reduced(self, factor: int) -> Level:
        shrink = min(factor, self._tiles.max_shrink)
        if shrink == 1 or self._shrink > 1:
            return super().reduced(factor)
        level = StoredLevel(self._file, self._tiles, self.downsample, shrink)
        return self._shrunk.setdefault(shrink, level).reduced(factor // shrink)

    def plan_windows(self, boxes: np.ndarray, groups: Sequence[np.ndarray]) -> list[ReadWindows]:
        if not self.reads_scattered:
            return super().plan_windows(boxes, groups)
        first, last = boxes[:, :2] // self.tile, (boxes[:, 2:] - 1) // self.tile
        across, down = (last - first).max(axis=0) + 1
        columns = np.minimum(first[:, :1] + np.arange(across), last[:, :1])[:, None, :]
        rows = np.minimum(first[:, 1:] + np.arange(down), last[:, 1:])[:, :, None]
        inside = (columns >= 0) & (columns < self._columns) & (rows >= 0) & (rows < self._rows)
        keys = np.where(inside, columns * self._rows + rows, self._columns * self._rows)
        boxes = boxes - np.tile(first * self.tile, 2)

        needs = [np.unique(keys[group], return_inverse=True) for group in groups]
        all_keys, reads = np.unique(np.concatenate([own for own, _ in needs]), return_counts=True)
        shared = SharedTiles(self.tile)

        def read(number: int, allocate: Allocate) -> Windows:
            own, table = needs[number]
            pieces = allocate((len(own), self.tile[1], self.tile[0], 3))
            corrupt = self._load(own, reads[all_keys.searchsorted(own)] - 1, shared, pieces)
            return Windows(pieces, table.reshape(-1, down, across), boxes[groups[number]], corrupt)

        return [partial(read, number) for number in range(len(groups))]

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
        shown, wanted = box & self.extent, enclosing(parts)
        span = wanted.scaled_down(width, height)
        needed = np.zeros((span.height, span.width), bool)
        for part in parts:
            needed[part.scaled_down(width, height).inside(span)] = True
        # The reads next to this one will need the tiles on its edges too.
        reads = np.ones(needed.shape, int)
        for side, edge, end in ((reads.T, 0, self.extent.right), (reads, 1, self.extent.bottom)):
            step = self.tile[edge]
            side[0] *= 1 + bool(wanted[edge] % step)
            side[-1] *= 1 + bool(wanted[edge + 2] % step and wanted[edge + 2] != end)

        columns, rows = needed.T.nonzero()
        keys = (columns + span.left) * self._rows + rows + span.top
        tiles = np.empty((len(keys), height, width, 3), np.uint8)
        corrupt = self._load(keys, reads[rows, columns] - 1, self._shared, tiles)
        for start, stop in self._runs(keys):
            area = self._area(int(keys[start]), stop - start)
            common = area & shown
            pixels[common.inside(box)] = tiles[start:stop].reshape(-1, width, 3)[
                common.inside(area)
            ]
        return [area & shown for area in corrupt]

    def _load(
        self, keys: np.ndarray, other_reads: np.ndarray, shared: SharedTiles, out: np.ndarray
    ) -> list[Box]:
        """Fill `out` with the tiles of the ascending `keys`, and return the corrupt areas."""
        columns, rows = np.divmod(keys, self._rows)
        counts = self._tiles.counts[:, rows, np.minimum(columns, self._columns - 1)]
        to_decode = counts.all(axis=0) & (columns < self._columns)
        out[~to_decode] = BACKGROUND
        with shared.divide(keys, other_reads * to_decode) as (own, others):
            to_decode[list(others)] = False
            corrupt = self._decode(keys, np.flatnonzero(to_decode), out)
            for place in own.keys() - corrupt:
                own[place].pixels = out[place].copy()
        for place, tile in others.items():
            if tile.pixels is None:
                tile.decoded.wait()
            if tile.pixels is None:
                corrupt += self._decode(keys, np.array([place]), out)
            else:
                out[place] = tile.pixels
        out[corrupt] = BACKGROUND
        # Tiles on the slide's edges are padded with anything.
        right, bottom = self.extent.right % self.tile[0], self.extent.bottom % self.tile[1]
        if right:
            out[columns == self._columns - 1, :, right:] = BACKGROUND
        if bottom:
            out[rows == self._rows - 1, bottom:] = BACKGROUND
        return [self._area(key, 1) & self.extent for key in keys[corrupt].tolist()]

    def _decode(self, keys: np.ndarray, places: np.ndarray, out: np.ndarray) -> list[int]:
        """Decode `keys[places]` into `out[places]`, and return the places that are corrupt."""
        if not len(places):
            return []
        keys = keys[places]
        stored = self._fetch(keys)
        # A coarse level is read whole, and many scanners store all bare glass as the same bytes.
        glass = min(stored, key=lambda pieces: len(pieces[0])) if self.downsample[0] > 2 else None
        is_copy = np.array([pieces == glass for pieces in stored] if glass else False, ndmin=1)
        if is_copy.sum() < 2:
            return self._decode_fetched(keys, places, stored, out)
        is_copy[first := is_copy.argmax()] = False
        distinct = list(compress(stored, ~is_copy))
        corrupt = self._decode_fetched(keys[~is_copy], places[~is_copy], distinct, out)
        out[places[is_copy]] = out[places[first]]
        return corrupt + places[is_copy].tolist() * int(places[first] in corrupt)

    def _decode_fetched(
        self, keys: np.ndarray, places: np.ndarray, stored: Column, out: np.ndarray
    ) -> list[int]:
        runs, corrupt = self._runs(keys), []
        listed_keys, listed_places = keys.tolist(), places.tolist()
        while runs:
            start, stop = runs.pop()
            first, place = divmod(listed_keys[start], self._rows), listed_places[start]
            column = out[place : place + stop - start].reshape(-1, self.tile[0], 3)
            try:
                self._tiles.decode(first, stored[start:stop], self._shrink, column)
            except (ValueError, RuntimeError):
                if stop - start == 1:
                    corrupt.append(place)
                else:
                    runs += pairwise(range(start, stop + 1))
        return corrupt

    def _fetch(self, keys: np.ndarray) -> list[tuple[memoryview, ...]]:
        """Read each tile's bytes, in its pieces."""
        columns, rows = np.divmod(keys, self._rows)
        offsets = self._tiles.offsets[:, rows, columns].T.ravel().astype(np.int64)
        counts = self._tiles.counts[:, rows, columns].T.ravel().astype(np.int64)
        order = offsets.argsort()
        starts, ends = offsets[order], np.maximum.accumulate((offsets + counts)[order])
        follows_gap = np.concatenate([[True], starts[1:] > ends[:-1] + MAX_GAP_BYTES])
        calls = np.flatnonzero(follows_gap)
        lengths = np.maximum.reduceat(ends, calls) - starts[calls]
        positions = lengths.cumsum() - lengths
        data = np.empty(lengths.sum(), np.uint8).data
        for start, position, length in np.array([starts[calls], positions, lengths]).T.tolist():
            if os.preadv(self._file.fileno(), [data[position : position + length]], start) < length:
                raise incomplete("it became shorter while it was being read")
        offsets[order] += (positions - starts[calls])[follows_gap.cumsum() - 1]
        pieces = [
            data[a:b] for a, b in zip(offsets.tolist(), (offsets + counts).tolist(), strict=True)
        ]
        return list(zip(*[iter(pieces)] * len(self._tiles.offsets), strict=True))

    def _runs(self, keys: np.ndarray) -> list[tuple[int, int]]:
        """Start and stop of each stretch of the ascending `keys` that runs down one column."""
        breaks = np.flatnonzero((keys[1:] != keys[:-1] + 1) | (keys[1:] % self._rows == 0)) + 1
        return list(pairwise([0, *breaks.tolist(), len(keys)]))

    def _area(self, key: int, count: int) -> Box:
        """The pixels of `count` tiles down a column, starting at `key`."""
        (column, row), (width, height) = divmod(key, self._rows), self.tile
        return Box(column * width, row * height, (column + 1) * width, (row + count) * height)
