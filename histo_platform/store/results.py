"""A slide's tiles, embeddings and thumbnail, in a folder named after their inputs.

Needs only PyArrow, so that a bare GPU worker can write them.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import reduce
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from histo_platform.embedding.job import EmbeddedSlide, KnownTiles
from histo_platform.store.arrays import to_arrow, to_numpy
from histo_platform.store.code_version import code_version
from histo_platform.store.files import cached_folder, read_json
from histo_platform.store.paths import (
    CORES,
    EMBEDDINGS,
    RESULT,
    RESULTS,
    THUMBNAIL,
    TILES,
    is_intact,
)
from histo_platform.store.records import SlideResult

ROW_GROUP_TILES = 2048


def write_result(
    folder: Path, slide: EmbeddedSlide, recipe_id: str = "", weights_hash: str = ""
) -> SlideResult:
    """Store an embedded slide in `folder`, which appears whole or not at all."""
    n_tiles, dim = slide.embeddings.shape
    result = SlideResult(
        result_id=folder.name.rpartition("=")[2],
        recipe_id=recipe_id,
        mpp=float(slide.mpp),
        width=int(slide.width),
        height=int(slide.height),
        origin=[int(offset) for offset in slide.origin],
        scanner=slide.scanner,
        n_tiles=n_tiles,
        dim=dim,
        dropped={reason: int(count) for reason, count in slide.dropped.items()},
        empty_reason=slide.empty_reason,
        weights_hash=weights_hash,
        code_version=code_version(),
        seconds=slide.seconds,
        focus_plane=slide.focus_plane,
        sample=slide.job.tiles.sample,
        tile_weights={str(core): weight for core, weight in slide.tile_weights.items()},
        n_unsampled=round(
            sum((w - 1) * int((slide.core == c).sum()) for c, w in slide.tile_weights.items())
        ),
    )
    quality = {"tissue": slide.tissue, "sharpness": slide.sharpness, "pen": slide.pen}
    tiles = {
        "x": to_arrow(slide.x.astype(np.int32)),
        "y": to_arrow(slide.y.astype(np.int32)),
        "size": to_arrow(np.full(n_tiles, slide.size, np.int32)),
        # NaN, which imported tiles have, becomes null.
        **{name: to_arrow(own.astype(np.float32), np.isnan(own)) for name, own in quality.items()},
        "core": to_arrow(slide.core.astype(np.int32), slide.core < 0),
    }
    with cached_folder(folder) as unfinished:
        write_tiles(unfinished, pa.table(tiles), slide.embeddings)
        (unfinished / THUMBNAIL).write_bytes(slide.thumbnail)
        if slide.cores is not None:
            cores = {name: values.tolist() for name, values in asdict(slide.cores).items()}
            (unfinished / CORES).write_text(json.dumps(cores))
        (unfinished / RESULT).write_text(json.dumps(vars(result)))
    return read_result(folder) or result


def write_tiles(folder: Path, tiles: pa.Table, embeddings: np.ndarray) -> None:
    """Number the tiles, and write them and their float16 (n, dim) embeddings."""
    tile_id = to_arrow(np.arange(len(tiles), dtype=np.int32))
    # Elements that cannot be null are read four times as fast.
    vectors = pa.FixedSizeListArray.from_arrays(
        to_arrow(embeddings.reshape(-1)),
        type=pa.list_(pa.field("element", pa.float16(), nullable=False), embeddings.shape[1]),
    )
    pq.write_table(tiles.add_column(0, "tile_id", tile_id), folder / TILES)
    pq.write_table(
        pa.table({"tile_id": tile_id, "embedding": vectors}),
        folder / EMBEDDINGS,
        row_group_size=ROW_GROUP_TILES,
        compression="none",
        use_dictionary=False,
        write_statistics=["tile_id"],
        write_batch_size=2**20,
    )


def read_result(folder: Path) -> SlideResult | None:
    """Read what is known of a stored slide. Returns None if its files are missing or damaged."""
    if not is_intact(folder.parents[1], f"{RESULTS}/{folder.name}"):
        return None
    return SlideResult(**read_json(folder / RESULT))


@contextmanager
def open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    """For a small file, looking up a file system and reading ahead cost more than reading it."""
    with pa.OSFile(str(path)) as file:
        yield pq.ParquetFile(file, pre_buffer=False)


def read_tiles(folder: Path, columns: list[str] | None) -> pa.Table:
    """Read these columns of a slide's tiles, or all of them."""
    with open_parquet(folder / TILES) as file:
        return file.read(columns, use_threads=False)


def read_squares(folder: Path) -> np.ndarray:
    """int32 (n_tiles, 3): each tile's x, y and size in level-0 pixels."""
    return np.column_stack(read_tiles(folder, ["x", "y", "size"]).columns)


def read_tile_cores(folder: Path) -> np.ndarray:
    """int32 (n_tiles,): the microarray core that holds each tile, or -1 outside any."""
    return to_numpy(read_tiles(folder, ["core"])["core"].combine_chunks(), null=-1)


def read_known_tiles(folders: Sequence[Path]) -> KnownTiles:
    """Read the tiles that all of a slide's results hold, with their embeddings side by side."""
    tables = [read_tiles(folder, ["x", "y", "sharpness"]) for folder in folders]
    places = [table["x"].to_numpy() + 1j * table["y"].to_numpy() for table in tables]
    # Every result is in grid order, so the common tiles are in the same order in each.
    common = [np.isin(own, reduce(np.intersect1d, places)) for own in places]
    embeddings = [
        np.concatenate(list(read_half_embeddings(folder)))[rows]
        for folder, rows in zip(folders, common, strict=True)
    ]
    x, y, sharpness = (column.to_numpy()[common[0]] for column in tables[0].columns)
    return KnownTiles(x, y, sharpness, np.hstack(embeddings))


def read_half_embeddings(folder: Path, groups: Sequence[int] | None = None) -> Iterator[np.ndarray]:
    """float16 (n, dim) for each row group, or for the chosen ones, so memory stays bounded."""
    with open_parquet(folder / EMBEDDINGS) as file:
        for group in range(file.num_row_groups) if groups is None else groups:
            table = file.read_row_group(group, ["embedding"], use_threads=False)
            vectors = table["embedding"].combine_chunks()
            yield to_numpy(vectors.flatten()).reshape(-1, vectors.type.list_size)


def read_embeddings(folder: Path, groups: Sequence[int] | None = None) -> Iterator[np.ndarray]:
    """The same as float32."""
    return map(widen, read_half_embeddings(folder, groups))


def read_chosen_embeddings(folder: Path, tile_ids: np.ndarray) -> Iterator[np.ndarray]:
    """float32 (n, dim) of ascending `tile_ids`, for each row group that holds any of them."""
    group, row = np.divmod(tile_ids, ROW_GROUP_TILES)
    groups = np.unique(group).tolist()
    for number, rows in zip(groups, read_half_embeddings(folder, groups), strict=True):
        yield widen(rows[row[group == number]])


def widen(rows: np.ndarray) -> np.ndarray:
    """float16 to float32. OpenCV does it in vector instructions, and NumPy one value at a time."""
    import cv2

    if rows.size <= 4:  # OpenCV would take it for one pixel.
        return rows.astype(np.float32)
    return cv2.multiply(rows, (1.0,), dtype=cv2.CV_32F)
