"""The mean and standard deviation that pixels are scaled with before the model sees them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from pydantic import ValidationError

from histo_platform.encoders.hub_models import hub_normalization
from histo_platform.encoders.weights import timm_config
from histo_platform.errors import EncoderError
from histo_platform.model_zoo.built_in import IMAGENET_MEAN, IMAGENET_STD
from histo_platform.model_zoo.entry import HUB_PREFIX
from histo_platform.model_zoo.registry import default_normalize, find_entry
from histo_platform.settings.encoder import EncoderSettings, FixedNormalization

if TYPE_CHECKING:  # Every command plans with this module, and few of them need NumPy.
    import numpy as np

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
        import numpy as np

        mean, std = np.array(self.mean), np.array(self.std)
        return np.array([1 / (255 * std), -mean / std], dtype=np.float32)

    def as_setting(self) -> dict[str, list[float]]:
        """The value of `normalize` that gives these numbers."""
        return {"mean": list(self.mean), "std": list(self.std)}

    def as_line(self) -> str:
        """The line of `histo.toml` that gives these numbers."""
        return f"normalize = {{ mean = {list(self.mean)}, std = {list(self.std)} }}"

    def as_suffix(self) -> str:
        """The ending that gives these numbers after an encoder's name on a command line."""
        return f"@{','.join(map(str, self.mean))}/{','.join(map(str, self.std))}"


IMAGENET = Normalization(IMAGENET_MEAN, IMAGENET_STD)


def default_normalization(name: str) -> Normalization:
    """Return the values listed for a model of this name, whatever its weights were trained with."""
    if entry := find_entry(name):
        return Normalization(tuple(map(float, entry.mean)), tuple(map(float, entry.std)))
    is_hub = name.startswith(HUB_PREFIX)
    listed = hub_normalization(name) if is_hub else timm_config(name).to_dict()
    mean, std = listed.get("mean") or IMAGENET.mean, listed.get("std") or IMAGENET.std
    return Normalization(tuple(mean), tuple(std))


def is_architecture(name: str) -> bool:
    """Whether the name leaves the model open: timm's name without a tag such as `.dino`."""
    return not (find_entry(name) or name.startswith(HUB_PREFIX) or "." in name)


def has_known_normalization(name: str, has_weights_file: bool) -> bool:
    """Whether the default values were published with these weights, and are not a guess."""
    if name.startswith(HUB_PREFIX):
        return all(hub_normalization(name).values())
    return not (has_weights_file and is_architecture(name))


def model_normalization(name: str, has_weights_file: bool) -> Normalization:
    """What `normalize = "model"` stands for. Raises `EncoderError` if that is not known."""
    default = default_normalization(name)
    if has_known_normalization(name, has_weights_file):
        return default
    raise EncoderError(
        f"The mean and standard deviation that these weights of {name} were trained with are not "
        "known, and wrong ones give wrong embeddings. Look them up where the weights were "
        "published, and state them under [encoder] in histo.toml. ImageNet's, which DINO uses, "
        f"would be:\n  {IMAGENET.as_line()}\n"
        f"With --encoder, add them to its value: {IMAGENET.as_suffix()}\n"
        "Release 0.1.0 assumed the next line. If it is right, it keeps the embeddings stored "
        f"then:\n  {default.as_line()}"
    )


def split_normalization(text: str) -> tuple[str, dict[str, list[float]] | None]:
    """Split `ENCODER@R,G,B/R,G,B` into the encoder and the `normalize` that its ending states."""
    if not (match := re.fullmatch(r"(.+)@([-\d. ]*,[-\d., ]*)(?:/([-\d., ]*))?", text)):
        return text, None
    values: Any = {"mean": match[2].split(","), "std": (match[3] or "").split(",")}
    stated = parse_normalize(match[1], values)
    assert isinstance(stated, Normalization)
    return match[1], stated.as_setting()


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
    import numpy as np

    return np.array([cv2.meanStdDev(tile) for tile in pixels]).reshape(-1, 2, 3) / 255


def pool_statistics(statistics: np.ndarray) -> Normalization:
    """HistoEncoder's rule: the average of tile means, and of tile standard deviations."""
    mean, std = statistics.mean(axis=0)
    return Normalization(tuple(mean.tolist()), tuple(std.clip(LEAST_STD).tolist()))
