"""Mini-batch k-means on L2-normalised embeddings."""

import numpy as np

SEED = 0


def unit_length(embeddings: np.ndarray) -> np.ndarray:
    """L2-normalise each row of (n, dim)."""
    return embeddings / _lengths(embeddings)[:, None]


def fit_centroids(sample: np.ndarray, k: int, quick: bool = False) -> np.ndarray:
    """Fit float32 centroids (k, dim) to unit-length rows (n, dim), largest cluster first.

    `quick` tries one start instead of three, and chooses it from a third as many rows.
    """
    from sklearn.cluster import MiniBatchKMeans
    from threadpoolctl import threadpool_limits

    batch_size = max(4096, 4 * k)
    starts = {"n_init": 1, "init_size": batch_size} if quick else {"n_init": 3}
    kmeans = MiniBatchKMeans(k, batch_size=batch_size, random_state=SEED, **starts)
    # With one thread, the sums and so the centroids do not depend on the machine's core count.
    with threadpool_limits(1):
        kmeans.fit(sample)
    sizes = np.bincount(kmeans.labels_, minlength=k)
    return kmeans.cluster_centers_[np.argsort(-sizes, kind="stable")].astype(np.float32)


def assign(embeddings: np.ndarray, centroids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each normalised row's nearest centroid (n,) and its distance to it (n,)."""
    projections = embeddings @ centroids.T / _lengths(embeddings)[:, None]
    squared = 1 - 2 * projections + np.einsum("kd,kd->k", centroids, centroids)
    nearest = squared.argmin(axis=1)
    return nearest, np.sqrt(squared[np.arange(len(nearest)), nearest].clip(min=0))


def _lengths(embeddings: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("nd,nd->n", embeddings, embeddings)).clip(min=1e-12)
