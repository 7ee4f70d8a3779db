"""The built-in encoders, as data."""

from dataclasses import dataclass
from typing import Literal

HUB_PREFIX = "hf-hub:"


@dataclass(frozen=True)
class BuiltIn:
    architecture: str
    """timm's name for the network."""
    dim: int
    address: str
    """Where the weights are published: a URL, or `hf-hub:owner/model`."""
    licence: str
    """Of the repository that publishes the weights."""
    normalize: Literal["slide", "model"]


_DROPBOX = "https://dl.dropboxusercontent.com/s"
_DINO = "https://dl.fbaipublicfiles.com/dino"

BUILT_IN = {
    "prostate-s": BuiltIn(
        architecture="xcit_small_12_p16_224",
        dim=384,
        address=f"{_DROPBOX}/tbff9wslc8p7ie3/prostate_small.pth?dl=0",
        licence="Apache-2.0",
        normalize="slide",
    ),
    "prostate-m": BuiltIn(
        architecture="xcit_medium_24_p16_224",
        dim=512,
        address=f"{_DROPBOX}/k1fr09x5auki8sp/prostate_medium.pth?dl=0",
        licence="Apache-2.0",
        normalize="slide",
    ),
    "natural-s": BuiltIn(
        architecture="xcit_small_12_p16_224",
        dim=384,
        address=f"{_DINO}/dino_xcit_small_12_p16_pretrain/dino_xcit_small_12_p16_pretrain.pth",
        licence="Apache-2.0",
        normalize="model",
    ),
    "natural-m": BuiltIn(
        architecture="xcit_medium_24_p16_224",
        dim=512,
        address=f"{_DINO}/dino_xcit_medium_24_p16_pretrain/dino_xcit_medium_24_p16_pretrain.pth",
        licence="Apache-2.0",
        normalize="model",
    ),
    "dino-vit-s": BuiltIn(
        architecture="vit_small_patch16_224.dino",
        dim=384,
        address=f"{HUB_PREFIX}timm/vit_small_patch16_224.dino",
        licence="Apache-2.0",
        normalize="model",
    ),
}


def default_normalize(name: str) -> Literal["slide", "model"]:
    return BUILT_IN[name].normalize if name in BUILT_IN else "model"


def built_in_dim(name: str) -> int | None:
    return BUILT_IN[name].dim if name in BUILT_IN else None


def other_encoders(name: str) -> str:
    """The alternatives to `name`, worded for the end of an error message."""
    others = ", ".join(other for other in BUILT_IN if other != name)
    return f"{others}, any timm model's name, or {HUB_PREFIX}owner/model"
