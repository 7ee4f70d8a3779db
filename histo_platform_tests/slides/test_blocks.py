from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import simplejpeg
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from openslide import OpenSlide
from PIL import Image

from histo_platform.embedding.pixels import read_squares
from histo_platform.settings.tiles import TileSettings
from histo_platform.slides.blocks import TileBlock, tile_blocks
from histo_platform.slides.grid import plan_tiles
from histo_platform.slides.levels import ImageLevel
from histo_platform.slides.opening import open_slide
from histo_platform.slides.overview import read_overview
from histo_platform.slides.slide import Scan, Slide
from histo_platform_tests.slide_files import tissue_pixels, write_slide
from histo_platform_tests.slides.reading import difference, read_tiles


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_slide(tmp_path_factory.mktemp("slides") / "a.tiff", tissue_pixels(1400, 1400))


@pytest.mark.parametrize("overlap", [0.0, 0.3])
@pytest.mark.parametrize("mpp", [0.6, 0.4862, 0.36, 0.263, 0.2527, 0.25, 0.227])
def test_tiles_match_openslide_and_an_antialiased_resize(path, mpp, overlap):
    tiles = read_tiles(path, mpp, overlap=overlap)
    size = tiles.grid.size
    assert len(tiles.corners) == ((1400 - size) // round(size * (1 - overlap)) + 1) ** 2
    with OpenSlide(path) as slide:
        for corner, pixels in zip(tiles.corners, tiles.pixels, strict=True):
            region = slide.read_region(corner, 0, (size, size)).convert("RGB")
            assert difference(pixels, region.resize((224, 224), Image.Resampling.BICUBIC)) < 2.5


def test_fine_stripes_do_not_alias(tmp_path):
    pixels = tissue_pixels(380, 380)
    pixels[:, ::2], pixels[:, 1::2] = (200, 60, 160), (240, 180, 220)
    path = write_slide(tmp_path / "a.tiff", pixels, 0.32, compression=None)
    (tile,) = read_tiles(path, min_sharpness=0.0).pixels
    assert np.ptp(tile[..., 1]) < 0.4 * 120


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(20, 60), st.integers(20, 60), st.floats(0.8, 5), st.sampled_from([0.25, 0.5]))
def test_a_spot_stays_in_its_place_at_any_offset_and_downsample(x, y, downsample, mpp):
    squares = (np.arange(400) + 0.5 - 150.3) ** 2
    spot = (250 * np.exp(-(squares + squares[:, None]) / 200)).round().astype(np.uint8)
    level = ImageLevel(400, 400, lambda: np.dstack([spot] * 3))
    slide = Slide(Scan(400, 400, [level], "test", None), mpp, srgb=False)
    grey = slide.read(x, y, 251, 251, downsample)[..., 0].astype(float)
    step = 251 / len(grey)
    for axis, start in enumerate((x, y)):
        centre = np.average(np.arange(len(grey)) + 0.5, weights=grey.sum(axis))
        assert centre == pytest.approx((150.3 - start) / step, abs=0.13)


@pytest.mark.parametrize("mpp", [0.4862, 0.2527])
def test_each_stored_tile_is_decoded_once(path, monkeypatch, mpp):
    tiling, decode, rows = TileSettings(size=32), simplejpeg.decode_jpeg, []

    def counting(data, min_height, min_width, **options):
        rows.append(min_height // min_width)
        return decode(data, min_height=min_height, min_width=min_width, **options)

    with open_slide(path, mpp) as slide:
        grid = plan_tiles(slide, tiling)
    monkeypatch.setattr("histo_platform.slides.blocks.MAX_BLOCK_TILES", 128)
    monkeypatch.setattr(simplejpeg, "decode_jpeg", counting)
    with open_slide(path, mpp) as slide:
        blocks = tile_blocks(slide, grid, tiling.size)
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(TileBlock.decode, blocks))
    assert len(blocks) >= 4
    assert sorted(np.concatenate([block.indices for block in blocks])) == list(range(len(grid)))
    assert max(map(len, blocks)) <= 128
    assert sum(rows) == 36


@pytest.mark.parametrize("mpp", [0.5, 0.4862, 0.36, 0.2527])
def test_a_tile_has_the_same_pixels_whichever_others_are_read(path, mpp):
    whole, chosen = read_tiles(path, mpp), [0, 4, 7]
    squares = [(*whole.corners[number], whole.grid.size) for number in chosen]
    with open_slide(path, mpp) as slide:
        assert np.array_equal(read_squares(slide, squares, 224), whole.pixels[chosen])


def test_a_square_over_the_edge_is_white_there(path):
    squares = [(-300, -40, 400), (1300, 1250, 400), (5000, 0, 400)]
    with open_slide(path) as slide:
        for (x, y, size), tile in zip(squares, read_squares(slide, squares, 400), strict=True):
            inside = slide.read(0, 0, 1400, 1400)
            padded = np.pad(inside, [(400, 400), (400, 4000), (0, 0)], constant_values=255)
            assert np.array_equal(tile, padded[400 + y :, 400 + x :][:size, :size])


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_glass_that_is_stored_as_the_same_bytes_is_decoded_once(tmp_path, monkeypatch, is_corrupt):
    pixels = np.full((1024, 1024, 3), 240, np.uint8)
    pixels[256:512, 512:768] = np.random.default_rng(0).integers(0, 255, (256, 256, 3))
    tiles = [pixels[y : y + 256, x : x + 256].copy() for y, x in 256 * np.argwhere(np.ones((4, 4)))]
    streams = [simplejpeg.encode_jpeg(tile, colorsubsampling="444") for tile in tiles]
    expected = [simplejpeg.decode_jpeg(s, min_height=64, min_width=64) for s in streams]
    if is_corrupt:
        streams = [stream if n == 6 else b"no JPEG" for n, stream in enumerate(streams)]
        expected = [tile if n == 6 else np.full_like(tile, 255) for n, tile in enumerate(expected)]
    layout = {"tile": (256, 256), "compression": "jpeg", "subsampling": (1, 1)}
    tifffile.imwrite(tmp_path / "s.tiff", iter(streams), shape=pixels.shape, dtype="u1", **layout)
    rows, decode = [], simplejpeg.decode_jpeg

    def counting(stream, **options):
        rows.append(options["min_height"])
        return decode(stream, **options)

    with open_slide(tmp_path / "s.tiff", 0.5) as slide:
        monkeypatch.setattr(simplejpeg, "decode_jpeg", counting)
        overview = read_overview(slide, 4)
    assert np.array_equal(
        overview.pixels, np.vstack([np.hstack(expected[n : n + 4]) for n in range(0, 16, 4)])
    )
    assert len(overview.corrupt) == 15 * is_corrupt and sum(rows) == 64 * (2 - is_corrupt)
