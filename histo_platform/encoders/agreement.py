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
# As far along an embedding as that cosine allows across it.
MOST_LENGTH_ERROR = 0.014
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
    variants: Iterable[Variant], probe: Tiles, expected: np.ndarray, short_batches: int = 0
) -> tuple[str, Forward, int] | None:
    """The first variant that builds and reproduces `expected`: its name, forward and batch size.

    `short_batches` follow the full one, to show up whatever a variant keeps between batches.
    """
    chosen: tuple[Forward, int] | None
    for variant in variants:
        try:
            chosen = variant.build()
            fault = _disagreement(*chosen, probe, expected, short_batches)
            if fault is None:
                return variant.description, *chosen
        except Exception as error:  # Compilers and drivers fail in their own ways.
            fault = f"it cannot run here ({summarize_error(error)})"
        log.warning("Not using %s: %s", variant.description, fault)
        chosen = None  # Its memory may be needed for the next.
    return None


def summarize_error(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _disagreement(
    forward: Forward, batch_size: int, probe: Tiles, expected: np.ndarray, short_batches: int
) -> str | None:
    tiles = one_by_one([probe, _negative(probe)])
    random = np.random.default_rng(0)
    # Repeated so that every row of a batch is checked, and shuffled so that no shift goes unseen.
    order = random.permutation(max(batch_size, len(expected))) % len(tiles)
    batches = np.split(order, range(batch_size, len(order), batch_size))
    batches += list(random.integers(len(tiles), size=(short_batches, max(1, batch_size // 2))))
    found = np.concatenate([forward([tiles[i] for i in batch]) for batch in batches])
    wanted = expected[np.concatenate(batches) % len(expected)]
    cosine = cosines(found, wanted).min()
    if not cosine >= LEAST_COSINE:  # NaN fails too.
        return f"cosine {cosine:.5f} to the plain model"
    length_error = np.abs(np.linalg.norm(found, axis=1) / np.linalg.norm(wanted, axis=1) - 1).max()
    if length_error > MOST_LENGTH_ERROR:
        return f"length {length_error:.1%} off the plain model's"
    return None


def _negative(tiles: Tiles) -> Tiles:
    """Other pixels and another affine, but the same input, so the plain model need not rerun."""
    scale, offset = tiles.affine
    return Tiles(255 - tiles.pixels, np.array([-scale, offset + 255 * scale]))
