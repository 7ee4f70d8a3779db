"""The one route by which a slide's pixels reach a model: decoded, cut, resampled, normalised."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from histo_platform.encoders.normalization import tile_statistics
from histo_platform.machine import cpu_count
from histo_platform.slides.blocks import BLOCK_PX, TileBlock, tile_blocks
from histo_platform.slides.grid import Squares
from histo_platform.slides.quality import sharpness
from histo_platform.slides.resample import Span, resample_alone
from histo_platform.slides.slide import Slide
from histo_platform.slides.stains import normalize_stain


@dataclass(frozen=True)
class TilePixels:
    """A block's tiles, and what was measured on them."""

    pixels: Any
    """uint8 (n, size, size, 3): an array, or a tensor on the reader's device."""
    corrupt_share: np.ndarray
    """float32 (n,): how much of each tile could not be decoded."""
    sharpness: np.ndarray
    """float32 (n,)."""
    statistics: np.ndarray | None
    """From `tile_statistics`, if they were asked for."""


class TileReader:
    """Makes tiles on the CPU. A tile's pixels do not depend on the others in its block."""

    spare_bytes = 0
    """Memory on a device in which tiles may wait, beyond the usual read-ahead."""

    @property
    def block_px(self) -> int:
        """The best size of a block, in pixels of the level that is read."""
        return BLOCK_PX

    @property
    def threads(self) -> int:
        """How many blocks should be read at once."""
        return cpu_count()

    def read(self, block: TileBlock, with_statistics: bool = False) -> TilePixels:
        """Decode a block and make its tiles. Safe to call from several threads."""
        windows, side, (width, height) = block.decode(), block.side_px, block.span.tolist()
        pixels = np.empty((len(block), side, side, 3), np.uint8)
        for number, (left, top) in enumerate(block.starts.tolist()):
            spans = Span(left, left + width, side), Span(top, top + height, side)
            resample_alone(windows.window(number), *spans, pixels[number])
        pixels = block.slide.in_output_colours(pixels)
        as_scanned, pixels = pixels, normalize_stain(pixels, block.slide.stain)
        statistics = tile_statistics(pixels) if with_statistics else None
        return TilePixels(pixels, block.corrupt_shares(windows), sharpness(as_scanned), statistics)

    def select(self, pixels: Any, chosen: np.ndarray) -> Any:
        """Copy the tiles that a bool (n,) array chooses from what `read` gave."""
        return pixels[chosen]


def read_squares(slide: Slide, squares: ArrayLike, side_px: int) -> np.ndarray:
    """Read squares, each an x, y and size in level-0 pixels, as uint8 (n, side_px, side_px, 3)."""
    x, y, sizes = np.array(squares, np.int64).reshape(-1, 3).T
    pixels = np.empty((len(x), side_px, side_px, 3), np.uint8)
    reader = TileReader()
    for size in set(sizes.tolist()):
        alike = np.flatnonzero(sizes == size)
        for block in tile_blocks(slide, Squares(x[alike], y[alike], size), side_px):
            pixels[alike[block.indices]] = reader.read(block).pixels
    return pixels
