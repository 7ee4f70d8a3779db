"""Aperio SVS, OME-TIFF and plain TIFF, tiled or not."""

import logging
import os
import re
import struct
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from histo_platform.errors import SlideError
from histo_platform.slides import limits
from histo_platform.slides.damage import blaming_the_file, check_copied_to_the_end, incomplete
from histo_platform.slides.levels import ImageLevel, Level, true_downsample
from histo_platform.slides.readers.stored import StoredLevel
from histo_platform.slides.readers.tiff_tiles import (
    as_rgb,
    check_supported,
    has_raw_rows,
    stored_tile,
    tiff_tiles,
)
from histo_platform.slides.scale import StatedScale, from_resolution
from histo_platform.slides.slide import Scan

# tifffile quotes headers that it dislikes, and a header can name the patient.
logging.getLogger("tifffile").disabled = True

MAX_PAGES = 1024
RESOLUTION_UNITS_UM: dict[int, float] = {2: 25_400, 3: 10_000, 4: 1000, 5: 1}
LENGTH_UNITS_UM = {"nm": 1e-3, "µm": 1, "μm": 1, "um": 1, "mm": 1e3, "cm": 1e4, "m": 1e6}
APERIO_MPP = re.compile(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+(?:[eE][-+]?\d+)?)")
NOT_THE_SCAN = re.compile(r"(?im)(^|<ImageType>)(label|macro|overview|thumbnail)\b")


def open_tiff(path: Path) -> Scan:
    with ExitStack() as cleanup:
        file = cleanup.enter_context(path.open("rb"))
        tiff = cleanup.enter_context(tifffile.TiffFile(file))
        pages = _all_pages(tiff)
        check_copied_to_the_end(path, pages[0].compression != COMPRESSION.NONE)
        for page in pages:
            _check_complete(file, page)

        pyramid, scale = _ome_pyramid(tiff) if tiff.is_ome else _plain_pyramid(tiff, pages)
        base = pyramid[0][0].keyframe
        size = base.imagewidth, base.imagelength
        limits.check_slide_size(*size)
        levels = [_base_level(file, pyramid[0])]
        for planes in pyramid[1:]:
            page = planes[0].keyframe
            tile = stored_tile(page)
            downsample = true_downsample(size, (page.imagewidth, page.imagelength), tile)
            usable = downsample and tile[0] * tile[1] <= limits.MAX_STORED_TILE_PX
            if downsample and usable and downsample[0] > levels[-1].downsample[0]:
                levels.append(StoredLevel(file, tiff_tiles(planes), downsample))
        scanner = "ome-tiff" if tiff.is_ome else "aperio" if _is_aperio(base) else "generic-tiff"
        profile = base.iccprofile
        close = cleanup.pop_all().close
        return Scan(*size, levels, scanner, scale, close, icc_profile=lambda: profile)


