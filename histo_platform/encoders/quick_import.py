"""Importing timm without torch's compiler, which takes a second and is needed only on a GPU."""

import importlib
import sys
from collections.abc import Callable
from functools import cache, wraps
from types import ModuleType
from typing import Any

_COMPILER = "torch._dynamo.utils"


def import_timm() -> Any:
    """Import timm, and return it.

    timm and torchvision each take one function from the compiler as they are imported. They are
    given stand-ins, which import the compiler when they are used.
    """
    import torch

    if _COMPILER in sys.modules or "timm" in sys.modules:
        return importlib.import_module("timm")
    disable = torch.compiler.disable

    def disable_when_called(function: Callable[..., Any]) -> Callable[..., Any]:
        disabled = cache(lambda: disable(function))
        return wraps(function)(lambda *args, **kwargs: disabled()(*args, **kwargs))

    stand_in = ModuleType(_COMPILER)
    vars(stand_in)["is_compile_supported"] = lambda device_type: importlib.import_module(
        _COMPILER
    ).is_compile_supported(device_type)
    sys.modules[_COMPILER], vars(torch.compiler)["disable"] = stand_in, disable_when_called
    try:
        return importlib.import_module("timm")
    except (ImportError, AttributeError, TypeError):
        pass  # Another release needs more of the compiler.
    finally:
        del sys.modules[_COMPILER]
        torch.compiler.disable = disable
    return importlib.import_module("timm")
