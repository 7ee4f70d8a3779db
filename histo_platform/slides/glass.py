"""Find a slide's background, black or glass, and measure colour and texture against it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import cv2
import numpy as np

from histo_platform.slides.levels import average_down

SQUARE = np.ones((3, 3), np.uint8)
WINDOW = (5, 5)
WHITE = 255
MAX_CANVAS_LEVEL = 16
BLACK_BELOW = 60
BLOCK_PX = 4
MAX_GREY_PINKNESS = 24
MAX_EVEN_ROUGHNESS = 40


@dataclass(frozen=True)
class BlackBackground:
    canvas: np.ndarray
    """bool (height, width): the black fill around a scan."""
    dark_field: bool
    """Whether the scan itself is black, as in fluorescence."""


class View:
    """A picture whose glass has been made a neutral grey. Arrays are uint8 (height, width)."""

    def __init__(self, channels: Sequence[np.ndarray], roughness: np.ndarray, white: int) -> None:
        self.red, self.green, self.blue = channels
        self.roughness = roughness
        """How far 5 x 5 pixels lie from their local median, in all, less the scanner's noise."""
        self.white = white
        """The grey level of the glass."""
        self.darkest, self.brightest = extremes(*channels)
        self.chroma = self.brightest - self.darkest
        self.absorbed = white - np.minimum(self.darkest, np.full_like(self.darkest[0], white))
        """Grey levels lost in the darkest channel."""

    def pinkness(self) -> np.ndarray:
        """Red plus blue less twice green, as int16."""
        return self.red.astype(np.int16) + self.blue - self.green - self.green

    def sampled(self, step: int) -> "View":
        """Every `step`th pixel of every `step`th row."""
        arrays = self.red, self.green, self.blue, self.roughness
        *channels, roughness = (array[::step, ::step].copy() for array in arrays)
        return View(channels, roughness, self.white)


def extremes(*channels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's darkest and brightest channel."""
    return reduce(np.minimum, channels), reduce(np.maximum, channels)


def percentile(values: np.ndarray, where: np.ndarray, percent: float) -> float:
    """A percentile of uint8 (height, width) values within a bool mask; 0 if that is empty."""
    counts = cv2.calcHist([values], [0], where.view(np.uint8), [256], [0, 256]).cumsum(dtype=float)
    return float(np.searchsorted(counts, counts[-1] * percent / 100))


def find_black_background(picture: np.ndarray) -> BlackBackground:
    """Tell a fluorescence scan from a bright-field one, which may lie on a black canvas."""
    canvas = np.zeros(picture.shape[:2], bool)
    if cv2.extractChannel(picture, 0).min() >= BLACK_BELOW:  # As on most slides.
        return BlackBackground(canvas, dark_field=False)
    darkest, brightest = extremes(*cv2.split(picture))
    # A canvas holds more of the picture's border than a pen stroke would.
    border = np.concatenate([brightest[0], brightest[-1], brightest[:, 0], brightest[:, -1]])
    if np.mean(border <= MAX_CANVAS_LEVEL) > 0.2:
        canvas = cv2.dilate((brightest <= MAX_CANVAS_LEVEL).view(np.uint8), SQUARE).view(bool)

    # Pure white is unscanned.
    black, scanned = np.count_nonzero(brightest < BLACK_BELOW), np.count_nonzero(darkest < WHITE)
    if black <= 0.3 * scanned:
        return BlackBackground(canvas, dark_field=False)
    # However small a bright-field scan is, light passed through a solid part of it.
    lit = ((darkest > 90) & (darkest < WHITE)).view(np.uint8)
    has_scan = np.count_nonzero(cv2.erode(lit, SQUARE)) > 0.1 * (scanned - black)
    return BlackBackground(canvas, bool(not has_scan and np.count_nonzero(lit) < 0.01 * black))


def against_glass(picture: np.ndarray) -> View:
    """Take the glass's tint and the scanner's noise out of uint8 (height, width, 3)."""
    channels = cv2.split(picture)
    # A median keeps edges and slopes, so what differs from it is texture alone.
    texture = cv2.absdiff(channels[1], cv2.medianBlur(channels[1], WINDOW[0]))
    roughness = cv2.boxFilter(texture, -1, WINDOW, normalize=False)
    colour, noise = _find_glass(picture, roughness)
    white = int(colour.max())
    balanced = [
        channel if level == white else cv2.convertScaleAbs(channel, alpha=white / level)
        for channel, level in zip(channels, colour, strict=True)
    ]
    floor = np.full_like(roughness[0], min(1.4 * noise, 200))
    return View(balanced, np.maximum(roughness, floor) - floor, white)


def _find_glass(picture: np.ndarray, roughness: np.ndarray) -> tuple[np.ndarray, float]:
    """The colour and roughness of what is bright and even; white if there is hardly any.

    Any tint will do, but a nearly grey one is tried first.
    """
    blocks, roughness = average_down(picture, BLOCK_PX), roughness[::BLOCK_PX, ::BLOCK_PX]
    pixels = cv2.split(cv2.resize(picture, blocks.shape[1::-1], interpolation=cv2.INTER_NEAREST))
    red, green, blue = cv2.split(blocks)
    darkest, brightest = extremes(red, green, blue)
    # Noise averages out over a block, and the texture of even the palest tissue does not.
    flat = cv2.morphologyEx(green, cv2.MORPH_GRADIENT, SQUARE) <= 3
    even = (flat | (roughness <= MAX_EVEN_ROUGHNESS)) & (darkest > 110) & (darkest < WHITE)
    pink = red.astype(np.int16) + blue - green - green > MAX_GREY_PINKNESS
    grey = (darkest > 150) & (brightest - darkest < 40) & ~pink
    few = 0.02 * np.count_nonzero(brightest > MAX_CANVAS_LEVEL)

    for candidates in (even & grey, even):
        if np.count_nonzero(candidates) <= few:
            continue
        colour = np.array([percentile(channel, candidates, 50) for channel in pixels])
        alike = cv2.inRange(blocks, colour - 4, colour + 4) > 0
        is_flat = np.count_nonzero(alike & flat) > np.count_nonzero(alike) / 2
        is_brightest = np.count_nonzero(green > colour[1] + 6) < few
        bears_tissue = np.count_nonzero(green < colour[1] - 30) > few / 4
        # Even pink could be eosin, so it needs all the evidence.
        if colour[0] + colour[2] - 2 * colour[1] > MAX_GREY_PINKNESS:
            is_glass = is_flat and is_brightest and bears_tissue and colour[1] > 170
        else:
            is_blank = np.mean(alike) > 0.9
            is_glass = is_flat or is_blank or (is_brightest and bears_tissue)
        if is_glass:
            return colour, percentile(roughness, alike & candidates, 50)
    return np.full(3, float(WHITE)), 0
