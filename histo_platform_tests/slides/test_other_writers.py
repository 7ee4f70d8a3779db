"""Files whose tags mean what their writer meant, rather than what they seem to say."""

import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from openslide import OpenSlide
from PIL import Image

from histo_platform.errors import SlideError
from histo_platform.slides import limits
from histo_platform.slides.opening import open_slide
from histo_platform_tests.slide_files import shrink, tissue_pixels
from histo_platform_tests.slides import vendor_files as vendor
from histo_platform_tests.slides.reading import difference, read_tiles

PIXELS = tissue_pixels(512, 512)
APERIO = "Aperio Image Library\nsynthetic|MPP = 0.5"


def write(path, streams, shape=PIXELS.shape, **options):
    layout = {"shape": shape, "dtype": np.uint8, "tile": (256, 256), "photometric": "rgb"}
    tifffile.imwrite(path, iter(streams), metadata=None, **layout, **options)
    return path


def ycbcr(tile):
    return np.asarray(Image.fromarray(tile).convert("YCbCr"))


def codestream(pixels, **options):
    return imagecodecs.jpeg2k_encode(pixels, **{"codecformat": "j2k", "resolutions": 4} | options)


def subsampled_codestream(tile):
    """YCbCr 4:2:2, which no encoder here writes: three grey streams, one channel after another."""
    brightness, blue, red = np.moveaxis(ycbcr(tile), 2, 0)
    greys = [codestream(plane.copy()) for plane in (brightness, blue[:, ::2], red[:, ::2])]
    packets = b"".join(grey[grey.index(b"\xff\x93") + 2 : -2] for grey in greys)
    first = greys[0]
    sizes = first[:4] + struct.pack(">H", 47) + first[6:40] + b"\0\3\7\1\1\7\2\1\7\2\1"
    coding = bytearray(first[45 : first.index(b"\xff\x90")])
    coding[5] = 4  # the order of the packets: by channel first
    tile_part = struct.pack(">HHHIBB", 0xFF90, 10, 0, 14 + len(packets), 0, 1)
    return sizes + coding + tile_part + b"\xff\x93" + packets + b"\xff\xd9"


@pytest.mark.parametrize("downsample", [1, 2])
def test_aperios_subsampled_jpeg_2000_has_openslides_colours(tmp_path, downsample):
    streams = map(subsampled_codestream, vendor.cut(PIXELS))
    path = write(tmp_path / "a.svs", streams, compression=33003, description=APERIO)
    with OpenSlide(path) as reference, open_slide(path) as slide:
        expected = np.asarray(reference.read_region((0, 0), 0, (512, 512)).convert("RGB"))
        ours = slide.read(0, 0, 512, 512, downsample)
    assert difference(expected, PIXELS) < 4
    assert difference(ours, shrink(expected, downsample)) < 3


@pytest.mark.parametrize(
    ("encode", "compression", "software"),
    [
        (lambda tile: codestream(tile, codecformat="jp2", mct=False), 33003, "OME Bio-Formats"),
        (codestream, 33003, "tifffile.py"),
        (codestream, 33004, "OME Bio-Formats"),
        (lambda tile: codestream(ycbcr(tile), mct=False), 33003, "copied from an SVS"),
    ],
    ids=["boxed RGB", "bare RGB", "lossy RGB", "Aperio's tiles"],
)
def test_jpeg_2000_keeps_its_colours_whoever_wrote_it(tmp_path, encode, compression, software):
    streams = map(encode, vendor.cut(PIXELS))
    path = write(tmp_path / "a.tiff", streams, compression=compression, software=software)
    with open_slide(path, 0.5) as slide:
        assert difference(slide.read(0, 0, 512, 512), PIXELS) < 1.5


def test_libvips_jpeg_2000_is_refused_as_its_colours_cannot_be_told(tmp_path):
    streams = (codestream(ycbcr(tile)) for tile in vendor.cut(PIXELS))
    with pytest.raises(SlideError, match="libvips"):
        open_slide(write(tmp_path / "a.tiff", streams, compression=33004, software=False), 0.5)


def test_a_dicom_slide_in_jpeg_2000_keeps_its_colours(tmp_path):
    with open_slide(vendor.write_dicom(tmp_path, PIXELS, 0.5, jpeg2000=codestream)) as slide:
        assert difference(slide.read(0, 0, 512, 512), PIXELS) < 1.5


def test_aperios_tiles_misnamed_in_a_dicom_slide_are_refused(tmp_path):
    folder = vendor.write_dicom(tmp_path, PIXELS, 0.5, jpeg2000=subsampled_codestream)
    with OpenSlide(min(folder.iterdir())) as reference:
        shown = reference.read_region((0, 0), 0, (512, 512)).convert("RGB")
    assert difference(shown, PIXELS) > 20, "OpenSlide now reads these, so they need no refusing"
    with pytest.raises(SlideError, match="original SVS"):
        open_slide(folder)


def test_subsampled_jpeg_is_ycbcr_though_the_file_calls_it_rgb(tmp_path):
    marked = [vendor.jpeg(tile) for tile in vendor.cut(PIXELS)]
    bare = [stream[:2] + stream[20:] for stream in marked]
    assert b"JFIF" in marked[0] and b"JFIF" not in bare[0]
    as_rgb = {"compression": "jpeg", "compressionargs": {"outcolorspace": "rgb"}}
    with open_slide(write(tmp_path / "a.tiff", bare, **as_rgb), 0.5) as slide:
        assert difference(slide.read(0, 0, 512, 512), PIXELS) < 5


@pytest.mark.parametrize("decoded_whole", [False, True])
@pytest.mark.parametrize(("dtype", "photometric"), [("u1", "cielab"), ("i2", "rgb")])
def test_colours_that_would_be_misread_are_refused(
    tmp_path, monkeypatch, dtype, photometric, decoded_whole
):
    if decoded_whole:
        monkeypatch.setattr(limits, "MAX_STORED_TILE_PX", 100)
    path = tmp_path / "a.tiff"
    tifffile.imwrite(path, PIXELS.astype(dtype), photometric=photometric, compression="zlib")
    with pytest.raises(SlideError, match="Export it as RGB"):
        open_slide(path, 0.5)


def test_tissue_under_a_tile_that_aperio_lost_from_a_coarse_level_is_found(tmp_path):
    pixels, path = np.tile(PIXELS, (4, 4, 1)), tmp_path / "a.svs"
    options = {"compression": "jpeg", "description": APERIO}
    write(path, map(vendor.jpeg, vendor.cut(pixels)), pixels.shape, **options)
    coarse = [vendor.jpeg(tile) for tile in vendor.cut(shrink(pixels, 4))]
    write(path, [b"", *coarse[1:]], append=True, **options)
    with OpenSlide(path) as reference:
        assert reference.read_region((0, 0), 1, (200, 200)).getextrema()[3] == (255, 255)
    assert len(read_tiles(path).corners) == (2048 // 224) ** 2


@pytest.mark.parametrize("fields", ["MPP = 2.5e-001", "MPP = 0.5|Left = 1;Aperio|MPP = 0.25"])
def test_aperios_scale_is_the_one_that_openslide_reads(tmp_path, fields):
    streams, description = map(vendor.jpeg, vendor.cut(PIXELS)), f"Aperio Image\nx|{fields}"
    path = write(tmp_path / "a.svs", streams, compression="jpeg", description=description)
    with OpenSlide(path) as reference, open_slide(path) as slide:
        assert slide.mpp == float(reference.properties["openslide.mpp-x"]) == 0.25
