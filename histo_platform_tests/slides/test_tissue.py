import io

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from histo_platform.settings.tiles import TileSettings
from histo_platform.slides.grid import plan_tiles
from histo_platform.slides.opening import open_slide
from histo_platform.slides.thumbnail import draw_overlay
from histo_platform_tests.slide_files import (
    GLASS,
    glass,
    section_on_glass,
    tissue_pixels,
    write_slide,
)
from histo_platform_tests.slides.reading import read_tiles

PENS = {
    "green": (30, 150, 110),
    "blue": (40, 70, 180),
    "navy": (25, 30, 100),
    "red": (200, 25, 30),
    "crimson": (220, 20, 60),
    "black": (22, 20, 18),
    "coverslip edge": (42, 44, 41),
}


@pytest.fixture
def tiled(tmp_path):
    return lambda pixels, **options: read_tiles(write_slide(tmp_path / "a.tiff", pixels), **options)


def through(pixels, colour):
    """As seen through a filter that turns glass into `colour`."""
    return (pixels * (np.array(colour) / GLASS)).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    "colour", [(255, 255, 255), (222, 218, 230), (238, 232, 215), (190, 190, 190)]
)
def test_noisy_glass_of_any_tint_is_empty_and_tissue_on_it_is_found(tiled, colour):
    noise = np.random.default_rng(0).normal(0, 10, (672, 896, 3))
    empty = tiled((through(glass(672, 896), colour) + noise).clip(0, 255).astype(np.uint8))
    assert (empty.corners, empty.dropped) == ([], {})
    assert "No stained tissue" in empty.grid.empty_reason
    assert tiled(through(section_on_glass(1, 2), colour)).corners == [(224, 224), (448, 224)]


@pytest.mark.parametrize("dye", [(0, 0, 1), (1, 0, 0), (1, 0.2, 1)])
def test_a_fluorescence_scan_is_empty(tiled, dye):
    glow = 255 - section_on_glass(2, 2)[..., 1:2]
    tiles = tiled((glow * np.array(dye)).astype(np.uint8))
    assert (tiles.corners, tiles.dropped) == ([], {})
    assert "fluorescence" in tiles.grid.empty_reason


@pytest.mark.parametrize("channels", [1, 3, 5])
def test_a_stack_of_fluorescence_channels_is_empty(tmp_path, channels):
    stack = np.random.default_rng(0).integers(0, 4000, (channels, 500, 500), np.uint16)
    tifffile.imwrite(
        tmp_path / "a.ome.tif", stack, photometric="minisblack", metadata={"axes": "CYX"}
    )
    assert read_tiles(tmp_path / "a.ome.tif", 0.5).corners == []


def test_pale_tissue_is_found_beside_dark(tiled):
    pixels = section_on_glass(2, 4, nuclei=0.5)
    pixels[224:672, 672:1120] = GLASS - 0.15 * (GLASS - tissue_pixels(448, 448))
    assert len(tiled(pixels).corners) == 8


@pytest.mark.parametrize("strength", [1, 0.2])
def test_an_image_that_is_all_tissue_is_all_tiled(tiled, strength):
    tiles = tiled((GLASS - strength * (GLASS - tissue_pixels(672, 896))).astype(np.uint8))
    assert len(tiles.corners) == 12
    assert tiles.grid.tissue.min() > 0.95


def test_a_thin_biopsy_on_a_large_slide_is_tiled_from_end_to_end(tiled):
    pixels = glass(900, 20_160)
    pixels[470:620] = np.tile(tissue_pixels(150, 2016), (1, 10, 1))
    assert tiled(pixels).corners == [(x, 448) for x in range(0, 20_160, 224)]


def test_each_tile_records_its_share_of_tissue(tiled):
    pixels = glass(224, 896)
    for number, width in enumerate((224, 160, 64)):
        pixels[:, 224 * number :][:, :width] = tissue_pixels(224, width)
    assert tiled(pixels, min_tissue=0.0).grid.tissue == pytest.approx([1, 0.71, 0.29, 0], abs=0.08)
    assert len(tiled(pixels, min_tissue=0.0).corners) == 4
    assert len(tiled(pixels).corners) == 2


def test_an_image_smaller_than_a_tile_says_so(tiled):
    assert "smaller than one tile" in tiled(tissue_pixels(200, 900)).grid.empty_reason


@pytest.mark.parametrize("pen", PENS)
def test_no_tile_lies_under_pen(tiled, pen):
    pixels = section_on_glass(3, 3)
    pixels[:, 448:672] = through(pixels[:, 448:672], PENS[pen])
    tiles = tiled(pixels)
    assert tiles.corners == [(x, y) for y in (224, 448, 672) for x in (224, 672)]
    assert tiles.dropped == {"pen": 5}
    assert tiles.grid.pen.max() < 0.1


@pytest.mark.parametrize("ink", [(120, 120, 230), (235, 140, 145), (150, 215, 190)])
def test_thin_ink_on_glass_is_pen(tiled, ink):
    pixels = glass(672, 672)
    pixels[:, 224:448] = ink
    assert tiled(pixels).dropped == {"pen": 3}


def test_a_little_ink_is_recorded_and_the_tile_kept(tiled):
    pixels = section_on_glass(1, 1)
    pixels[:, 304:328] = PENS["green"]
    assert tiled(pixels).grid.pen == pytest.approx([24 / 224], abs=0.05)


@pytest.mark.parametrize(
    ("light", "dark"),
    [
        ((225, 40, 110), (170, 10, 55)),
        ((110, 70, 160), (30, 10, 70)),
        ((115, 110, 185), (60, 62, 140)),
        ((205, 200, 225), (120, 75, 40)),
    ],
    ids=["saturated red stroma", "crowded dark nuclei", "blue haematoxylin", "brown immunostain"],
)
def test_strongly_coloured_tissue_is_not_pen(tiled, light, dark):
    pixels = section_on_glass(2, 2)
    mix = cv2.normalize(
        tissue_pixels(448, 448, nuclei=0.6)[..., 0].astype(float), None, 0, 1, cv2.NORM_MINMAX
    )
    pixels[224:672, 224:672] = mix[..., None] * light + (1 - mix[..., None]) * dark
    tiles = tiled(pixels)
    assert (len(tiles.corners), tiles.dropped) == (4, {})


def test_the_overlay_outlines_kept_tiles_in_green_and_dropped_ones_in_orange(tiled):
    grid = tiled(section_on_glass(1, 3)).grid
    picture = np.asarray(
        Image.open(io.BytesIO(draw_overlay(grid, np.array([True, True, False])))), int
    )
    scale = picture.shape[1] / 1120
    kept, dropped = (picture[round(224 * scale), round(x * scale)] for x in (336, 784))
    assert max(picture.shape) <= 1024
    assert kept[1] > kept[0] + 20
    assert dropped[0] > dropped[1] > dropped[2] + 40


def test_grids_that_share_a_look_at_the_slide_are_as_if_planned_apart(tmp_path):
    seen = {}
    with open_slide(write_slide(tmp_path / "a.tiff", section_on_glass(3, 4))) as slide:
        for size, mpp in [(224, 0.5), (200, 0.5), (224, 1.0), (10, 0.5)]:
            settings = TileSettings().model_copy(update={"size": size, "mpp": mpp})
            shared, apart = plan_tiles(slide, settings, seen), plan_tiles(slide, settings)
            assert len(apart)
            np.testing.assert_equal(vars(shared), vars(apart))
    assert {downsample: len(masks) for downsample, (_, masks) in seen.items()} == {2: 2, 1: 1}
