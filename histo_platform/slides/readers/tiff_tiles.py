"""Where a TIFF page keeps its tiles or strips, and how they become RGB pixels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TIFF

from histo_platform.errors import SlideError
from histo_platform.slides.damage import incomplete
from histo_platform.slides.levels import BACKGROUND, average_down, on_background
from histo_platform.slides.readers.jpeg import JpegTiles, UnexpectedSizeError
from histo_platform.slides.readers.jpeg2000 import decode_jpeg2000, decodes_as_stored
from histo_platform.slides.readers.stored import Place, StoredTiles

RAW_STRIP_ROWS = 16
JPEG_2000 = (COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.APERIO_JP2000_RGB, COMPRESSION.JPEG2000)
LAB = (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB, PHOTOMETRIC.ITULAB)


def check_supported(page: Any) -> None:
    if page.compression not in TIFF.DECOMPRESSORS:
        raise SlideError("Its compression is not supported. Export it with JPEG compression.")
    if page.photometric in LAB or page.dtype.kind == "i":
        raise SlideError("Its colours are stored as Lab or as signed numbers. Export it as RGB.")
    # Other writers of this compression give their name, and store the RGB that they declare.
    is_lossy = page.compression == COMPRESSION.JPEG_2000_LOSSY
    if is_lossy and page.samplesperpixel == 3 and not page.parent.pages.first.software:
        raise SlideError(
            "Its JPEG 2000 tiles seem to be libvips's, whose colours may be RGB or YCbCr with "
            "nothing to tell which. Convert the original again, with JPEG compression."
        )


def tiff_tiles(planes: Sequence[Any]) -> StoredTiles:
    """`planes` is one page, or one for each colour."""
    page = planes[0].keyframe
    check_supported(page)
    tiles = _any_tiles(planes)
    if has_raw_rows(page):
        return _raw_rows(tiles, page)
    in_whole_tiles = page.is_tiled and not (page.tilewidth % 16 or page.tilelength % 16)
    if in_whole_tiles and len(planes) == 1 and page.shaped[-1] == 3 and page.dtype == np.uint8:
        if page.compression == COMPRESSION.JPEG:
            return _jpeg_tiles(tiles, page)
        if page.compression in JPEG_2000:
            return _jpeg2000_tiles(tiles, page)
    return tiles


def has_raw_rows(page: Any) -> bool:
    return bool(page.is_final and not page.is_tiled)


def stored_tile(page: Any) -> tuple[int, int]:
    if page.is_tiled:
        return page.tilewidth, page.tilelength
    return page.imagewidth, min(page.rowsperstrip, page.imagelength)


def _any_tiles(planes: Sequence[Any]) -> StoredTiles:
    """Through tifffile, which decodes every layout."""
    page = planes[0].keyframe
    width, height = stored_tile(page)
    across, down = -(-page.imagewidth // width), -(-page.imagelength // height)
    shape = len(planes) * page.shaped[0], down, across
    offsets, counts = (
        np.array([getattr(plane, table) for plane in planes], np.int64).reshape(shape)
        for table in ("dataoffsets", "databytecounts")
    )
    if counts.max() > 2**20 + 32 * width * height:
        raise incomplete("its table of tiles is impossible")
    counts[offsets == 0] = 0
    tables = [plane.jpegtables for plane in planes] * page.shaped[0]
    decode_segment = page.decode  # tifffile builds this on first use, which threads must not race

    def decode(first: Place, tiles: list[list[memoryview]], shrink: int) -> np.ndarray:
        pixels = np.full((len(tiles) * height, width, 3), BACKGROUND, np.uint8)
        for number, pieces in enumerate(tiles):
            index = (first[1] + number) * across + first[0]
            samples = [
                decode_segment(bytes(piece), index, jpegtables=table)[0][0]
                for piece, table in zip(pieces, tables, strict=True)
            ]
            tile = as_rgb(np.concatenate(samples, axis=-1), page)
            pixels[number * height :][: len(tile), : tile.shape[1]] = tile
        return average_down(pixels, shrink)

    size = page.imagewidth, page.imagelength
    return StoredTiles(*size, (width, height), offsets, counts, decode)


def _raw_rows(tiles: StoredTiles, page: Any) -> StoredTiles:
    """Uncompressed rows are read a few at a time, however long the file's own strips."""
    dtype, samples = page.dtype.newbyteorder(page.parent.byteorder), page.shaped[-1]
    row_bytes = tiles.width * samples * dtype.itemsize
    rows = np.arange(0, tiles.height, RAW_STRIP_ROWS)[:, None]
    offsets = tiles.offsets[:, :1] + rows * row_bytes
    counts = np.minimum(RAW_STRIP_ROWS, tiles.height - rows) * row_bytes

    def decode(first: Place, strips: list[list[memoryview]], shrink: int) -> np.ndarray:
        planes = [np.frombuffer(b"".join(plane), dtype) for plane in zip(*strips, strict=True)]
        return as_rgb(
            np.dstack([plane.reshape(-1, tiles.width, samples) for plane in planes]), page
        )

    tile = tiles.width, RAW_STRIP_ROWS
    counts = np.broadcast_to(counts, offsets.shape)
    return replace(tiles, tile=tile, offsets=offsets, counts=counts, decode=decode)


