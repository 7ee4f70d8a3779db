"""One level, read through the file's own table of tiles or strips."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from threading import Lock
from typing import BinaryIO

import numpy as np

from histo_platform.slides.damage import incomplete
from histo_platform.slides.levels import BACKGROUND, Box, Level, enclosing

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
    decode: Callable[[Place, list[list[bytes]], int], np.ndarray]
    """From the first place of a column, its tiles' pieces and a shrink, to the tiles one below
    another as uint8 RGB. Raises ValueError or RuntimeError if any is corrupt."""
    joins_from: int | None
    """The least shrink at which a column is decoded in one call; None for never."""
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
        width, height = self.tile
        places = {
            (column, row)
            for part in parts
            for column in range(part.left // width, (part.right - 1) // width + 1)
            for row in range(part.top // height, (part.bottom - 1) // height + 1)
        }
        shown, wanted = box & self.extent, enclosing(parts)
        # Columns and rows whose tiles the reads next to this one will want too.
        edge_columns = {x // width for x in wanted[::2] if x % width and x != self.extent.right}
        edge_rows = {y // height for y in wanted[1::2] if y % height and y != self.extent.bottom}

        def paste(place: Place, count: int, tiles: np.ndarray | None) -> Box:
            left, top = place[0] * width, place[1] * height
            area = Box(left, top, left + width, top + count * height)
            part = area & shown
            pixels[part.inside(box)] = BACKGROUND if tiles is None else tiles[part.inside(area)]
            return part

        for place in self._shared.keys() & places:
            is_corner = place[0] in edge_columns and place[1] in edge_rows
            with self._lock:
                tile = self._shared.get(place) if is_corner else self._shared.pop(place, None)
            if tile is not None:
                paste(place, 1, tile)
                places.remove(place)

        stored, corrupt = self._fetch(places), []
        for place in places - stored.keys():
            paste(place, 1, None)
        for (column, first), count, tiles in self._decode(stored):
            area = paste((column, first), count, tiles)
            if tiles is None:
                corrupt.append(area)
                continue
            for row in range(first, first + count):
                if column in edge_columns or row in edge_rows:
                    tile = tiles[(row - first) * height : (row - first + 1) * height]
                    self._share((column, row), tile.copy() if count > 1 else tile)
        return corrupt

    def _share(self, place: Place, tile: np.ndarray) -> None:
        with self._lock:
            self._shared[place] = tile
            while len(self._shared) * tile.nbytes > SHARED_BYTES:
                del self._shared[next(iter(self._shared))]

    def _fetch(self, places: set[Place]) -> dict[Place, list[bytes]]:
        """The bytes of each tile that the file has, in its pieces."""
        listed = list(places)
        columns, rows = np.array(listed, int).reshape(-1, 2).T
        offsets, counts = (
            self._tiles.offsets[:, rows, columns],
            self._tiles.counts[:, rows, columns],
        )
        stored: dict[Place, list[bytes]] = defaultdict(list)
        present = counts.all(axis=0).tolist()
        for starts, lengths in zip(offsets.tolist(), counts.tolist(), strict=True):
            tiles = zip(starts, lengths, listed, present, strict=True)
            batches: list[list[tuple[int, int, Place]]] = []
            for start, length, place, _ in sorted(tile for tile in tiles if tile[3]):
                if not batches or start - batches[-1][-1][1] > MAX_GAP_BYTES:
                    batches.append([])
                batches[-1].append((start, start + length, place))
            for batch in batches:
                first, last = batch[0][0], max(end for _, end, _ in batch)
                data = os.pread(self._file.fileno(), last - first, first)
                if len(data) < last - first:
                    raise incomplete("it became shorter while it was being read")
                for start, end, place in batch:
                    stored[place].append(data[start - first : end - first])
        return stored

    def _decode(
        self, stored: dict[Place, list[bytes]]
    ) -> Iterator[tuple[Place, int, np.ndarray | None]]:
        """Runs of tiles down a column: the first, how many, and pixels or None if corrupt."""
        runs: list[list[Place]] = []
        joins = self._tiles.joins_from is not None and self._shrink >= self._tiles.joins_from
        for column, row in sorted(stored):
            if not (joins and runs and runs[-1][-1] == (column, row - 1)):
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
