import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from histo_platform.errors import SlideError
from histo_platform.slides.opening import open_slide
from histo_platform_tests.slide_files import (
    glass,
    section_on_glass,
    shrink,
    tissue_pixels,
    write_slide,
)
from histo_platform_tests.slides.reading import difference, read_tiles


@pytest.mark.parametrize("stated", [None, 25_400 / 72, 25_400 / 600, 25_400 / 2400, 0.001])
def test_without_a_believable_scale_a_slide_fails_until_one_is_given(tmp_path, stated):
    path = write_slide(tmp_path / "a.tiff", section_on_glass(1, 1), stated)
    with pytest.raises(SlideError, match=r"`mpp` in slides\.csv.*cohort's settings"):
        open_slide(path)
    assert read_tiles(path, fallback_mpp=0.5).corners == [(224, 224)]


def test_a_jpegs_print_resolution_is_no_scale(tmp_path):
    Image.fromarray(glass(64, 64)).save(tmp_path / "a.jpg", dpi=(300, 300))
    with pytest.raises(SlideError, match=r"84\.67 um/px is not believable"):
        open_slide(tmp_path / "a.jpg")


def test_a_slides_own_mpp_overrides_the_file_and_a_cohorts_does_not(tmp_path):
    path = write_slide(tmp_path / "a.tiff", glass(64, 64), 0.25)
    with open_slide(path, fallback_mpp=1.0) as stated, open_slide(path, 0.4, 1.0) as corrected:
        assert (stated.mpp, corrected.mpp) == (0.25, 0.4)
    with pytest.raises(SlideError, match="`mpp` = 500 is outside"):
        open_slide(path, 500.0)


def test_imagej_states_its_scale_in_microns(tmp_path):
    options = {"imagej": True, "resolution": (4, 4), "metadata": {"unit": "um"}}
    tifffile.imwrite(tmp_path / "a.tif", glass(64, 64), **options)
    with open_slide(tmp_path / "a.tif") as slide:
        assert slide.mpp == 0.25


def test_pixels_that_are_not_square_are_refused(tmp_path):
    options = {"resolution": (20_000, 40_000), "resolutionunit": "CENTIMETER"}
    tifffile.imwrite(tmp_path / "a.tif", glass(64, 64), **options)
    with pytest.raises(SlideError, match="not square"):
        open_slide(tmp_path / "a.tif", fallback_mpp=0.5)


def test_a_coarse_scan_is_refused_rather_than_upsampled(tmp_path):
    path = write_slide(tmp_path / "a.tiff", tissue_pixels(400, 400), 0.63)
    with pytest.raises(SlideError, match="not upsampled"):
        read_tiles(path)
    assert read_tiles(path, 0.625).grid.size == 179


@pytest.mark.parametrize("mpp", [0.227, 0.25, 0.2527, 0.263, 0.4862, 0.5])
def test_one_scene_gives_the_same_tiles_at_any_scale(tmp_path, mpp):
    scene = cv2.resize(tissue_pixels(480, 480), (4800, 4800), interpolation=cv2.INTER_CUBIC)
    scan = shrink(scene, mpp / 0.05)
    tiles = read_tiles(write_slide(tmp_path / "a.tiff", scan, mpp))
    assert tiles.grid.size * mpp == pytest.approx(112, abs=mpp / 2)
    assert len(tiles.corners) == 4
    for (x, y), pixels in zip(tiles.corners, tiles.pixels, strict=True):
        edges = x, y, x + tiles.grid.size, y + tiles.grid.size
        left, top, right, bottom = (round(edge * 4800 / len(scan)) for edge in edges)
        expected = cv2.resize(
            scene[top:bottom, left:right], (224, 224), interpolation=cv2.INTER_AREA
        )
        error = difference(pixels, expected)
        assert error < 4  # JPEG alone accounts for 3.7 at 0.5 um/px
        assert error < 0.6 * difference(pixels, np.roll(expected, 1, axis=1))
