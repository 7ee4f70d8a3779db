"""A pre-training run's folder, `pretraining/<name>/`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from histo_platform.errors import SettingsError
from histo_platform.store.files import UNFINISHED, flush_to_disk, unfinished_beside
from histo_platform.store.study import Study


@dataclass(frozen=True)
class RunFolder:
    study: Study
    name: str

    @property
    def path(self) -> Path:
        return self.study.root / "pretraining" / self.name

    @property
    def record(self) -> Path:
        """Its settings, slides and normalisation, which are fixed once it has a checkpoint."""
        return self.path / "run.json"

    @property
    def tiles(self) -> Path:
        return self.path / "tiles.npy"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.pt"

    @property
    def progress(self) -> Path:
        """The checkpoint's step and log, for reading without torch."""
        return self.path / "progress.json"

    @property
    def weights(self) -> Path:
        """Written once, at the end: a study that uses them never sees them change."""
        return self.path / "encoder.safetensors"

    @property
    def weights_setting(self) -> str:
        return self.weights.relative_to(self.study.root).as_posix()

    @contextmanager
    def training(self) -> Iterator[None]:
        """Be the run's only writer. The study's own lock stays free, so slides go on arriving."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.study.storage / f"pretraining-{self.name}.lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise SettingsError(
                f"The run '{self.name}' is being trained by another process. Wait for it, or "
                "start another with --name."
            ) from None
        try:
            for cut_short in self.path.glob(f"{UNFINISHED}*"):
                cut_short.unlink()
            yield
        finally:
            lock.release()


def run_folders(study: Study) -> list[RunFolder]:
    records = sorted(study.root.glob("pretraining/*/run.json"))
    return [RunFolder(study, record.parent.name) for record in records]


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file too large to copy in memory, which then appears at `path` whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = unfinished_beside(path)
    try:
        with unfinished.open("wb") as file:
            yield file
        flush_to_disk(unfinished)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
