"""From the stored bytes of a TIFF's tile or strip to RGB pixels."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TIFF

from histo_platform.errors import SlideError
from histo_platform.slides.damage import incomplete
from histo_platform.slides.levels import BACKGROUND, on_background
from histo_platform.slides.readers.jpeg import JpegTiles
from histo_platform.slides.readers.jpeg2000 import decode_jpeg2000

RAW_STRIP_ROWS = 16
JPEG_2000 = (COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.APERIO_JP2000_RGB, COMPRESSION.JPEG2000)


class TileCodec:
    """Any layout that tifffile decodes. `pages` is one page, or one for each colour."""

    max_shrink = 1
    """The greatest power of two by which the decoder itself can reduce a tile."""

    def __init__(self, pages: Sequence[Any]) -> None:
        page = self.page = pages[0].keyframe
        self.width, self.height = page.imagewidth, page.imagelength
        self.tile = stored_tile(page)
        across, down = -(-self.width // self.tile[0]), -(-self.height // self.tile[1])
        # Both are (planes, rows, columns).
        self.offsets, self.counts = (
            np.array([getattr(p, table) for p in pages], np.int64).reshape(-1, down, across)
            for table in ("dataoffsets", "databytecounts")
        )
        self.counts[self.offsets == 0] = 0
        if self.counts.max() > 2**20 + 32 * self.tile[0] * self.tile[1]:
            raise incomplete("its table of tiles is impossible")
        self._tables = [p.jpegtables for p in pages] * (len(self.offsets) // len(pages))
        self._decode_segment = page.decode

    def joins(self, shrink: int) -> bool:
        """Whether it pays to decode a column of tiles at once."""
        return self.tile[1] < 64

    def decode(self, first: tuple[int, int], tiles: list[list[bytes]], shrink: int) -> np.ndarray:
        """Tiles one below another, as uint8 RGB. Raises ValueError or RuntimeError if corrupt."""
        width, height = self.tile
        pixels = np.full((len(tiles) * height, width, 3), BACKGROUND, np.uint8)
        for number, planes in enumerate(tiles):
            index = (first[1] + number) * self.offsets.shape[2] + first[0]
            samples = [
                self._decode_segment(data, index, jpegtables=tables)[0][0]
                for data, tables in zip(planes, self._tables, strict=True)
            ]
            tile = as_rgb(np.concatenate(samples, axis=-1), self.page)
            pixels[number * height :][: len(tile), : tile.shape[1]] = tile
        return pixels


class RawStripCodec(TileCodec):
    """Uncompressed rows, however long the strips that the file declares."""

    def __init__(self, pages: Sequence[Any]) -> None:
        super().__init__(pages)
        self._dtype = self.page.dtype.newbyteorder(self.page.parent.byteorder)
        self._samples = self.page.shaped[-1]
        row_bytes = self.width * self._samples * self._dtype.itemsize
        rows = np.arange(0, self.height, RAW_STRIP_ROWS)
        self.tile = self.width, RAW_STRIP_ROWS
        self.offsets = self.offsets[:, :1] + (rows * row_bytes)[:, None]
        counts = np.minimum(RAW_STRIP_ROWS, self.height - rows) * row_bytes
        self.counts = np.broadcast_to(counts[:, None], self.offsets.shape)

    def decode(self, first: tuple[int, int], tiles: list[list[bytes]], shrink: int) -> np.ndarray:
        planes = [np.frombuffer(b"".join(plane), self._dtype) for plane in zip(*tiles, strict=True)]
        samples = [plane.reshape(-1, self.width, self._samples) for plane in planes]
        return as_rgb(np.concatenate(samples, axis=-1), self.page)


class JpegCodec(TileCodec):
    max_shrink = 8

    def __init__(self, pages: Sequence[Any]) -> None:
        super().__init__(pages)
        page = self.page
        tables = (page.jpegtables or b"")[2:].rstrip(b"\0").removesuffix(b"\xff\xd9")
        rgb = page.photometric == PHOTOMETRIC.RGB and not page.is_jfif
        self._jpeg = JpegTiles(*self.tile, tables, rgb)
        self._subsampled = not rgb and (page.subsampling or (2, 2))[1] > 1

    def joins(self, shrink: int) -> bool:
        return shrink > 1 or not self._subsampled

    def decode(self, first: tuple[int, int], tiles: list[list[bytes]], shrink: int) -> np.ndarray:
        return self._jpeg.decode([planes[0] for planes in tiles], shrink)


class Jpeg2000Codec(TileCodec):
    max_shrink = 8

    def decode(self, first: tuple[int, int], tiles: list[list[bytes]], shrink: int) -> np.ndarray:
        pixels = np.concatenate([decode_jpeg2000(planes[0], self.tile, shrink) for planes in tiles])
        is_ycbcr = self.page.compression == COMPRESSION.APERIO_JP2000_YCBC
        return _ycbcr_to_rgb(pixels) if is_ycbcr else pixels


def choose_codec(pages: Sequence[Any]) -> TileCodec:
    page = pages[0].keyframe
    if page.compression not in TIFF.DECOMPRESSORS:
        raise SlideError("Its compression is not supported. Export it with JPEG compression.")
    in_whole_tiles = page.is_tiled and not (page.tilewidth % 16 or page.tilelength % 16)
    if in_whole_tiles and len(pages) == 1 and page.shaped[-1] == 3 and page.dtype == np.uint8:
        if page.compression == COMPRESSION.JPEG:
            return JpegCodec(pages)
        if page.compression in JPEG_2000:
            return Jpeg2000Codec(pages)
    if is_raw(page) and not page.is_tiled:
        return RawStripCodec(pages)
    return TileCodec(pages)


def is_raw(page: Any) -> bool:
    return bool(page.is_final)


def stored_tile(page: Any) -> tuple[int, int]:
    if page.is_tiled:
        return page.tilewidth, page.tilelength
    return page.imagewidth, min(page.rowsperstrip, page.imagelength)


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
