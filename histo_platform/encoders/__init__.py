"""Models that turn tiles into embeddings. Torch is imported only once one is loaded."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Literal

from histo_platform.encoders.quick_import import import_timm
from histo_platform.machine import cache_folder
from histo_platform.model_zoo.registry import register_encoder

if TYPE_CHECKING:
    from collections.abc import Mapping
    from pathlib import Path

    from histo_platform.encoders.encoder import Encoder
    from histo_platform.encoders.normalization import NormalizeSetting
    from histo_platform.model_zoo.entry import Pooling

__all__ = ["load_encoder", "register_encoder"]


def load_encoder(
    name: str,
    weights: str | Path | None = None,
    normalize: NormalizeSetting = None,
    device: str | None = None,
    precision: Literal["auto", "float32"] = "auto",
    pooling: Pooling | None = None,
    arguments: Mapping[str, Any] | None = None,
) -> Encoder:
    """Load an encoder, downloading its weights on first use.

    Args:
        name: A built-in or registered encoder, a timm model's name, or `hf-hub:owner/model`.
        weights: A `.pth` or `.safetensors` file to load instead of the published weights.
        normalize: `"slide"`, `"model"` or `{"mean": [...], "std": [...]}`; by default the
            encoder's own. Required with `weights` if `name` is only an architecture's.
        device: `"cpu"`, `"mps"`, `"cuda:0"`, ...; by default the best one present.
        precision: `"float32"` rules out half precision, which is otherwise used wherever the
            hardware has it and the model passes its probe.
        pooling: `"cls"`, `"mean"` or `"cls+mean"`; by default the publisher's.
        arguments: Passed to timm when it builds the network.

    Raises:
        EncoderError: The model or its weights cannot be had, or do not fit each other, or the
            values to normalise with are not known.
    """
    # Torch's own choice is a temporary folder, which would mean compiling after every restart.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "compiled"))
    import_timm()
    from histo_platform.encoders.encoder import Encoder

    return Encoder(name, weights, normalize, device, precision, pooling, arguments or {})
