"""Decoding a TIFF's JPEG 2000 tiles, at reduced size without decoding what would be thrown away."""

import struct

import cv2
import imagecodecs
import numpy as np

from histo_platform.slides.levels import average_down

OPENING = b"\xff\x4f\xff\x51"
"""A codestream's first marker, and that of the segment which gives its size."""
SECOND_CHANNEL_STEP_X = 46
CODING_STYLE, TILE_PART, DATA = 0x52, 0x90, 0x93
NEUTRAL_MARKERS = {0x55, 0x58, 0x5C, 0x5D, 0x64, TILE_PART}
"""Lengths, quantisation and comments: none changes the order of the packets."""


def decode_jpeg2000(data: bytes, size: tuple[int, int], shrink: int) -> np.ndarray:
    """uint8 (height / shrink, width / shrink, 3). Raises ValueError or RuntimeError if corrupt."""
    start = data.find(OPENING, 0, 2**16)  # after the boxes of a JP2 file, if it has them
    if start < 0 or data[start + 8 : start + 16] != struct.pack(">II", *size):
        raise ValueError("not a JPEG 2000 stream of the size of a tile")
    coarse = _without_finest_bands(data, size, shrink) if shrink > 1 and start == 0 else None
    pixels = imagecodecs.jpeg2k_decode(coarse or data)
    if pixels.shape[2:] != (3,) or pixels.dtype != np.uint8:
        raise ValueError("not an 8-bit colour tile")
    if coarse is None:
        return average_down(pixels, shrink)
    # A wavelet's samples lie on the first pixel of each square, not on its centre.
    offset = 0.5 - 0.5 / shrink
    matrix = np.array([[1, 0, offset], [0, 1, offset]])
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(pixels, matrix, pixels.shape[1::-1], None, flags, cv2.BORDER_REPLICATE)


def decodes_as_stored(data: bytes) -> bool:
    """Whether YCbCr would come out of the decoder as YCbCr.

    It makes RGB by itself of a JP2 file, of subsampled colour, and after a colour transform.
    """
    is_bare = data.startswith(OPENING)
    return is_bare and data[SECOND_CHANNEL_STEP_X] == 1 and not has_colour_transform(data)


def has_colour_transform(data: bytes) -> bool:
    """Whether the encoder itself turned RGB into brightness and colour."""
    return bool(data[data.index(bytes([0xFF, CODING_STYLE]), data.index(OPENING)) + 8])


def _without_finest_bands(data: bytes, size: tuple[int, int], shrink: int) -> bytes | None:
    """The codestream declared as a smaller image of fewer wavelet levels, if its layout allows.

    Where packets go from coarse to fine, the decoder then stops before the finest, which hold
    most of the data. imagecodecs has no option for this, and Pillow's holds the interpreter's lock.
    """
    position, style = 4 + int.from_bytes(data[4:6]), None
    while (marker := int.from_bytes(data[position + 1 : position + 2])) != DATA:
        end = position + 2 + int.from_bytes(data[position + 2 : position + 4])
        if marker == CODING_STYLE and style is None and end - position >= 14:
            style = slice(position, end)
        elif marker not in NEUTRAL_MARKERS:
            return None
        position = end
    if style is None:
        return None
    _, _, left, top, tile_width, tile_height, *tile_corner = struct.unpack_from(">8I", data, 8)
    has_precincts, order, layers, _, levels = struct.unpack_from(">BBHBB", data, style.start + 4)
    dropped = shrink.bit_length() - 1
    one_tile = (
        not any((left, top, *tile_corner)) and tile_width >= size[0] and tile_height >= size[1]
    )
    coarse_to_fine = order in (1, 2) or (order == 0 and layers == 1)
    if not (one_tile and coarse_to_fine and levels >= dropped):
        return None
    coding = bytearray(data[style.start : style.stop - dropped * (has_precincts & 1)])
    coding[2:4], coding[9] = struct.pack(">H", len(coding) - 2), levels - dropped
    small = size[0] // shrink, size[1] // shrink
    sizes = struct.pack(">6I", *small, 0, 0, *small)
    return b"".join([data[:8], sizes, data[32 : style.start], coding, data[style.stop :]])