def _jpeg_tiles(tiles: StoredTiles, page: Any) -> StoredTiles:
    tables = (page.jpegtables or b"")[2:].rstrip(b"\0").removesuffix(b"\xff\xd9")
    jpeg = JpegTiles(*tiles.tile, tables, rgb=page.photometric == PHOTOMETRIC.RGB)

    def decode(first: Place, column: list[list[memoryview]], shrink: int) -> np.ndarray:
        try:
            return jpeg.decode([pieces[0] for pieces in column], shrink)
        except UnexpectedSizeError as error:
            # Some writers crop the tiles on the image's edge instead of padding them.
            left, top = first[0] * jpeg.width, first[1] * jpeg.height
            cropped = min(jpeg.width, tiles.width - left), min(jpeg.height, tiles.height - top)
            if len(column) > 1 or error.args != cropped:
                raise
            return tiles.decode(first, column, shrink)

    return replace(tiles, decode=decode, max_shrink=8)


def _jpeg2000_tiles(tiles: StoredTiles, page: Any) -> StoredTiles:
    # Aperio's number for YCbCr is also the one that Bio-Formats gives to lossless RGB.
    may_be_ycbcr = page.compression == COMPRESSION.APERIO_JP2000_YCBC

    def decode_tile(data: bytes, shrink: int) -> np.ndarray:
        pixels = decode_jpeg2000(data, tiles.tile, shrink)
        return _ycbcr_to_rgb(pixels) if may_be_ycbcr and decodes_as_stored(data) else pixels

    def decode(first: Place, column: list[list[memoryview]], shrink: int) -> np.ndarray:
        return np.vstack([decode_tile(bytes(pieces[0]), shrink) for pieces in column])

    return replace(tiles, decode=decode, max_shrink=8)


def as_rgb(samples: np.ndarray, page: Any) -> np.ndarray:
    """(h, w, samples) in the page's own type and colour model, as uint8 (h, w, 3) over white."""
    if page.photometric == PHOTOMETRIC.PALETTE:
        samples = page.colormap.T[samples[..., 0]] >> 8
    elif samples.dtype.kind == "u" and page.bitspersample > 8:
        samples = samples >> (page.bitspersample - 8)
    elif samples.dtype.kind == "f":
        samples = np.nan_to_num(samples * 255).clip(0, 255)
    samples = samples.astype(np.uint8, copy=False)
    if samples.shape[-1] < 3:
        return np.repeat(samples[..., :1], 3, axis=-1)
    colour = np.ascontiguousarray(samples[..., :3])
    if page.photometric == PHOTOMETRIC.SEPARATED and samples.shape[-1] > 3:
        return cv2.multiply(~colour, np.repeat(~samples[..., 3:4], 3, axis=-1), scale=1 / 255)
    if page.photometric == PHOTOMETRIC.YCBCR and page.compression not in (6, 7, *JPEG_2000):
        return _ycbcr_to_rgb(colour)
    extra = page.extrasamples[0] if page.extrasamples else None
    if page.photometric == PHOTOMETRIC.RGB and samples.shape[-1] > 3 and extra:
        alpha = np.ascontiguousarray(samples[..., 3])
        return on_background(colour, alpha, extra == EXTRASAMPLE.ASSOCALPHA)
    return colour


def _ycbcr_to_rgb(pixels: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(pixels[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)
