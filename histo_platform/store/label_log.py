"""What reviewers did to the clusters. It cannot be computed again, so it is only appended to."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from histo_platform.errors import storage_error
from histo_platform.store.files import digest, write_bytes
from histo_platform.store.study import Study

if TYPE_CHECKING:
    import numpy as np

Action = Literal["label", "artefact", "split", "undo", "reveal"]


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
    undone: bool = False
    """Not stored: a later edit says so."""


def read_edits(study: Study) -> list[Edit]:
    return [Edit(**json.loads(line)) for line in _whole_lines(study).splitlines()]


@contextmanager
def editing(study: Study) -> Iterator[None]:
    """Held from reading the log to appending. Not the writer's lock, so a run delays no label."""
    from filelock import FileLock

    with storage_error(_folder(study)), FileLock(_folder(study) / "log.lock", poll_interval=0.005):
        yield


def append_edit(study: Study, edit: Edit) -> None:
    fields = {name: value for name, value in asdict(edit).items() if name != "undone"}
    whole = len(_whole_lines(study))
    with _log(study).open("ab") as log:
        log.truncate(whole)
        log.write(json.dumps(fields).encode() + b"\n")
        log.flush()
        os.fsync(log.fileno())


def write_split_centroids(study: Study, centroids: np.ndarray) -> str:
    import numpy as np

    name = digest(centroids.tolist())
    np.save(content := io.BytesIO(), centroids)
    write_bytes(_folder(study) / f"split-{name}.npy", content.getvalue())
    return name


def read_split_centroids(study: Study, name: str) -> np.ndarray:
    import numpy as np

    return np.load(_folder(study) / f"split-{name}.npy")


def _whole_lines(study: Study) -> bytes:
    """A last line without its end was cut short by a crash, and was never acknowledged."""
    content = _log(study).read_bytes() if _log(study).exists() else b""
    return content[: content.rfind(b"\n") + 1]


def _log(study: Study) -> Path:
    return _folder(study) / "log.jsonl"


def _folder(study: Study) -> Path:
    return study.storage / "labels"
