"""Tiles of any number of slides, queued and cut into batches."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from histo_platform.embedding.slide_work import SlideWork
from histo_platform.encoders.engine import Tiles


@dataclass(frozen=True)
class Part:
    """Consecutive rows of a batch, and where their embeddings belong."""

    work: SlideWork
    indices: np.ndarray
    tiles: Tiles

    def __getitem__(self, rows: slice) -> "Part":
        tiles = Tiles(self.tiles.pixels[rows], self.tiles.affine)
        return Part(self.work, self.indices[rows], tiles)


class TileQueue:
    """First in, first out. No pixel is copied."""

    def __init__(self) -> None:
        self._parts: deque[Part] = deque()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, part: Part) -> None:
        if len(part.indices):
            self._parts.append(part)
            self._count += len(part.indices)

    def take(self, most: int) -> list[Part]:
        batch = []
        while self._parts and most:
            part = self._parts.popleft()
            if len(part.indices) > most:
                self._parts.appendleft(part[most:])
                part = part[:most]
            batch.append(part)
            most -= len(part.indices)
            self._count -= len(part.indices)
        return batch
