"""Telling tissue from glass and pen in a low-resolution picture.

The rules are on colour, against the slide's own glass. A threshold fitted to each slide (Otsu's)
would lose pale tissue beside dark, halve an image that is all tissue, and find tissue in noise.
"""

from dataclasses import dataclass

import cv2
import numpy as np

SQUARE = np.ones((3, 3), np.uint8)
MAX_GLASS_TINT = 12
BAND_PX = 2**20


@dataclass(frozen=True)
class Masks:
    """bool (height, width). What is stained and not pen is tissue."""

    stained: np.ndarray
    pen: np.ndarray
    dark_field: bool
    """Whether the background is black, as in a fluorescence scan; then both masks are empty."""

    @property
    def tissue(self) -> np.ndarray:
        return self.stained & ~self.pen


def find_tissue(picture: np.ndarray) -> Masks:
    """From uint8 (height, width, 3), at some 2 to 30 microns a pixel."""
    darkest, brightest = _extremes(*cv2.split(picture))
    if _is_dark_field(darkest, brightest):
        nothing = np.zeros(picture.shape[:2], bool)
        return Masks(nothing, nothing, dark_field=True)
    glass = _glass_colour(picture, darkest)
    balanced = cv2.transform(picture, np.diag(glass.max() / glass))
    bands = np.array_split(balanced, -(-darkest.size // BAND_PX))  # keeps the temporaries small
    stained, surely_pen, maybe_pen = np.concatenate([_classify(band) for band in bands], axis=1)
    pen = _pen_strokes(surely_pen, maybe_pen | surely_pen)
    # Specks of noise go; then slits and small lumens count as part of the tissue around them.
    solid = cv2.medianBlur(stained.view(np.uint8), 3)
    closed = cv2.morphologyEx(solid, cv2.MORPH_CLOSE, SQUARE)
    return Masks(closed.view(bool), pen, dark_field=False)


def _extremes(
    red: np.ndarray, green: np.ndarray, blue: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    return np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)


def _is_dark_field(darkest: np.ndarray, brightest: np.ndarray) -> bool:
    """Mostly black, with next to nothing that light passed through. Pure white is unscanned."""
    black = np.count_nonzero(brightest < 60)
    lit = np.count_nonzero((darkest > 90) & (darkest < 255))
    return bool(black > 0.3 * np.count_nonzero(darkest < 255) and lit < 0.01 * black)


def _glass_colour(picture: np.ndarray, darkest: np.ndarray) -> np.ndarray:
    """The colour of what is bright, even and nearly grey; white if there is hardly any."""
    even = cv2.morphologyEx(darkest, cv2.MORPH_GRADIENT, SQUARE) <= 6
    step = max(1, round((darkest.size / 10_000) ** 0.5))
    candidates = (even & (darkest > 150) & (darkest < 255))[::step, ::step]
    colours = picture[::step, ::step][candidates].astype(np.int16)
    red, green, blue = colours.T
    colours = colours[
        (red + blue - 2 * green <= 2 * MAX_GLASS_TINT) & (np.ptp(colours, axis=1) < 40)
    ]
    if len(colours) < 0.02 * candidates.size:
        return np.full(3, 255.0)
    return np.median(colours, axis=0)


def _classify(picture: np.ndarray) -> np.ndarray:
    """bool (3, height, width): stained, surely pen, and pen if it adjoins some."""
    red, green, blue = (channel.astype(np.int16) for channel in cv2.split(picture))
    darkest, brightest = _extremes(red, green, blue)
    chroma, shade = brightest - darkest, 255 - brightest
    # Eosin and haematoxylin both absorb green most. Other stains must be more colourful.
    stained = (red + blue - 2 * green > 13 + shade // 12) | (chroma > 22 + shade // 8)

    purple = np.minimum(red, blue) - green
    over_green, over_red = red - green, blue - red
    # Ink lies on the coverslip, out of focus, and has none of tissue's texture.
    even = cv2.dilate(np.abs(cv2.Laplacian(red + blue, cv2.CV_16S)), SQUARE) <= 20
    green_pen = (over_green < -20) & (green >= blue - 10)
    # Some scanners show haematoxylin as a pure blue too, but neither so deep nor so even.
    deep_blue = (5 * over_red > 3 * blue) & ((over_green <= 4) | (over_red > 110))
    pale_blue = (3 * over_red > blue) & ((over_green < -20) | (even & (over_green <= 4)))
    blue_pen = (over_red > 35) & (deep_blue | pale_blue)
    # Eosin lets some blue through, however saturated. Thin or crimson ink does too, but evenly.
    blueness = np.abs(blue - green)
    thick, thin = (9 * blueness < over_green) & (green < 80), even & (4 * blueness < over_green)
    red_pen = (thick & (over_green > 100)) | (thin & (over_green > 70))
    black_pen = ((brightest < 55) & (purple < 10)) | ((brightest < 140) & (chroma < 14))
    surely = green_pen | blue_pen | red_pen | black_pen
    maybe = (
        (over_green < -5)
        | ((over_red > 40) & (6 * over_green < over_red))
        | ((over_green > 25) & (4 * blueness < over_green))
        | ((brightest < 170) & (purple < 6) & (chroma < 35))
    )
    return np.stack([stained, surely, maybe])


def _pen_strokes(surely: np.ndarray, maybe: np.ndarray) -> np.ndarray:
    """Connected areas of doubtful colour, of which a fair part is surely ink."""
    if not surely.any():
        return surely
    count, labels = cv2.connectedComponents(maybe.view(np.uint8))
    area = np.bincount(labels[maybe], minlength=count)
    sure = np.bincount(labels[surely], minlength=count)
    # A few pixels are a nucleus, a red cell or dust.
    is_pen = (sure >= 6) & (sure >= 0.15 * area)
    return np.take(is_pen, labels.astype(np.int32, copy=False)) | cv2.erode(
        surely.view(np.uint8), SQUARE
    ).view(bool)
