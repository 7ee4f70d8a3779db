"""One slide's tiles in a model's clusters, with counts that spare reading them again."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from histo_platform.clustering.harmonizing import Correction
from histo_platform.store.arrays import to_arrow
from histo_platform.store.corrections import read_correction, read_harmonization
from histo_platform.store.files import cached_folder, is_complete, read_cached_json
from histo_platform.store.paths import COUNTS, TILE_CLUSTERS, assignment_path, result_folder
from histo_platform.store.results import open_parquet
from histo_platform.store.reviewed_clusters import Review
from histo_platform.store.selections import tile_set_id
from histo_platform.store.study import Study


@dataclass
class Counts:
    """Tiles for each core and cluster that has any. Core -1 holds the tiles outside cores."""

    core: list[int]
    leaf: list[int]
    """Places in the list of leaf clusters."""
    n_tiles: list[int]
    n_far: int
    """Tiles beyond the model's `far_distance`."""


def assignment_id(study: Study, review: Review, result_id: str) -> str:
    """Name what is assigned of a slide: its tile set, and after a `+` its site's correction."""
    name = tile_set_id(study, result_id) if "+" not in result_id else result_id
    if not (review.harmonized and review.model_id):
        return name
    by_result = read_harmonization(study, review.model_id).by_result
    return f"{name}+{by_result[result_id]}" if result_id in by_result else name


def assignment_folder(study: Study, review: Review, name: str) -> Path:
    """Return the folder of a slide's clusters, given its `assignment_id`."""
    return study.storage / assignment_path(review.model_id or "", name)


def format_1_folder(study: Study, review: Review, result_id: str) -> Path | None:
    """Find a slide's leaf clusters as format 1 stored them, for a study that is not updated yet."""
    folder = study.storage / assignment_path(review.tree_id, result_id)
    is_usable = review.splits and not study.own_settings.only_tiles
    return folder if is_usable and read_counts(folder) else None


def result_folder_of(study: Study, name: str) -> Path:
    """Return the folder of a slide's embeddings, given its `assignment_id`."""
    return result_folder(study.storage, name.partition("+")[0].partition("-")[0])


def correction_of(study: Study, review: Review, name: str) -> Correction | None:
    """Read the correction for a slide's site, given its `assignment_id`."""
    correction_id = name.partition("+")[2]
    return read_correction(study, review.model_id or "", correction_id) if correction_id else None


def write_assignment(
    folder: Path, tiles: pa.Table, cluster: np.ndarray, distance: np.ndarray, counts: Counts
) -> None:
    """Store a slide's clusters. A tile whose `cluster` is -1 is not used, and gets none.

    `tiles` says where each lies, so that labels keep their meaning once the tiling is gone.
    """
    table = tiles.append_column("cluster", to_arrow(cluster, cluster < 0).cast(pa.string()))
    table = table.append_column("distance", to_arrow(distance.astype(np.float32)))
    with cached_folder(folder) as unfinished:
        pq.write_table(table, unfinished / TILE_CLUSTERS)
        (unfinished / COUNTS).write_text(json.dumps(vars(counts)))


def read_counts(folder: Path | str, is_checked: bool = False) -> Counts | None:
    """Read a slide's counts. Returns None if its assignment is missing or damaged."""
    is_whole = is_checked or is_complete(folder, [TILE_CLUSTERS])
    fields = is_whole and read_cached_json(f"{folder}/{COUNTS}")
    return Counts(**fields) if fields else None


def read_assignment(folder: Path) -> pa.Table:
    """Read the cluster of each of a slide's tiles, before any split."""
    with open_parquet(folder / TILE_CLUSTERS) as file:
        return file.read(use_threads=False)
