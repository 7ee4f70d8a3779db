"""One slide's tiles assigned to one model's clusters, with counts that spare reading them again."""

from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from histo_platform.store.files import new_folder, read_json, write_json
from histo_platform.store.places import COUNTS, TILE_CLUSTERS


@dataclass(frozen=True)
class Counts:
    """Tiles for each core and cluster that has any. Core -1 holds the tiles outside cores."""

    core: list[int]
    cluster: list[int]
    n_tiles: list[int]
    n_far: int
    """Tiles beyond the model's `far_distance`."""


def write_assignment(
    folder: Path, cluster: np.ndarray, distance: np.ndarray, counts: Counts
) -> None:
    table = pa.table(
        {
            "tile_id": np.arange(len(cluster), dtype=np.int32),
            "cluster": pa.array(cluster).cast(pa.string()),
            "distance": distance.astype(np.float32),
        }
    )
    with new_folder(folder) as unfinished:
        pq.write_table(table, unfinished / TILE_CLUSTERS, use_dictionary=["cluster"])
        write_json(unfinished / COUNTS, asdict(counts))


def read_counts(folder: Path | str) -> Counts | None:
    fields = read_json(f"{folder}/{COUNTS}")
    return Counts(**fields) if fields else None


def read_assignment(folder: Path) -> pa.Table:
    return pq.ParquetFile(folder / TILE_CLUSTERS).read(use_threads=False)
