"""Small synthetic slides for tests."""

from pathlib import Path

import cv2
import numpy as np
import tifffile

GLASS = 244


def glass(height, width):
    return np.full((height, width, 3), GLASS, np.uint8)


def tissue_pixels(height, width, seed=0, nuclei=0.2):
    """Sharp, H&E-like texture, uint8 (height, width, 3); `nuclei` is their share of the area."""
    rng = np.random.default_rng(seed)

    def blobs(side_px):
        coarse = rng.standard_normal((height // side_px + 2, width // side_px + 2), np.float32)
        return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)

    eosin = 0.55 + 0.12 * blobs(40) + 0.12 * blobs(3)
    spots = blobs(8)
    haematoxylin = np.clip(3 * (spots - np.quantile(spots[::5, ::5], 1 - nuclei)) + 0.5, 0, 1)
    absorbance = np.array([[0.12, 0.75], [0.95, 0.85], [0.35, 0.3]], np.float32)
    density = cv2.transform(cv2.merge([eosin.clip(0.1), haematoxylin.astype("f4")]), absorbance)
    return (GLASS * np.exp(-density)).astype(np.uint8)


def section_on_glass(rows, columns, tile_px=224, seed=0, nuclei=0.2):
    """Tissue of `rows` x `columns` tiles, with a margin of one tile of glass all round."""
    pixels = glass((rows + 2) * tile_px, (columns + 2) * tile_px)
    section = tissue_pixels(rows * tile_px, columns * tile_px, seed, nuclei)
    pixels[tile_px:-tile_px, tile_px:-tile_px] = section
    return pixels


def write_slide(path, pixels, mpp=0.5, *, levels=(1, 4), tile=256, compression="jpeg", **options):
    """A tiled, pyramidal TIFF that OpenSlide opens too. With `mpp=None` it states no scale."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if compression == "jpeg":
        options.setdefault("compressionargs", {"level": 90})
    with tifffile.TiffWriter(path) as tiff:
        for downsample in levels:
            if mpp is not None:
                options["resolution"] = (1e4 / mpp / downsample,) * 2
                options["resolutionunit"] = "CENTIMETER"
            tiff.write(
                shrink(pixels, downsample),
                tile=(tile, tile),
                compression=compression,
                photometric="rgb",
                subfiletype=int(downsample > 1),
                metadata=None,
                **options,
            )
    return path


def shrink(pixels, downsample):
    size = [max(1, round(side / downsample)) for side in pixels.shape[1::-1]]
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
