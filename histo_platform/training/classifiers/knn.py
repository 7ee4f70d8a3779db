"""Nearest neighbours by cosine, a block at a time, so that neither side need fit in memory."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from histo_platform.encoders.devices import choose_device
from histo_platform.training.classifiers.vectors import Vectors, directions

K = 20
QUERY_BLOCK = 4096
REFERENCE_BLOCK = 8192
KEPT_BYTES = 256 * 2**20
"""Of the reference, ready for use. For a biopsy, readying it costs as much as the search."""
FEW_PAIRS = 2**24
"""Up to so many pairs of a query and a reference, the search is over before torch has loaded."""

_device = cache(choose_device)  # It asks the driver, and each slide is a search of its own.


def neighbour_shares(
    reference: Vectors,
    labels: np.ndarray,
    queries: Vectors,
    n_classes: int,
    k: int = K,
    device: str = "cpu",
    reference_rows: np.ndarray | None = None,
    query_rows: np.ndarray | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
    kept: dict[int, Any] | None = None,
) -> np.ndarray:
    """Compute each class's share of a query's `k` neighbours: (queries, n_classes).

    Args:
        labels: The class number of every row of `reference`.
        device: As `[compute] device`. A small search runs on the CPU.
        reference_rows, query_rows: Numbers of the only rows to use, of either side.
        kept: An empty dictionary, to be given again with the same reference rows.
    """
    reference_rows = np.arange(len(reference)) if reference_rows is None else reference_rows
    query_rows = np.arange(len(queries)) if query_rows is None else query_rows
    k = min(k, len(reference_rows))
    if (
        len(reference_rows) <= REFERENCE_BLOCK
        and len(reference_rows) * len(query_rows) <= FEW_PAIRS
    ):
        cosines = directions(queries, query_rows) @ directions(reference, reference_rows).T
        neighbours = reference_rows[np.argpartition(cosines, -k)[:, -k:]]
        return np.eye(n_classes, dtype=np.float32)[labels[neighbours]].mean(axis=1)

    import torch
    from torch.nn import functional

    device = _device(device)
    classes = torch.as_tensor(labels, dtype=torch.int64, device=device)

    def on_device(vectors: Vectors, rows: np.ndarray) -> torch.Tensor:
        return functional.normalize(torch.as_tensor(vectors[rows], device=device).float())

    ready = {} if kept is None else kept

    def reference_block(start: int) -> torch.Tensor:
        if start in ready:
            return ready[start]
        block = on_device(reference, reference_rows[start : start + REFERENCE_BLOCK])
        if (start + len(block)) * block[0].nbytes <= KEPT_BYTES:
            ready[start] = block
        return block

    shares = np.empty((len(query_rows), n_classes), np.float32)
    for first in range(0, len(query_rows), QUERY_BLOCK):
        batch = on_device(queries, query_rows[first : first + QUERY_BLOCK])
        nearest, votes = batch.new_empty(len(batch), 0), classes.new_empty(len(batch), 0)
        for start in range(0, len(reference_rows), REFERENCE_BLOCK):
            rows = reference_rows[start : start + REFERENCE_BLOCK]
            near, places = (batch @ reference_block(start).T).topk(min(k, len(rows)))
            nearest = torch.hstack([nearest, near])
            votes = torch.hstack([votes, classes[rows][places]])
            nearest, best = nearest.topk(min(k, nearest.shape[1]))
            votes = votes.gather(1, best)
        counts = functional.one_hot(votes, n_classes).sum(dim=1)
        shares[first : first + QUERY_BLOCK] = (counts / votes.shape[1]).cpu().numpy()
        on_progress(first + len(batch), len(query_rows))
    return shares
