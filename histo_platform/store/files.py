"""Naming files after their inputs, and making them appear whole or not at all."""

import io
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from histo_platform.errors import StorageError
from histo_platform.slides.zarr_stores import store_files

UNFINISHED = ".unfinished-"
_CHUNK_BYTES = 1 << 18  # Small enough to be hashed from the processor's cache.
_LAST_BYTES = {"parquet": b"PAR1", "json": b"}", "jpg": b"\xff\xd9", "png": b"IEND\xaeB`\x82"}


def digest(*inputs: Any) -> str:
    """A name for JSON-like inputs."""
    return xxhash.xxh3_128_hexdigest(json.dumps(inputs, sort_keys=True).encode())


def hash_files(paths: Iterable[Path], on_chunk: Callable[[], None] = lambda: None) -> str:
    """XXH3-128 of the files' bytes, one after another. A folder is a Zarr store."""
    state = xxhash.xxh3_128()
    for path in paths:
        for part in store_files(path) if path.is_dir() else [path]:
            if part != path:  # A chunk's name is its place in the image.
                state.update(os.fsencode(part.relative_to(path)) + b"\0")
            with part.open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    state.update(chunk)
                    on_chunk()
    return state.hexdigest()


def read_json(path: Path | str) -> Any:
    """Read a file that cannot be computed again. Returns None when there is no such file."""
    try:
        with io.FileIO(path) as file:  # The quickest way, since they are read by the ten thousand.
            return json.loads(file.read())
    except FileNotFoundError:
        return None
    except ValueError:
        raise StorageError(
            f"{path} is damaged, and cannot be computed again. Restore it from a backup."
        ) from None


def read_cached_json(path: Path | str) -> Any:
    """Read a file that can be computed again. Returns None when it is missing or damaged."""
    try:
        return read_json(path)
    except StorageError:
        return None


def is_complete(folder: Path | str, names: Iterable[str]) -> bool:
    """Whether these files are all there, and each ends as its format requires."""
    for name in names:
        ending = _LAST_BYTES.get(name.rpartition(".")[2], b"")
        try:
            file = os.open(f"{folder}/{name}", os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError):
            return False
        try:
            start = os.lseek(file, 0, os.SEEK_END) - len(ending)
            if start <= 0 or os.pread(file, len(ending), start) != ending:
                return False
        finally:
            os.close(file)
    return True


def write_json(path: Path, content: Any) -> None:
    """Write a JSON file, whole or not at all."""
    write_bytes(path, json.dumps(content).encode())


def write_bytes(path: Path, content: bytes) -> None:
    """Write a file, whole or not at all."""
    with replacing(path) as unfinished:
        unfinished.write_bytes(content)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file that then appears at `path` whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = unfinished_beside(path)
    try:
        yield unfinished
        flush_to_disk(unfinished)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Fill a folder that then appears at `path`. One that is there already stays."""
    unfinished = unfinished_beside(path)
    unfinished.mkdir(parents=True)
    try:
        yield unfinished
        for file in filter(Path.is_file, unfinished.rglob("*")):
            flush_to_disk(file)
        try:
            unfinished.rename(path)
        except OSError:
            if not path.is_dir():
                raise
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


@contextmanager
def cached_folder(path: Path) -> Iterator[Path]:
    """Like `new_folder`, for a result that is named after its inputs: a damaged one is replaced."""
    with new_folder(path) as unfinished:
        yield unfinished
        if path.exists() and not is_complete(path, files_in(unfinished)):
            remove_folder(path)


def files_in(folder: Path) -> list[str]:
    """List the files at any depth, as relative paths."""
    files = filter(Path.is_file, folder.rglob("*"))
    return sorted(file.relative_to(folder).as_posix() for file in files)


def remove_folder(path: Path) -> None:
    """Renamed first, so that an interruption never leaves half a folder under a finished name."""
    shutil.rmtree(path.rename(unfinished_beside(path)))


def unfinished_beside(path: Path) -> Path:
    """Make a hidden name, in the same folder, for a file that is being written."""
    return path.with_name(f"{UNFINISHED}{uuid.uuid4().hex}")


def flush_to_disk(path: Path) -> None:
    """Wait until a file's bytes are on the disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
