"""Finding an encoder's weights on disk, downloading them first if need be."""

import hashlib
import http.client
import logging
import os
import shutil
import tempfile
import urllib.request
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from histo_platform.encoders.quick_import import import_timm
from histo_platform.errors import EncoderError
from histo_platform.machine import cache_home
from histo_platform.model_zoo.entry import HUB_PREFIX
from histo_platform.model_zoo.registry import find_entry, other_encoders, unknown_encoder

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30
HUB_FILES = ("model.safetensors", "pytorch_model.bin")


def locate_weights(name: str, weights: str | Path | None = None) -> Path:
    """Find or download the file of weights. One already on disk is used without a network call.

    Built-in encoders and explicit files are located without importing torch.
    """
    if weights is not None:
        path = Path(weights).expanduser()
        if not path.is_file():
            raise EncoderError(
                f"weights = {str(weights)!r}: there is no such file. Correct the path, or remove "
                f"`weights =` to use the published weights of {name}."
            )
        return path
    address, hub_files = _published_at(name)
    try:
        if address.startswith(HUB_PREFIX):
            return hub_file(address, hub_files)
        return _url_file(address) if "://" in address else Path(address).resolve(strict=True)
    except (OSError, http.client.HTTPException) as error:
        cause = f"they could not be fetched from {address} ({error})"
        raise unavailable(name, cause + _how_to_get_access(name, address, error)) from error


def hash_weights(path: Path) -> str:
    """Return the file's SHA-256, as `sha256sum` prints it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def unavailable(name: str, cause: str) -> EncoderError:
    """Make the error for weights that cannot be had, with the ways out."""
    return EncoderError(
        f"No weights for the encoder {name}: {cause}. You can get the file another way and set "
        f'`weights = "file.pth"` under [encoder] in histo.toml, or set `name` to another encoder: '
        f"{other_encoders(name)}."
    )


class _AccessDenied(OSError):
    """The hub refuses a gated repository to this user."""


def _how_to_get_access(name: str, address: str, error: Exception) -> str:
    entry = find_entry(name)
    is_gated = isinstance(error, _AccessDenied) or (entry and entry.gated)
    if not (is_gated and address.startswith(HUB_PREFIX)):
        return ""
    page = f"https://huggingface.co/{address.removeprefix(HUB_PREFIX).partition('@')[0]}"
    return (
        f". The model is gated: ask for access at {page}, then log in on this machine with "
        "`hf auth login`, or set HF_TOKEN"
    )


def hub_file(address: str, filenames: tuple[str, ...]) -> Path:
    """Fetch the first of `filenames` that a Hugging Face repository has; raises OSError if none."""
    import huggingface_hub.constants
    from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, LocalEntryNotFoundError

    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    repository, _, revision = address.removeprefix(HUB_PREFIX).partition("@")
    try:
        for filename in filenames:
            cached = huggingface_hub.try_to_load_from_cache(
                repository, filename, revision=revision or None
            )
            if isinstance(cached, str):
                return Path(cached)
        for filename in filenames:
            try:
                return Path(
                    huggingface_hub.hf_hub_download(repository, filename, revision=revision or None)
                )
            except LocalEntryNotFoundError:
                raise  # The hub is out of reach, so the next name would fare no better.
            except EntryNotFoundError:
                continue
    except GatedRepoError as error:
        raise _AccessDenied("access was denied") from error
    except Exception as error:  # The client's own errors share no base with its HTTP library's.
        raise OSError(str(error).strip().partition("\n")[0]) from error
    raise FileNotFoundError(f"it has no {' or '.join(filenames)}")


def hub_config(name: str) -> Path:
    """Fetch the `config.json` of an encoder named `hf-hub:owner/model`."""
    try:
        return hub_file(name, ("config.json",))
    except OSError as error:
        cause = f"its config.json could not be fetched ({error})"
        raise unavailable(name, cause + _how_to_get_access(name, name, error)) from error


def timm_config(name: str) -> Any:
    """Return what timm lists about a model's published weights. Imports torch."""
    if not (timm := import_timm()).is_model(name):
        raise unknown_encoder(name)
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:  # A known architecture with an unknown tag.
        raise unknown_encoder(name) from None


def _published_at(name: str) -> tuple[str, tuple[str, ...]]:
    if entry := find_entry(name):
        if not entry.source:
            raise unavailable(name, "it was registered without a source")
        return entry.source, (entry.file,) if entry.file else HUB_FILES
    if name.startswith(HUB_PREFIX):
        return name, HUB_FILES
    published = timm_config(name)
    if published.hf_hub_id:
        named = (published.hf_hub_filename,) if published.hf_hub_filename else HUB_FILES
        return HUB_PREFIX + published.hf_hub_id, named
    if published.url:
        return str(published.url), ()
    raise unavailable(name, "timm knows of none")


def _url_file(url: str) -> Path:
    # torch.hub's own folder, so that weights fetched by other tools are found.
    torch_home = Path(os.environ.get("TORCH_HOME") or cache_home() / "torch").expanduser()
    path = torch_home / "hub" / "checkpoints" / PurePosixPath(urlsplit(url).path).name
    if not path.is_file() or _is_text(path):
        _download(url, path)
    return path


def _download(url: str, path: Path) -> None:
    """Download to `path`, which appears only once it is whole. An error page is refused."""
    log.info("Downloading %s to %s", url, path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response,
        tempfile.TemporaryDirectory(dir=path.parent) as folder,
    ):
        partial = Path(folder) / path.name
        with partial.open("wb") as file:
            shutil.copyfileobj(response, file)
            file.flush()
            os.fsync(file.fileno())
        if response.length:
            raise OSError(f"the connection closed {response.length:,} bytes before the end")
        if _is_text(partial):
            raise OSError("the server sent a web page or an error message instead of the file")
        partial.replace(path)


def _is_text(path: Path) -> bool:
    """Whether a file is empty or starts as text, as no format of weights does.

    A server's Content-Type is wrong too often to ask.
    """
    with path.open("rb") as file:
        return all(byte >= ord(" ") or byte in b"\t\r\n" for byte in file.read(512))
