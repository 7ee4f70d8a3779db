"""What came of one file or slide. One that fails never stops the others."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FileStatus:
    file: str
    status: str
    n_tiles: int = 0
    reason: str | None = None


def failed(file: str, error: Exception | str) -> FileStatus:
    return FileStatus(file, "failed", reason=str(error))
