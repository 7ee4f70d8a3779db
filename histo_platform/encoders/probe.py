"""No faster form of a network is used until it has agreed with the plain one."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from histo_platform.encoders.engine import Forward, Tiles, one_by_one
from histo_platform.encoders.normalization import Normalization

log = logging.getLogger(__name__)

# A tenth of the distance that is promised (0.999): with trained weights, the worst of many real
# tiles strays several times as far as the worst of the probe's.
LEAST_COSINE = 0.9999
PROBE_TILES = 4

_GLASS, _EOSIN, _HAEMATOXYLIN = np.array([[242, 240, 243], [225, 140, 185], [85, 50, 140]])


@dataclass(frozen=True)
class Variant:
    """One way of running a network."""

    description: str
    build: Callable[[], tuple[Forward, int]]
    """Returns the forward function and its batch size; raises if this machine cannot run it."""


def probe_tiles(height: int, width: int, normalization: Normalization) -> Tiles:
    """Synthetic, seeded tiles with the colours and grain of H&E, from sparse to crowded."""
    import cv2

    random = np.random.default_rng(0)

    def blobs(side: int, share: float) -> np.ndarray:
        coarse = random.random((height // side + 2, width // side + 2))
        smooth = cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)
        return np.clip((share - smooth) * 6, 0, 1)[..., None]

    tiles = []
    for crowding in np.linspace(0, 1, PROBE_TILES):
        tile = _GLASS + blobs(24, 0.5 + 0.5 * crowding) * (_EOSIN - _GLASS)
        tile += blobs(7, 0.1 + 0.3 * crowding) * (_HAEMATOXYLIN - tile)
        tiles.append(tile + random.normal(0, 5, tile.shape))
    return Tiles(np.clip(tiles, 0, 255).astype(np.uint8), normalization.affine())


def cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Row by row: (n, dim), (n, dim) -> (n,)."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    with np.errstate(invalid="ignore", divide="ignore"):
        return (first * second).sum(axis=1) / lengths


def first_faithful(
    variants: Iterable[Variant], probe: Tiles, expected: np.ndarray
) -> tuple[str, Forward, int] | None:
    """The first variant that builds and reproduces `expected`: its name, forward and batch size."""
    tiles = one_by_one([probe])
    for variant in variants:
        try:
            forward, batch_size = variant.build()
            # The tiles are repeated so that every row of a batch is checked.
            order = np.arange(max(batch_size, len(tiles))) % len(tiles)
            batches = np.split(order, range(batch_size, len(order), batch_size))
            found = np.concatenate([forward([tiles[i] for i in batch]) for batch in batches])
            cosine = cosines(found, expected[order]).min()
        except Exception as error:  # Compilers and drivers fail in their own ways.
            cause = str(error).strip().partition("\n")[0]
            log.warning(
                "Not using %s: it cannot run here (%s: %s)",
                variant.description,
                type(error).__name__,
                cause,
            )
            continue
        if cosine >= LEAST_COSINE:
            return variant.description, forward, batch_size
        log.warning("Not using %s: cosine %.5f to the plain model", variant.description, cosine)
        del forward  # Its memory may be needed for the next.
    return None
