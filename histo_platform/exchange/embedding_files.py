"""Other tools' embedding files: TRIDENT's and CLAM's HDF5, and HistoEncoder's Parquet."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from histo_platform.errors import HistoError
from histo_platform.slides.formats import is_hidden
from histo_platform.slides.limits import MAX_SIDE_PX
from histo_platform.slides.scale import MPP_AT_1X

MAX_DIM = 16_384
MAX_VALUES = 2 * 10**9
_ROWS_AT_ONCE = 8192


@dataclass(frozen=True)
class Header:
    """What a file says of itself; None where it is silent."""

    n_tiles: int
    dim: int
    encoder: str | None = None
    weights_hash: str | None = None
    size: int | None = None
    """Side of a tile in level-0 pixels."""
    tile_px: int | None = None
    """Side of a tile as it was cut for the encoder."""
    tile_mpp: float | None = None
    slide_mpp: float | None = None
    width: int | None = None
    height: int | None = None

    def __post_init__(self) -> None:
        if not self.n_tiles or not self.dim:
            raise HistoError("It holds no tiles. Leave it out, or extract its features again.")
        if self.dim > MAX_DIM or self.n_tiles * self.dim > MAX_VALUES:
            raise HistoError(
                f"Its {self.n_tiles:,} x {self.dim:,} features are over the limit of {MAX_DIM:,} "
                f"a tile and {MAX_VALUES:,} a slide. Split the slide."
            )


@dataclass(frozen=True)
class FileFormat:
    tool: str
    wanted: str
    """The files to look for, in words."""
    find: Callable[[Path], dict[Path, str]]
    """The files under a folder, each with its slide's path, less any ending."""
    header: Callable[[Path], Header]
    tiles: Callable[[Path], tuple[np.ndarray, np.ndarray]]
    """Level-0 corners int32 (n, 2), and finite float16 embeddings (n, dim)."""


def _find_h5(folder: Path) -> dict[Path, str]:
    found = (path for path in _visible(folder, "*") if path.suffix.lower() in (".h5", ".hdf5"))
    return {path: path.relative_to(folder).with_suffix("").as_posix() for path in found}


def _h5_header(path: Path) -> Header:
    with _readable("HDF5"), h5py.File(path, "r", locking=False) as file:
        features, coords = file.get("features"), file.get("coords")
        if not (isinstance(features, h5py.Dataset) and isinstance(coords, h5py.Dataset)):
            raise HistoError(
                "It lacks `features` or `coords`. Import the folder of tile features, not that "
                "of patches or of slide features."
            )
        if features.ndim != 2 or coords.shape != (len(features), 2):
            raise HistoError(
                f"Its features are {features.shape} and its coords {coords.shape}, not (n, dim) "
                "and (n, 2). Import the features of tiles, not those of whole slides."
            )

        def number(name: str) -> Any:
            value = np.ravel(coords.attrs.get(name, 0))[0]
            return float(value) if isinstance(value, np.number) and 0 < value < np.inf else None

        def pixels(name: str) -> int | None:
            return number(name) and round(number(name))

        def text(name: str) -> str | None:
            value = features.attrs.get(name, "")
            return (value.decode() if isinstance(value, bytes) else str(value)) or None

        magnification = number("target_magnification")
        return Header(
            n_tiles=features.shape[0],
            dim=features.shape[1],
            encoder=text("encoder"),
            weights_hash=text("weights_hash"),
            size=pixels("patch_size_level0"),
            tile_px=pixels("patch_size"),
            tile_mpp=magnification and round(MPP_AT_1X / magnification, 4),
            slide_mpp=number("level0_mpp"),
            width=pixels("level0_width"),
            height=pixels("level0_height"),
        )


def _h5_tiles(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with _readable("HDF5"), h5py.File(path, "r", locking=False) as file:
        features = file["features"]
        starts = range(0, len(features), _ROWS_AT_ONCE)
        parts = (features[start : start + _ROWS_AT_ONCE] for start in starts)
        return _corners(file["coords"][:]), _halved(parts, features.shape)


def _find_parquet(folder: Path) -> dict[Path, str]:
    return {
        path: folder.resolve().name
        if path.parent == folder
        else path.parent.relative_to(folder).as_posix()
        for path in _visible(folder, "features.parquet")
    }


def _parquet_header(path: Path) -> Header:
    with _readable("Parquet"), pq.ParquetFile(path) as file:
        if not {"x", "y", "w", "h", "feat1"} <= set(file.schema_arrow.names):
            raise HistoError("It lacks the columns x, y, w, h and feat1 that HistoEncoder writes.")
        sides = np.unique([column.to_numpy() for column in file.read(["w", "h"]).columns])
        if len(sides) > 1:
            raise HistoError("Its tiles are not squares of one size. Cut the slide again.")
        size = int(sides[0]) if len(sides) and sides[0] >= 1 else None
        return Header(file.metadata.num_rows, len(_feature_columns(file)), size=size)


def _parquet_tiles(path: Path) -> tuple[np.ndarray, np.ndarray]:
    def matrix(table: Any) -> np.ndarray:
        return np.array([column.to_numpy(zero_copy_only=False) for column in table.columns]).T

    with _readable("Parquet"), pq.ParquetFile(path) as file:
        names = _feature_columns(file)
        parts = map(matrix, file.iter_batches(_ROWS_AT_ONCE, columns=names))
        embeddings = _halved(parts, (file.metadata.num_rows, len(names)))
        return _corners(matrix(file.read(["x", "y"]))), embeddings


def _feature_columns(file: pq.ParquetFile) -> list[str]:
    names = (name for name in file.schema_arrow.names if re.fullmatch(r"feat\d+", name))
    return sorted(names, key=lambda name: int(name.removeprefix("feat")))


def _corners(corners: np.ndarray) -> np.ndarray:
    if not (np.abs(corners) <= MAX_SIDE_PX).all():
        raise HistoError(f"Its coordinates are not all numbers within {MAX_SIDE_PX:,} pixels.")
    return np.round(corners).astype(np.int32)


def _halved(parts: Iterator[np.ndarray], shape: tuple[int, int]) -> np.ndarray:
    embeddings, done, unfit = np.empty(shape, np.float16), 0, 0
    for part in parts:
        rows = embeddings[done : done + len(part)]
        with np.errstate(over="ignore"):
            rows[:] = part
        unfit += int((~np.isfinite(rows).all(axis=1)).sum())
        done += len(part)
    if unfit:
        raise HistoError(
            f"{unfit:,} of its tiles have features that are not finite, or too large for float16. "
            "Extract them again, in full precision."
        )
    return embeddings


def _visible(folder: Path, pattern: str) -> list[Path]:
    paths = sorted(folder.rglob(pattern))
    return [path for path in paths if not any(map(is_hidden, path.relative_to(folder).parts))]


@contextmanager
def _readable(kind: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, LookupError, pa.ArrowException) as error:
        raise HistoError(f"It cannot be read as {kind} ({error}). Copy it again.") from None


H5 = FileFormat("TRIDENT or CLAM", ".h5 files", _find_h5, _h5_header, _h5_tiles)
HISTOENCODER = FileFormat(
    "HistoEncoder", "features.parquet files", _find_parquet, _parquet_header, _parquet_tiles
)
