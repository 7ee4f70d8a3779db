"""The tile_clusters step: slides that this model has not seen yet are assigned to its centroids."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from histo_platform.clustering.kmeans import assign
from histo_platform.machine import cpu_count
from histo_platform.store.assignments import Counts, read_counts, write_assignment
from histo_platform.store.models import ClusterModel, read_centroids
from histo_platform.store.places import assignment_place, result_folder
from histo_platform.store.results import read_embeddings, read_tiles
from histo_platform.store.study import Study


def assign_slides(
    study: Study, model: ClusterModel, result_ids: Iterable[str]
) -> dict[str, Counts]:
    """Counts by result. The embeddings of slides that were assigned before are not read."""
    stored = {
        name: read_counts(f"{study.storage}/{assignment_place(model.model_id, name)}")
        for name in result_ids
    }
    counts = {name: found for name, found in stored.items() if found}
    if new := [name for name in stored if name not in counts]:
        assign_one = partial(_assign_slide, study, model, read_centroids(study, model.model_id))
        with threadpool_limits(1), ThreadPoolExecutor(cpu_count()) as threads:
            counts |= zip(new, threads.map(assign_one, new), strict=True)
    return counts


def _assign_slide(study: Study, model: ClusterModel, centroids: np.ndarray, name: str) -> Counts:
    folder = result_folder(study.storage, name)
    parts = [assign(embeddings, centroids) for embeddings in read_embeddings(folder)]
    cluster, distance = map(np.concatenate, zip(*parts, strict=True))
    core = read_tiles(folder, ["core"])["core"].fill_null(-1).to_numpy().astype(np.int64)
    pairs, n_tiles = np.unique(core * model.k + cluster, return_counts=True)
    counts = Counts(
        core=(pairs // model.k).tolist(),
        cluster=(pairs % model.k).tolist(),
        n_tiles=n_tiles.tolist(),
        n_far=int((distance > model.far_distance).sum()),
    )
    place = assignment_place(model.model_id, name)
    write_assignment(study.storage / place, cluster, distance, counts)
    return counts
