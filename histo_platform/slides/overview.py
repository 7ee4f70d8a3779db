"""The whole slide at low resolution, made from its own pixels and never its label or macro."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import cv2
import numpy as np

from histo_platform.machine import cpu_count
from histo_platform.slides.levels import BACKGROUND, Box, Level
from histo_platform.slides.slide import Slide

MIN_TILE_SIDE_PX = 6
MIN_LONG_SIDE_PX = 512
MAX_OVERVIEW_PX = 20 * 10**6
THREADED_FROM_CHUNKS = 8


@dataclass(frozen=True)
class Overview:
    pixels: np.ndarray
    """uint8 (height, width, 3)."""
    downsample: int
    corrupt: list[Box]
    """Level-0 areas that no level shows, so that nobody knows whether they are tissue."""


def overview_downsample(slide: Slide, tile_px: int) -> int:
    """Fine enough to judge tiles of `tile_px` level-0 pixels, and to look at."""
    coarsest = min(tile_px / MIN_TILE_SIDE_PX, max(slide.width, slide.height) / MIN_LONG_SIDE_PX)
    downsample = 2 ** max(0, math.floor(math.log2(coarsest)))
    while slide.width * slide.height > MAX_OVERVIEW_PX * downsample**2:
        downsample *= 2
    return downsample


def read_overview(slide: Slide, downsample: int) -> Overview:
    """Read the whole slide, `downsample` times smaller."""
    extent = Box(0, 0, slide.width, slide.height).scaled(1 / downsample, 1 / downsample)
    pixels = np.full((extent.height, extent.width, 3), BACKGROUND, np.uint8)

    # What is corrupt in a coarse level is looked up in the next finer one.
    areas = [extent]
    for stored in reversed(
        slide.levels[: slide.levels.index(slide.stored_level_for(downsample)) + 1]
    ):
        factor = 2 ** max(0, math.floor(math.log2(1.07 * downsample / stored.downsample[0])))
        level = stored.reduced(factor)
        across, down = (side / downsample for side in level.downsample)
        corrupt = [box for area in areas for box in _paint(pixels, area, level, across, down)]
        areas = [box.scaled(across, down) & extent for box in corrupt]
    lost = [box.scaled(*level.downsample) for box in corrupt]
    return Overview(slide.in_output_colours(pixels), downsample, lost)


def _paint(overview: np.ndarray, area: Box, level: Level, across: float, down: float) -> list[Box]:
    """Fill `area` from a level whose pixels span `across` and `down` of the overview's."""
    source = area.scaled(1 / across, 1 / down) & level.extent
    if not source:
        return []
    target = overview[area.top : area.bottom, area.left : area.right]
    is_exact = source == area and (across, down) == (1, 1)
    pixels = target if is_exact else np.empty((source.height, source.width, 3), np.uint8)

    def read(chunk: Box) -> list[Box]:
        region = level.read(chunk)
        pixels[chunk.inside(source)] = region.pixels
        return region.corrupt

    chunks = list(source.pieces(*level.chunk))
    if len(chunks) < THREADED_FROM_CHUNKS:
        corrupt = list(map(read, chunks))
    else:
        with ThreadPoolExecutor(min(cpu_count(), 8)) as pool:
            corrupt = list(pool.map(read, chunks))

    if not is_exact:
        left = (area.left + 0.5) / across - 0.5 - source.left
        top = (area.top + 0.5) / down - 0.5 - source.top
        matrix = np.array([[1 / across, 0, left], [0, 1 / down, top]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        size = area.width, area.height
        target[:] = cv2.warpAffine(pixels, matrix, size, None, flags, cv2.BORDER_REPLICATE)
    return [box for boxes in corrupt for box in boxes]
