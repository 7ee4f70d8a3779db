import io

import numpy as np
import polars as pl
import pytest
from PIL import Image, ImageColor

from histo_platform.tma.cores import Cores
from histo_platform.tma.overview import CAPTION_PX, COLOURS, draw_cores
from histo_platform_tests.slide_files import glass
from histo_platform_tests.tma.arrays import block, cut

CORES = cut(block(3, 4)).cores()


def draw(cores, credits):
    """On bare glass, so that everything that is not glass was drawn."""
    thumbnail = io.BytesIO()
    Image.fromarray(glass(160, 200)).save(thumbnail, "JPEG")
    jpeg = draw_cores(thumbnail.getvalue(), 5000, cores, credits)
    return np.array(Image.open(io.BytesIO(jpeg)), int)


def credits(first_patient="P1"):
    return pl.DataFrame(
        {
            "core": range(12),
            "position": ["A1"] * 11 + [None],
            "patient_id": [first_patient] + ["P2"] * 9 + [None, None],
            "kind": ["patient"] * 10 + ["control", "unlisted"],
        }
    )


def where(picture, mask):
    """The middle of the marked pixels, in the section's pitches."""
    y, x = np.nonzero(mask)
    return 5 * x.mean() / picture.shape[1], 4 * y.mean() / (picture.shape[0] - CAPTION_PX)


def test_controls_and_unlisted_cores_stand_out_where_they_lie():
    picture = draw(CORES, credits())
    for kind, place in (("control", (3, 3)), ("unlisted", (4, 3))):
        coloured = np.abs(picture - ImageColor.getrgb(COLOURS[kind])).sum(axis=-1) < 50
        assert where(picture, coloured) == pytest.approx(place, abs=0.15)


@pytest.mark.parametrize("name", ["P7", "Å$x_1$<b>\n" + "0" * 200])
def test_a_core_shows_its_patient(name):
    before, after = draw(CORES, credits()), draw(CORES, credits(name))
    changed = np.abs(before - after).sum(axis=-1) > 100
    assert where(after, changed) == pytest.approx((1, 1.2), abs=0.2)


def test_a_refused_slide_still_shows_its_cores():
    picture = draw(CORES, None)
    rings = picture[:-CAPTION_PX].max(axis=-1) < 90
    assert where(picture, rings) == pytest.approx((2.5, 2), abs=0.05)


def test_a_slide_without_cores_is_shown_whole():
    assert len(draw(Cores(*np.empty((4, 0))), None)) == 160 + CAPTION_PX
