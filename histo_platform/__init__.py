"""From whole-slide images to embeddings, clusters and survival models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from histo_platform.api import RunResult, Study, open_study
    from histo_platform.encoders import load_encoder, register_encoder
    from histo_platform.errors import HistoError

__version__ = "0.2.0"
__all__ = ["HistoError", "RunResult", "Study", "load_encoder", "open_study", "register_encoder"]

_MODULES = {"HistoError": "errors", "load_encoder": "encoders", "register_encoder": "encoders"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that every command starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
