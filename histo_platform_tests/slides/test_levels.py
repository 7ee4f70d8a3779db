import cv2
import numpy as np
import pytest
import tifffile

from histo_platform.slides.levels import true_downsample
from histo_platform_tests.slide_files import shrink, tissue_pixels
from histo_platform_tests.slides.reading import difference, read_tiles

TINT = np.array([0, 0, 15], np.uint8)
"""Marks a level, to show that it was the one read."""


@pytest.mark.parametrize(
    ("full", "size", "expected"),
    [
        ((4443, 3567), (1110, 891), (4, 4)),
        ((4010, 8020), (1000, 2000), (4.01, 4.01)),
        ((3000, 2100), (768, 768), (4, 4)),
        ((97_792, 221_184), (3072, 6912), (32, 32)),
        ((3000, 2000), (256, 256), None),
        ((3000, 2000), (700, 200), None),
    ],
    ids=["rounded", "4.01", "padded", "both padded", "padded beyond telling", "another picture"],
)
def test_a_levels_downsample_is_its_true_one(full, size, expected):
    assert true_downsample(full, size, (256, 256)) == expected


def write_levels(path, *levels):
    with tifffile.TiffWriter(path) as tiff:
        for number, pixels in enumerate(levels):
            tiff.write(pixels, tile=(256, 256), subfiletype=int(number > 0), metadata=None)
    return path


@pytest.mark.parametrize("kind", ["4.01", "padded"])
def test_an_odd_level_is_used_and_stays_aligned_with_level_0(tmp_path, kind):
    side = 2807 if kind == "4.01" else 2800
    full = cv2.resize(tissue_pixels(500, 500), (side, side), interpolation=cv2.INTER_CUBIC)
    level = shrink(full, side / 700) + TINT
    if kind == "padded":
        level = np.pad(level, [(0, 68), (0, 68), (0, 0)], constant_values=255)
    tiles = read_tiles(write_levels(tmp_path / "a.tiff", full, level), 0.5, mpp=2.0)
    assert len(tiles.corners) == 9
    for (x, y), pixels in zip(tiles.corners, tiles.pixels, strict=True):
        assert difference(pixels, shrink(full[y : y + 896, x : x + 896], 4) + TINT) < 1.5


def test_a_40x_jpeg_slide_is_read_from_level_0_whatever_levels_it_stores(tmp_path):
    full = tissue_pixels(896, 896)
    with tifffile.TiffWriter(tmp_path / "a.tiff") as tiff:
        tiff.write(full, tile=(256, 256), compression="jpeg")
        tiff.write(shrink(full, 2) + TINT, tile=(256, 256), compression="jpeg", subfiletype=1)
    assert (
        difference(read_tiles(tmp_path / "a.tiff", 0.25).pixels[0], shrink(full, 2)[:224, :224]) < 3
    )
