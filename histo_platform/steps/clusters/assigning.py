"""Assigning each slide's tiles to the clusters of a model. Splits follow in `parts`."""

from collections.abc import Container, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from histo_platform.clustering.kmeans import assign
from histo_platform.clustering.tree import ClusterTree
from histo_platform.machine import cpu_count
from histo_platform.store.arrays import to_numpy
from histo_platform.store.assignments import (
    Counts,
    assignment_folder,
    assignment_id,
    correction_of,
    read_counts,
    result_folder_of,
    write_assignment,
)
from histo_platform.store.cluster_models import read_centroids, require_model
from histo_platform.store.label_log import read_split_centroids
from histo_platform.store.paths import assignment_path
from histo_platform.store.results import read_embeddings, read_tiles
from histo_platform.store.reviewed_clusters import Review
from histo_platform.store.selections import read_mask
from histo_platform.store.study import Study


def load_tree(study: Study, review: Review) -> ClusterTree:
    """Read the centroids of a review's clusters and of their splits."""
    assert review.model_id
    parts = {cluster: read_split_centroids(study, name) for cluster, name in review.splits.items()}
    return ClusterTree(read_centroids(study, review.model_id), parts, review.leaves)


def assign_slides(
    study: Study, review: Review, result_ids: Iterable[str], intact: Container[str] = ()
) -> dict[str, Counts]:
    """Assign the slides that are new to the model. Returns each slide's counts before any split.

    `intact` lists the stored folders that were checked already.
    """
    model_id = review.model_id or ""
    ids = {name: assignment_id(study, review, name) for name in result_ids}
    places = {name: assignment_path(model_id, own) for name, own in ids.items()}
    stored = {
        name: read_counts(f"{study.storage}/{place}", place in intact)
        for name, place in places.items()
    }
    counts = {name: found for name, found in stored.items() if found}
    if new := [name for name in stored if name not in counts]:
        far_distance = require_model(study, model_id).far_distance
        centroids = read_centroids(study, model_id)
        assign_one = partial(_assign_slide, study, review, centroids, far_distance)
        # More threads than cores, since each spends about half its time waiting for the disk.
        with threadpool_limits(1), ThreadPoolExecutor(2 * cpu_count()) as threads:
            counts |= zip(new, threads.map(assign_one, [ids[name] for name in new]), strict=True)
    return counts


def _assign_slide(
    study: Study, review: Review, centroids: np.ndarray, far_distance: float, name: str
) -> Counts:
    correction, folder = correction_of(study, review, name), result_folder_of(study, name)
    pieces = [
        assign(correction.apply(stored) if correction else stored, centroids)
        for stored in read_embeddings(folder)
    ]
    nearest, distance = map(np.concatenate, zip(*pieces, strict=True))
    tiles = read_tiles(folder, ["tile_id", "x", "y", "size", "core"])
    used = read_mask(study, name.partition("+")[0], len(tiles))
    core, k = to_numpy(tiles["core"].combine_chunks(), -1).astype(np.int64), len(centroids)
    pairs, n_tiles = np.unique((core * k + nearest)[used], return_counts=True)
    cores, clusters = np.divmod(pairs, k)
    n_far = int((distance[used] > far_distance).sum())
    counts = Counts(cores.tolist(), clusters.tolist(), n_tiles.tolist(), n_far)
    target, nearest = assignment_folder(study, review, name), np.where(used, nearest, -1)
    write_assignment(target, tiles.drop_columns("core"), nearest, distance, counts)
    return counts
