import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from histo_platform.clustering.batch_effects import origin_explained
from histo_platform.clustering.kmeans import assign, fit_centroids, unit_length
from histo_platform.clustering.sampling import quotas
from histo_platform.clustering.tree import ClusterTree


def test_planted_groups_are_found_whatever_their_length_and_numbered_by_size():
    rng = np.random.default_rng(0)
    truth = np.repeat([0, 1, 2], [300, 200, 100])
    points = (np.eye(8)[truth] + rng.normal(0, 0.05, (600, 8))) * rng.uniform(1, 50, (600, 1))
    centroids = fit_centroids(unit_length(points), 3)
    nearest, distance = assign(points, centroids)
    assert (nearest == truth).all()
    assert distance == pytest.approx(cdist(unit_length(points), centroids).min(axis=1), abs=1e-5)


def test_one_huge_slide_does_not_dominate_the_sample():
    shares = quotas(np.array([200_000, *[300] * 20]), k=32)
    assert shares[0] <= 4 * 300 and (shares[1:] == 300).all()


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.integers(1, 500_000), min_size=1, max_size=60), st.integers(2, 300))
def test_the_sample_is_bounded_and_large_enough_for_k(n_tiles, k):
    shares = quotas(np.array(n_tiles), k, budget=5000)
    assert (shares >= 1).all() and (shares <= n_tiles).all()
    assert min(k, sum(n_tiles)) <= shares.sum() <= 5000


def test_origin_is_explained_by_clusters_that_separate_it_however_small_a_cohort_is():
    assert origin_explained(np.array([[900, 100, 0], [0, 0, 5]])) == pytest.approx(1)
    assert origin_explained(np.array([[900, 100, 0], [9, 1, 0]])) == pytest.approx(0)


def test_a_tile_descends_through_splits_and_others_keep_their_cluster():
    axes = np.eye(6, dtype=np.float32)
    parts = {"1": axes[[3, 4]], "1.2": axes[[0, 5]]}
    tree = ClusterTree(axes[:3], parts, ["0", "1.1", "1.2.1", "1.2.2", "2"])
    tiles = np.array([axes[2], [0, 3, 0, 0, 2, 1], axes[0], [0, 3, 0, 2, 0, 0]], np.float32)
    leaf, distance = tree.descend(tiles, *assign(tiles, tree.centroids))
    assert [tree.leaves[place] for place in leaf] == ["2", "1.2.2", "0", "1.1"]
    to_leaf = np.linalg.norm(unit_length(tiles) - axes[[2, 5, 0, 3]], axis=1)
    np.testing.assert_allclose(distance, to_leaf, atol=1e-6)
