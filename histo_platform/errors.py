"""Errors meant for users. Each message names the file or key, the cause and the remedy."""

import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

_FULL_BELOW_BYTES = 16 << 20


class HistoError(Exception):
    """Something that the user can mend; shown without a traceback."""


class SettingsError(HistoError):
    """Wrong usage or settings, so that nothing can run."""


class EncoderError(SettingsError):
    """The encoder or its weights cannot be had."""


class SlideError(HistoError):
    """One slide cannot be processed as it is; the others go on."""


class SheetError(HistoError):
    """A table that a user typed or saved is unreadable, conflicting or ambiguous."""


class LabelConflict(HistoError):
    """Someone else changed the cluster first, and their edit stands."""


class StorageError(HistoError):
    """The study's folder cannot be written."""


@contextmanager
def storage_error(folder: Path) -> Iterator[None]:
    """Turn a failure to write under `folder` into a message for the user."""
    try:
        yield
    except HistoError:
        raise
    except Exception as error:
        # SQLite and DuckDB each have errors of their own for a full disk.
        is_full = folder.exists() and shutil.disk_usage(folder).free < _FULL_BELOW_BYTES
        if not (is_full or isinstance(error, OSError)):
            raise
        raise StorageError(
            f"Could not write under {folder}: {'the disk is full' if is_full else error}. Free "
            "some space there (`histo gc` drops superseded files) or mend its permissions, then "
            "run again. What was finished is kept."
        ) from error


def require_extra(extra: str, module: str, purpose: str) -> None:
    """Refuse, with the command to type, if `module` of an optional extra is not installed."""
    if find_spec(module):
        return
    from importlib.metadata import requires

    # Its libraries are named instead of histo-platform, which on an index would be a stranger's.
    declared = (line.partition(";") for line in requires("histo-platform") or [])
    libraries = [library for library, _, marker in declared if extra in shlex.split(marker)]
    with_pip = [sys.executable, "-m", "pip", "install"]
    install = with_pip if find_spec("pip") else ["uv", "pip", "install", "--python", sys.executable]
    raise SettingsError(f"{purpose} needs the `{extra}` extra: {shlex.join(install + libraries)}")