def _base_level(file: BinaryIO, planes: list[Any]) -> Level:
    page = planes[0].keyframe
    width, height = stored_tile(page)
    if width * height <= limits.MAX_STORED_TILE_PX or has_raw_rows(page):
        return StoredLevel(file, tiff_tiles(planes), (1, 1))
    check_supported(page)
    size = max(width, page.imagewidth), max(height, page.imagelength)
    size = size[0] * max(1, page.nbytes // page.size * page.samplesperpixel // 3), size[1]
    limits.check_pixels(*size, limits.MAX_WHOLE_IMAGE_PX, "a TIFF stored in such large pieces")

    def decode() -> np.ndarray:
        with blaming_the_file():
            arrays = [plane.asarray(squeeze=False, maxworkers=1) for plane in planes]
            samples = [sample[0] for array in arrays for sample in array]
            return as_rgb(samples[0] if len(samples) == 1 else np.dstack(samples), page)

    return ImageLevel(page.imagewidth, page.imagelength, decode)


def _all_pages(tiff: Any) -> list[Any]:
    """Every image in the file. tifffile stops quietly at a broken link, so look for one."""
    tiff.pages.cache = True
    if not 0 < len(tiff.pages) <= MAX_PAGES:
        raise incomplete(f"it lists no image, or more than the limit of {MAX_PAGES:,}")
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    link = tiff.filehandle.read(tiff.tiff.offsetsize)
    if struct.unpack(tiff.tiff.offsetformat, link)[0]:
        raise incomplete("its list of images breaks off")
    pages = [page.aspage() for page in tiff.pages]
    for page in list(pages):
        if page.subifds:
            reduced = [level.aspage() for level in page.pages]
            if len(reduced) != len(page.subifds):
                raise incomplete("some of its levels are missing")
            pages += reduced
    if not all(page.imagewidth and page.imagelength for page in pages):
        raise incomplete("one of its images is blank")
    return pages


def _check_complete(file: BinaryIO, page: Any) -> None:
    offsets, counts = np.array(page.dataoffsets, np.int64), np.array(page.databytecounts, np.int64)
    if len(offsets) and (offsets + counts).max() > os.fstat(file.fileno()).st_size:
        raise incomplete("it ends before its last tile")
    if page.compression in (COMPRESSION.NONE, COMPRESSION.PACKBITS):
        return
    # No compressed tile begins with a run of zeros. A few such are left to quality control.
    stored = np.sort(offsets[(counts >= 16) & (offsets > 0)])
    sample = stored[:: -(-len(stored) // 32) or 1].tolist()
    zeroed = sum(not any(os.pread(file.fileno(), 16, offset)) for offset in sample)
    if zeroed > max(2, len(sample) // 8):
        raise incomplete("many of its tiles are only zeros")


def _plain_pyramid(tiff: Any, pages: list[Any]) -> tuple[list[list[Any]], StatedScale | None]:
    # Untiled pages after the first are thumbnails, labels and photographs of the glass.
    first, *rest = pages
    later = [page for page in rest if page.is_tiled or first.is_reduced]
    images = [first, *(page for page in later if not NOT_THE_SCAN.search(page.description))]
    base = max(images, key=_area)
    reduced = [
        page
        for page in images
        if page.imagewidth < base.imagewidth
        and page.is_tiled
        and (page.is_reduced or _is_aperio(base))
        and page.samplesperpixel == base.samplesperpixel
    ]
    reduced.sort(key=lambda page: -page.imagewidth)
    if _is_aperio(base):
        # Its encoder can lose a tile, which also spoils the levels that are made from that one.
        reduced = list(takewhile(lambda page: all(page.databytecounts), [base, *reduced]))[1:]
    return [[page] for page in (base, *reduced)], _stated_scale(tiff, base)


def _area(page: Any) -> int:
    return int(page.imagewidth * page.imagelength)


def _is_aperio(page: Any) -> bool:
    return bool(page.description.startswith("Aperio"))


def _stated_scale(tiff: Any, page: Any) -> StatedScale | None:
    if _is_aperio(page) and (stated := APERIO_MPP.findall(page.description)):
        mpp = float(stated[-1].replace(",", "."))  # of several, the one that OpenSlide takes
        return StatedScale(mpp, mpp)
    unit_um = RESOLUTION_UNITS_UM.get(page.tags.valueof("ResolutionUnit", 2))
    if tiff.is_imagej and (unit := tiff.imagej_metadata.get("unit")):
        unit_um = {"micron": 1, "microns": 1, "\\u00B5m": 1, **LENGTH_UNITS_UM}.get(unit, unit_um)
    x, y = (page.tags.valueof(name, (0, 1)) for name in ("XResolution", "YResolution"))
    if unit_um is None or not (x[1] and y[1]):
        return None
    return from_resolution(x[0] / x[1], y[0] / y[1], unit_um)


def _ome_pyramid(tiff: Any) -> tuple[list[list[Any]], StatedScale | None]:
    """The largest image; of a stack, the first plane."""
    scans = [series for series in tiff.series if not NOT_THE_SCAN.search(series.name)]
    series, *others = sorted(scans or tiff.series, key=lambda series: -_area(series.keyframe))
    scale = _ome_scale(tiff, series.keyframe)
    for other in (other.keyframe for other in others):
        if (
            scale
            and _area(other) > _area(series.keyframe) / 10
            and _ome_scale(tiff, other) == scale
        ):
            raise SlideError("The OME-TIFF holds several scans. Export each as a file of its own.")
    if series.is_multifile:
        raise SlideError("The OME-TIFF is spread over several files. Export it as one file.")
    sizes = {a: n for a, n in zip(series.axes, series.shape, strict=True) if a not in "YXS"}
    numbers = np.arange(len(series.pages))
    # Converters often store a colour image as three grey channels.
    if sizes.get("C") == 3 and series.keyframe.photometric == PHOTOMETRIC.MINISBLACK:
        numbers = numbers.reshape(list(sizes.values()))
        numbers = numbers[tuple(slice(None) if axis == "C" else 0 for axis in sizes)]
    else:
        numbers = numbers[:1]
    pyramid = [[level.pages[number] for number in numbers.tolist()] for level in series.levels]
    return pyramid, scale


def _ome_scale(tiff: Any, page: Any) -> StatedScale | None:
    size = str(page.imagewidth), str(page.imagelength)
    for pixels in ElementTree.fromstring(tiff.ome_metadata).iterfind(".//{*}Pixels"):
        if (pixels.get("SizeX"), pixels.get("SizeY")) == size and pixels.get("PhysicalSizeX"):
            x, y = (
                float(pixels.get(f"PhysicalSize{axis}") or pixels.attrib["PhysicalSizeX"])
                * LENGTH_UNITS_UM.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
                for axis in "XY"
            )
            return StatedScale(x, y)
    return _stated_scale(tiff, page)
