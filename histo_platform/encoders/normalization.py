"""The mean and standard deviation that pixels are scaled with before the model sees them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import ValidationError

from histo_platform.encoders.built_in import default_normalize
from histo_platform.errors import EncoderError
from histo_platform.settings.encoder import EncoderSettings, FixedNormalization

NormalizeSetting = (
    Literal["slide", "model"] | FixedNormalization | Mapping[str, Sequence[float]] | None
)

# One grey level. A flat image has no spread, and must not be divided by zero.
LEAST_STD = 1 / 255


@dataclass(frozen=True)
class Normalization:
    """Red, green and blue values on a scale of 0 to 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def affine(self) -> np.ndarray:
        """float32 (2, 3): `uint8 pixel * affine[0] + affine[1]` is the model's input."""
        mean, std = np.array(self.mean), np.array(self.std)
        return np.array([1 / (255 * std), -mean / std], dtype=np.float32)


def parse_normalize(
    name: str, normalize: NormalizeSetting
) -> Literal["slide", "model"] | Normalization:
    """Check a `normalize` argument by the rules of the settings, and fill in the default."""
    try:
        given = normalize
        if isinstance(normalize, Mapping):
            given = {key: [float(v) for v in values] for key, values in normalize.items()}
        chosen = EncoderSettings.model_validate({"normalize": given}).normalize
    except (ValidationError, TypeError, ValueError):
        raise EncoderError(
            f'normalize = {normalize!r} is not allowed: use "slide", "model", or a mean and a '
            "std of three numbers each, on a scale of 0 to 1."
        ) from None
    if isinstance(chosen, FixedNormalization):
        return Normalization(tuple(chosen.mean), tuple(chosen.std))
    return chosen or default_normalize(name)


def tile_statistics(pixels: np.ndarray) -> np.ndarray:
    """Each tile's own mean and standard deviation: uint8 (n, h, w, 3) -> (n, 2, 3), 0 to 1."""
    import cv2

    return np.array([cv2.meanStdDev(tile) for tile in pixels]).reshape(-1, 2, 3) / 255


def pool_statistics(statistics: np.ndarray) -> Normalization:
    """HistoEncoder's rule: the average of tile means, and of tile standard deviations."""
    mean, std = statistics.mean(axis=0)
    return Normalization(tuple(mean.tolist()), tuple(np.maximum(std, LEAST_STD).tolist()))
