"""Find marker pen and margin ink in a low-resolution picture of a slide.

Some colours are no mix of haematoxylin, eosin and DAB, and are ink. Others could be either: red is
also blood, navy also haematoxylin, and black also DAB. Those are ink only where they lack the
texture of tissue, being smooth or streaked.
"""

import cv2
import numpy as np

from histo_platform.slides.glass import SQUARE, View, extremes

BAND_PX = 2**17
MAX_SMOOTH = 20
MAX_UNDER_THICK_INK = 100
"""`View.roughness` of ink on glass, and of what shows through thick ink."""
MIN_SURE_PX = 6
"""Fewer are a nucleus, a red cell or dust."""
MIN_SURE_SHARE = 0.15
MIN_STREAKED_PX = 300
STREAK_WINDOW = (15, 15)
STREAK_BAND_ROWS = 128
MIN_COHERENCE = 0.7
"""Of the structure tensor: 0 for texture without a direction, and 1 for parallel lines."""
MIN_DYE_CORRELATION = 0.92
"""Between how dark and how colourful pixels are. Muscle runs one way too, but nuclei lower this."""
DYE_SAMPLE_PX = 4000


def find_pen(view: View, eosin: bool, skip: np.ndarray) -> np.ndarray:
    """Find ink, as bool (height, width), outside the mask `skip`.

    `eosin` says that the slide's tissue is pink, so that blue and grey are ink even with texture.
    """
    red, green, blue = view.red, view.green, view.blue
    # Glass and plain pink or purple are most of a slide, and need no closer look.
    over_green, blueness = cv2.subtract(red, green), cv2.subtract(blue, green)
    purple = (over_green > 15) & (blueness > over_green // 2) & (blueness < 110) & (red > 60)
    places = np.flatnonzero((view.absorbed > 12) & ~purple & ~skip)
    masks = np.zeros((3, green.size), bool)
    for band in np.array_split(places, len(places) // BAND_PX + 1):  # keeps the temporaries small
        colours = [channel.take(band).astype(np.int16) for channel in (red, green, blue)]
        judged = _judge_colours(colours, view.roughness.take(band), eosin)
        for mask, found in zip(masks, judged, strict=True):
            mask[band[found]] = True
    sure, doubtful, ink_hue = masks.reshape(3, *green.shape)
    pen = _strokes(sure, doubtful)
    if not eosin:  # A stroke's rim has texture, from the tissue under it or from the edge itself.
        pen |= cv2.dilate(pen.view(np.uint8), SQUARE, iterations=2).view(bool) & ink_hue
    return pen | _streaks(ink_hue & ~pen, view)


def _judge_colours(
    colours: list[np.ndarray], roughness: np.ndarray, eosin: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which pixels are surely ink, which are ink if they adjoin some, and which have its hue."""
    red, green, blue = colours
    darkest, brightest = extremes(red, green, blue)
    chroma, purple = brightest - darkest, np.minimum(red, blue) - green
    over_green, over_red, blueness = red - green, blue - red, np.abs(blue - green)

    smooth = roughness <= MAX_SMOOTH
    no_counterstain = smooth | eosin

    greenish = green >= blue - 10
    green_pen = (over_green < -20) & greenish
    # Some scanners show haematoxylin as a pure blue too, but neither so deep nor so even.
    deep_blue = (5 * over_red > 3 * blue) & (over_red > 35) & ((over_green <= 4) | (over_red > 110))
    pale_blue = (3 * over_red > blue) & ((over_green < -20) | (smooth & (over_green <= 4)))
    blue_pen = (deep_blue | (pale_blue & (over_red > 35))) & no_counterstain
    blue_pen |= deep_blue & (over_red > 110)
    # Eosin lets more blue through, however saturated. Blood does not, but has texture.
    red_hue = 4 * blueness < over_green
    thick = (9 * blueness < over_green) & (green < 80) & (roughness <= MAX_UNDER_THICK_INK)
    red_pen = (thick & (over_green > 100)) | (smooth & red_hue & (over_green > 70))
    # DAB stays brown, however strong.
    black = (brightest < 55) & (purple < 10) & (red - blue < 8 + red // 4)
    dark = black | ((brightest < 140) & (chroma < 14))
    black_pen = dark & (eosin | (smooth & (3 * over_green <= red)))
    sure = green_pen | blue_pen | red_pen | black_pen

    cyan = over_green < -5
    bluish = (over_red > 40) & (6 * over_green < over_red)
    greyish = (purple < 6) & (chroma < 35) & (brightest < 170)
    doubtful = (
        ((cyan | bluish | greyish) & no_counterstain)
        | (cyan & (greenish | (2 * over_red > blue)))
        | (red_hue & (over_green > 25))
        | (bluish & (5 * over_red > 3 * blue))
        | black
    )
    reddish = (over_green > 10) & (2 * blueness < over_green)
    return sure, sure | doubtful, cyan | bluish | reddish | greyish


def _strokes(sure: np.ndarray, doubtful: np.ndarray) -> np.ndarray:
    """Connected areas of doubtful colour, of which a fair part is surely ink."""
    if np.count_nonzero(sure) < MIN_SURE_PX:
        return np.zeros_like(sure)
    count, labels = cv2.connectedComponents(doubtful.view(np.uint8))
    area = np.bincount(labels[doubtful], minlength=count)
    sure_area = np.bincount(labels[sure], minlength=count)
    is_pen = (sure_area >= MIN_SURE_PX) & (sure_area >= MIN_SURE_SHARE * area)
    pen = cv2.erode(sure.view(np.uint8), SQUARE).view(bool)
    pen[doubtful] |= is_pen[labels[doubtful]]
    return pen


def _streaks(ink_hue: np.ndarray, view: View) -> np.ndarray:
    """Connected areas of an ink's hue that are streaked, as a dry marker leaves them."""
    pen = np.zeros(ink_hue.shape, np.uint8)
    solid = cv2.medianBlur(ink_hue.view(np.uint8), 3)
    areas = cv2.morphologyEx(solid, cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8))
    for outline in cv2.findContours(areas, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:
        # Outlines of holes, which run the other way, have a positive area.
        if -cv2.contourArea(outline, oriented=True) < MIN_STREAKED_PX:
            continue
        left, top, width, height = cv2.boundingRect(outline)
        box = slice(top, top + height), slice(left, left + width)
        area = areas[box].copy()
        cv2.floodFill(area, None, (outline[0, 0] - (left, top)).tolist(), 2, flags=8)
        area = (area == 2).view(np.uint8)
        # The edge of anything runs one way, so only the inside is judged.
        inside = cv2.erode(area, SQUARE, iterations=3, borderValue=0)
        if _is_one_dye(view, box, inside) and _runs_one_way(view.green[box], inside):
            pen[box] |= area
    return pen.view(bool)


def _is_one_dye(view: View, box: tuple[slice, slice], inside: np.ndarray) -> bool:
    """Whether the area marked by `inside` is grey, or one colour laid thinner and thicker."""
    places = np.flatnonzero(inside.view(bool))
    if len(places) < MIN_STREAKED_PX / 2:
        return False
    sample = np.unravel_index(places[:: len(places) // DYE_SAMPLE_PX + 1], inside.shape)
    absorbed, chroma = view.absorbed[box][sample], view.chroma[box][sample]
    if chroma.mean() < absorbed.mean() / 20:
        return True
    # The darkest tenth is left out, or a fold would decide.
    usual = absorbed <= np.percentile(absorbed, 90)
    spread = np.cov(absorbed[usual], chroma[usual])
    return bool(spread[0, 1] > MIN_DYE_CORRELATION * np.sqrt(spread[0, 0] * spread[1, 1]))


def _runs_one_way(grey: np.ndarray, inside: np.ndarray) -> bool:
    """Whether most of the area marked by `inside` has a texture of parallel lines."""
    # In bands of rows, each cropped to the area: a needle biopsy fills little of its box.
    reach, area = STREAK_WINDOW[0], np.count_nonzero(inside)
    perhaps_streaked = area
    for top in range(0, len(inside), STREAK_BAND_ROWS):
        left, _, width, _ = cv2.boundingRect(inside[top : top + STREAK_BAND_ROWS])
        first = max(0, top - reach)
        rows = slice(first, top + STREAK_BAND_ROWS + reach)
        box = rows, slice(max(0, left - reach), left + width + reach)
        plain = inside[box].view(bool) & ~_coherent(grey[box], inside[box])
        perhaps_streaked -= np.count_nonzero(plain[top - first :][:STREAK_BAND_ROWS])
        if perhaps_streaked <= 0.6 * area:
            return False
    return True


def _coherent(grey: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Which pixels lie among the area's parallel lines."""
    slopes = (cv2.Scharr(grey, cv2.CV_32F, *order) * inside for order in ((1, 0), (0, 1)))
    # A stain that only grows stronger towards one side makes no lines.
    dx, dy = ((slope - cv2.blur(slope, STREAK_WINDOW)) * inside for slope in slopes)
    xx, yy, xy = (cv2.blur(product, STREAK_WINDOW) for product in (dx * dx, dy * dy, dx * dy))
    return cv2.magnitude(xx - yy, 2 * xy) > MIN_COHERENCE * (xx + yy)
