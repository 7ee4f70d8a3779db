"""Building the network that a name stands for, before it has its weights."""

import re
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import timm
from timm.layers import GluMlp, LayerNorm, Mlp, SwiGLU, SwiGLUPacked
from timm.models import is_model_in_modules
from torch.overrides import TorchFunctionMode

from histo_platform.encoders.hub_models import read_hub_config, timm_equivalent
from histo_platform.encoders.weights import hub_config
from histo_platform.errors import EncoderError
from histo_platform.model_zoo.entry import HUB_PREFIX
from histo_platform.model_zoo.registry import find_entry, unknown_encoder

Arguments = Mapping[str, Any]

_MLP_LAYERS = {"Mlp": Mlp, "GluMlp": GluMlp, "SwiGLU": SwiGLU, "SwiGLUPacked": SwiGLUPacked}
# Every tensor of these is in their checkpoints, so none has to be initialised.
_WHOLLY_SAVED = ["vision_transformer", "xcit"]


class _Uninitialised(TorchFunctionMode):
    """Skips every change of a parameter in place, so its memory is never touched.

    The `meta` device would do, but its first use imports the compiler, which takes a second.
    """

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        target = args[0] if args else (kwargs or {}).get("tensor")
        is_in_place = re.fullmatch(r"[a-z]\w*_", function.__name__)
        if is_in_place and getattr(target, "requires_grad", False):
            return target
        return function(*args, **(kwargs or {}))


def create_network(name: str, arguments: Arguments, empty: bool) -> Any:
    """Build a timm network without its classifier. With `empty`, its tensors may hold anything.

    Beside timm's arguments, `norm_eps` sets a ViT's layer norms, and `antialias_positions` says
    how its position table is resampled.
    """
    source, architecture, own = _construction(name)
    stated = {**own, **arguments, "num_classes": 0}
    antialias = stated.pop("antialias_positions", True)
    stated.pop("dynamic_img_size", None)  # `fit_to_tiles` does that once, not for every batch.
    try:
        skips_values = empty and is_model_in_modules(architecture, _WHOLLY_SAVED)
        with _Uninitialised() if skips_values else nullcontext():
            network = timm.create_model(source, **_with_layers(stated))
    except Exception as error:  # timm checks few arguments, so wrong ones can raise anything.
        remedy = " Check `arguments` under [encoder]." if arguments else ""
        raise EncoderError(f"timm cannot build the encoder {name}: {error}.{remedy}") from error
    network.antialias_positions = antialias
    return network


def _construction(name: str) -> tuple[str, str, Arguments]:
    """Return the name to give timm, the architecture behind it, and the arguments that it needs."""
    if entry := find_entry(name):
        if not isinstance(entry.network, str):
            raise EncoderError(f"{name} is built by a function, which needs a weights file.")
        return entry.network, entry.network, entry.arguments
    if not name.startswith(HUB_PREFIX):
        if not timm.is_model(name):
            raise unknown_encoder(name)
        return name, name, {}
    config = read_hub_config(name)
    if "architecture" in config:
        # Given the hub's name, timm would ask the hub again on every load.
        return f"local-dir:{hub_config(name).parent}", config["architecture"], {}
    architecture, arguments = timm_equivalent(name, config)
    return architecture, architecture, arguments


def _with_layers(arguments: dict[str, Any]) -> dict[str, Any]:
    """Replace names by layers. Model cards write `timm.layers.SwiGLUPacked` and `torch.nn.SiLU`."""
    if isinstance(mlp := arguments.get("mlp_layer"), str):
        if (layer := _MLP_LAYERS.get(mlp.rpartition(".")[2])) is None:
            raise ValueError(f"mlp_layer = {mlp!r} is not one of {', '.join(_MLP_LAYERS)}")
        arguments["mlp_layer"] = layer
    if isinstance(activation := arguments.get("act_layer"), str):
        arguments["act_layer"] = activation.rpartition(".")[2].lower()
    if "norm_eps" in arguments:
        arguments["norm_layer"] = partial(LayerNorm, eps=arguments.pop("norm_eps"))
    return arguments
