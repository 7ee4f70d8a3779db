"""The torch code that makes tiles on a GPU, run on the CPU and, where there is one, on a GPU."""

import contextlib
from types import SimpleNamespace
from unittest.mock import MagicMock

import cv2
import numpy as np
import pytest
import torch
from openslide import OpenSlide
from PIL import Image

from histo_platform.embedding import device_pixels, reference_tiles
from histo_platform.embedding.device_pixels import CudaTileReader, TorchTileReader
from histo_platform.embedding.job import SlideJob
from histo_platform.embedding.pixels import TileReader
from histo_platform.embedding.stream import embed_slides
from histo_platform.encoders import load_encoder
from histo_platform.encoders.agreement import cosines
from histo_platform.encoders.group import EncoderGroup
from histo_platform.encoders.normalization import tile_statistics
from histo_platform.errors import DeviceError
from histo_platform.settings.tiles import TileSettings
from histo_platform.slides.blocks import tile_blocks
from histo_platform.slides.grid import plan_tiles
from histo_platform.slides.opening import open_slide
from histo_platform.slides.quality import sharpness
from histo_platform_tests import tiny_encoder
from histo_platform_tests.slide_files import section_on_glass, tissue_pixels, write_slide
from histo_platform_tests.slides.reading import difference

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=needs_cuda)])
def reader(request):
    return TorchTileReader("cpu") if request.param == "cpu" else CudaTileReader(request.param)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slides")
    write_slide(folder / "a.tiff", tissue_pixels(950, 950))
    Image.fromarray(tissue_pixels(950, 950)).save(folder / "a.png")
    pixels = section_on_glass(9, 10, 64)
    pixels[64:256, 64:256] = cv2.GaussianBlur(pixels[64:256, 64:256], (0, 0), 5)
    write_slide(folder / "blurred.tiff", pixels, 0.4862)
    tiny_encoder.write_weights(folder / "tiny.pth")
    return folder


@pytest.mark.parametrize(
    ("name", "mpp"),
    [*(("a.tiff", mpp) for mpp in (0.6, 0.5, 0.4862, 0.36, 0.2527, 0.227)), ("a.png", 0.2527)],
)
def test_torch_makes_the_tiles_that_opencv_makes(folder, reader, name, mpp):
    with open_slide(folder / name, mpp) as slide:
        grid = plan_tiles(slide, TileSettings())
        (block,) = tile_blocks(slide, grid, 224)
        found, expected = reader.read(block, True), TileReader().read(block)
        (last,) = tile_blocks(slide, grid[block.indices[-1:]], 224)
        assert torch.equal(reader.read(last).pixels, found.pixels[-1:])
    pixels = found.pixels.cpu().numpy()
    assert max(map(difference, pixels, expected.pixels)) <= (0 if mpp == 0.5 else 0.5)
    assert found.sharpness == pytest.approx(sharpness(pixels), rel=1e-4)
    assert found.statistics == pytest.approx(tile_statistics(pixels))
    with OpenSlide(folder / "a.tiff") as slide:
        for x, y, tile in zip(block.squares.x, block.squares.y, pixels, strict=True):
            region = slide.read_region((x, y), 0, (grid.size,) * 2).convert("RGB")
            resized = region.resize((224, 224), Image.Resampling.BICUBIC)
            assert name == "a.png" or difference(tile, resized) < 2.5


def embed(folder, encoder, reader):
    job = SlideJob("a", folder / "blurred.tiff", TileSettings(size=64))
    (slide,) = embed_slides([job], encoder, reader=reader)
    return slide


def test_the_stream_gives_the_same_result_through_torch(folder, reader, monkeypatch):
    monkeypatch.setattr(reference_tiles, "REFERENCE_TILES", 20)
    weights = folder / "tiny.pth"
    each = [load_encoder(tiny_encoder.NAME, weights, normalize) for normalize in ("slide", None)]
    expected = embed(folder, EncoderGroup(each), TileReader())
    for spare_bytes in (0, 10**9):  # Reference tiles first, and all tiles in one go.
        reader.spare_bytes = spare_bytes
        found = embed(folder, EncoderGroup(each), reader)
        assert found.dropped == expected.dropped and found.dropped["blur"] >= 4
        assert np.array_equal([found.x, found.y], [expected.x, expected.y])
        assert found.normalization[-1].std == pytest.approx(expected.normalization[-1].std, 1e-3)
        assert cosines(found.embeddings, expected.embeddings).min() > 0.999


@pytest.fixture
def mocked_cuda(monkeypatch):
    for name in ("Stream", "Event", "cudart", "check_error"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    for name in ("stream", "device"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: contextlib.nullcontext())
    properties = SimpleNamespace(total_memory=10**9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    return torch.cuda.cudart()


def test_a_buffer_is_pinned_until_its_last_view_is_gone(mocked_cuda):
    view = CudaTileReader("cpu")._new_buffer(1000)[:10]
    address = view.ctypes.data
    mocked_cuda.cudaHostRegister.assert_called_once_with(address, 1000, 0)
    mocked_cuda.cudaHostUnregister.assert_not_called()
    del view
    mocked_cuda.cudaHostUnregister.assert_called_once_with(address)


@needs_cuda
def test_torch_knows_that_a_buffer_is_pinned():
    buffer = CudaTileReader("cuda:0")._new_buffer(device_pixels.BUFFER_STEP_BYTES)
    assert torch.from_numpy(buffer).is_pinned()


def test_an_error_on_the_gpu_is_not_blamed_on_the_slide(folder, mocked_cuda, monkeypatch):
    encoder = load_encoder(tiny_encoder.NAME, folder / "tiny.pth", device="cpu")
    assert len(embed(folder, encoder, CudaTileReader("cpu")).x) > 50

    monkeypatch.setattr(device_pixels, "_gather", MagicMock(side_effect=RuntimeError("illegal")))
    with pytest.raises(DeviceError, match="illegal"):
        embed(folder, encoder, CudaTileReader("cpu"))
