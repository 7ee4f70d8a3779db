"""What reviewers did to the clusters. It cannot be computed again, so it is only appended to."""

from __future__ import annotations

import codecs
import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from histo_platform.errors import DamagedFileError, StorageError, storage_error
from histo_platform.store.files import digest, write_bytes
from histo_platform.store.study import Study

if TYPE_CHECKING:
    import numpy as np

Action = Literal["label", "artefact", "split", "undo", "reveal"]
_VALUE_TYPES: dict[Action, Any] = {
    "label": str | None,
    "artefact": bool,
    "split": int,
    "undo": int,
    "reveal": object,
}


@dataclass(frozen=True)
class Edit:
    number: int
    time: str
    """ISO 8601, in UTC."""
    reviewer: str
    model_id: str
    action: Action
    cluster: str | None
    value: Any
    """The label, whether it is an artefact, the number of parts, or the edit undone."""
    centroids_id: str | None = None
    """Of a split's parts."""
    settings: dict[str, Any] | None = None
    """Of a reveal: the `[survival]` settings that chose clusters at that time."""
    undone: bool = False
    """Not stored: a later edit says so."""


def read_edits(study: Study) -> list[Edit]:
    """Every edit in the log, oldest first. A damaged line is an error, and is never skipped."""
    edits = []
    for number, line in enumerate(_read_log(study)[0].splitlines(), 1):
        try:
            if line.removeprefix(codecs.BOM_UTF8).strip():
                edits.append(_parse_edit(line))
        except (ValueError, TypeError, KeyError):
            raise StorageError(
                f"Line {number} of {log_file(study)} is damaged. The file holds every label, and "
                "nothing was changed. Copy it back from your backup, or correct the line in a "
                "text editor. If you delete the line, only that edit is lost."
            ) from None
    return edits


@contextmanager
def editing(study: Study) -> Iterator[None]:
    """Held from reading the log to appending. Not the writer's lock, so a run delays no label."""
    from filelock import FileLock

    with storage_error(_folder(study)), FileLock(_folder(study) / "log.lock", poll_interval=0.005):
        yield


def append_edit(study: Study, edit: Edit) -> None:
    """Add an edit, and flush it to disk. A torn last line moves to a file beside the log."""
    fields = asdict(edit)
    del fields["undone"]
    if edit.settings is None:
        del fields["settings"]
    whole, torn = _read_log(study)
    if torn:
        write_bytes(_folder(study) / f"torn-line-{digest(torn.hex())}.txt", torn)
    lost_newline = b"\n" if whole and not whole.endswith(b"\n") else b""
    with log_file(study).open("ab") as log:
        log.truncate(len(whole))
        log.write(lost_newline + json.dumps(fields).encode() + b"\n")
        log.flush()
        os.fsync(log.fileno())


def write_split_centroids(study: Study, centroids: np.ndarray) -> str:
    """Store the centroids of a split, and return their name."""
    import numpy as np

    name = digest(centroids.tolist())
    np.save(content := io.BytesIO(), centroids)
    write_bytes(_folder(study) / f"split-{name}.npy", content.getvalue())
    return name


def read_split_centroids(study: Study, name: str) -> np.ndarray:
    """float32 (parts, dim), checked against the hash in the file's name."""
    path = _folder(study) / f"split-{name}.npy"
    with suppress(FileNotFoundError, EOFError, ValueError):
        return _checked_centroids(path.read_bytes(), name)
    split = [edit for edit in read_edits(study) if edit.centroids_id == name][-1]
    raise DamagedFileError(
        path,
        f"the centroids of the parts of cluster {split.cluster}",
        f"run `histo clusters split {split.cluster} --into {split.value}{study.option}`. The parts "
        "keep their labels if they come out the same",
    )


def log_file(study: Study) -> Path:
    """Return the path of the log of reviewers' edits."""
    return _folder(study) / "log.jsonl"


def _parse_edit(line: bytes) -> Edit:
    edit = Edit(**json.loads(line))
    datetime.fromisoformat(edit.time)
    if not (isinstance(edit.number, int) and isinstance(edit.value, _VALUE_TYPES[edit.action])):
        raise TypeError(edit)
    return edit


def _read_log(study: Study) -> tuple[bytes, bytes]:
    """The log's whole lines, and the start of a last line that a crash cut short, if any."""
    content = log_file(study).read_bytes() if log_file(study).exists() else b""
    end = max(content.rfind(b"\n"), content.rfind(b"\r")) + 1
    try:
        json.loads(content[end:])  # A line that lacks only its newline is whole.
    except ValueError:
        return content[:end], content[end:]
    return content, b""


def _folder(study: Study) -> Path:
    return study.storage / "labels"


@lru_cache(maxsize=4096)
def _checked_centroids(stored: bytes, name: str) -> np.ndarray:
    import numpy as np

    if digest((centroids := np.load(io.BytesIO(stored))).tolist()) != name:
        raise ValueError("they are not the centroids of that name")
    return centroids
