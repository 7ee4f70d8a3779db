"""Splitting a mixed cluster by k-means on its own tiles."""

import numpy as np

from histo_platform.clustering.kmeans import assign, fit_centroids
from histo_platform.errors import SettingsError
from histo_platform.pipeline.clusters.assigning import assign_slides, load_tree
from histo_platform.pipeline.clusters.fit_sample import draw_sample, in_chunks
from histo_platform.pipeline.clusters.fitting import results_of
from histo_platform.pipeline.clusters.labelling import editable, read_review, record
from histo_platform.pipeline.planning.plan import make_plan
from histo_platform.store.cluster_models import read_model
from histo_platform.store.label_log import editing, write_split_centroids
from histo_platform.store.reviewed_clusters import ClusterNode, Review
from histo_platform.store.study import Study

MOST_PARTS = 64


def split_cluster(
    study: Study,
    cluster: str,
    into: int,
    reviewer: str,
    seen: int | None = None,
    model_id: str | None = None,
) -> Review:
    if not 2 <= into <= MOST_PARTS:
        raise SettingsError(f"A cluster can be split into 2 to {MOST_PARTS} parts, not {into}.")
    review = read_review(study)
    node = _unsplit(editable(review, cluster, reviewer, seen, model_id))
    plan, model = make_plan(study), read_model(study, review.model_id)
    if not model or model.space != plan.space:
        raise SettingsError("The clusters are not for these settings. `histo run` updates them.")
    if not (results := results_of(plan, [cohort.name for cohort in plan.cohorts])):
        raise SettingsError("No slide is embedded, so there are no tiles to split.")
    sample = draw_sample(study, results_of(plan, model.fit_on) or results, model.k)
    members = _members(study, review, cluster, sample)
    if (distinct := len(np.unique(members[: 100 * MOST_PARTS], axis=0))) < into:
        raise SettingsError(
            f"Cluster {cluster} has {distinct} distinct tiles in the sample that clusters are "
            f"fitted on, too few for {into} parts. Label it as it is, or ask for fewer."
        )
    centroids = fit_centroids(members, into)
    # The fit takes seconds, so it runs outside the lock and the cluster is checked again.
    with editing(study):
        now = read_review(study)
        _unsplit(editable(now, cluster, reviewer, node.version, review.model_id))
        record(
            study, now, reviewer, "split", cluster, into, write_split_centroids(study, centroids)
        )
        review = read_review(study)
    # Needs no writer's lock, so the parts can be looked at even while a run is under way.
    assign_slides(study, model, review, [result.result_id for result in results])
    return review


def _unsplit(node: ClusterNode) -> ClusterNode:
    if node.children:
        raise SettingsError(
            f"Cluster {node.name} is split already. Split one of its parts "
            f"({', '.join(node.children)}), or undo the split."
        )
    return node


def _members(study: Study, review: Review, cluster: str, sample: np.ndarray) -> np.ndarray:
    tree, leaf = load_tree(study, review), review.leaves.index(cluster)
    members = [
        chunk[tree.descend(chunk, *assign(chunk, tree.centroids))[0] == leaf]
        for chunk in in_chunks(sample)
    ]
    return np.concatenate(members)
