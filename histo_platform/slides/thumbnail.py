"""A thumbnail that shows which tiles were kept."""

import cv2
import numpy as np
import simplejpeg

from histo_platform.slides.grid import TileGrid
from histo_platform.slides.levels import average_down

KEPT, DROPPED = (0, 90, 60), (255, 140, 0)
MIN_OUTLINED_PX = 8


def draw_overlay(
    grid: TileGrid, kept: np.ndarray, rejected: np.ndarray, is_microarray: bool = False
) -> bytes:
    """Draw the overview as JPEG, with kept tiles in green and dropped ones in orange.

    `kept` and `rejected` are bool (n,). A tile outside the sample is neither.
    """
    height, width = grid.overview.shape[:2]
    # The labelled picture of an array's cores is enlarged from this one.
    side_px, quality = (1024, 85) if is_microarray else (512, 50)
    zoom = min(1, side_px / max(height, width))
    size = max(1, round(width * zoom)), max(1, round(height * zoom))
    halved = average_down(grid.overview, 2 ** int(-np.log2(zoom)))
    picture = cv2.resize(halved, size, interpolation=cv2.INTER_LINEAR)
    scale = zoom / grid.overview_downsample
    corners = np.column_stack([grid.x, grid.y])
    dropped = np.concatenate([corners[rejected], grid.dropped_at])
    square = grid.size * np.array([[0, 0], [1, 0], [1, 1], [0, 1]])

    for tiles, colour in ((corners[kept], KEPT), (dropped, DROPPED)):
        outlines = ((tiles[:, None] + square) * scale).round().astype(np.int32)
        if grid.size * scale >= MIN_OUTLINED_PX:
            cv2.polylines(picture, list(outlines), True, colour)
        elif len(tiles):
            _outline_areas(picture, outlines[:, 0], int(np.ceil(grid.size * scale)) + 1, colour)
    # Colours at half the resolution, as is usual in JPEG, would turn the thin lines grey.
    return simplejpeg.encode_jpeg(picture, quality, colorsubsampling="444", fastdct=True)


def _outline_areas(
    picture: np.ndarray, corners: np.ndarray, side_px: int, colour: tuple[int, int, int]
) -> None:
    """Where a line round each tile would hide the tissue, draw one round each group of tiles."""
    covered = np.zeros((picture.shape[0] + 1, picture.shape[1] + 1), np.uint8)
    covered[corners[:, 1], corners[:, 0]] = 1
    covered = cv2.dilate(covered, np.ones((side_px, side_px)), anchor=(side_px - 1, side_px - 1))
    outlines, _ = cv2.findContours(covered, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    cv2.drawContours(picture, outlines, -1, colour)
