"""Whether clusters tell where a tile came from rather than what tissue it shows."""

import numpy as np


def origin_explained(counts: np.ndarray) -> float:
    """How much of a tile's origin its cluster gives away, from 0 (nothing) to 1 (all).

    `counts` is (origins, clusters), for two or more cohorts or scanners. This is Theil's
    uncertainty coefficient with origins weighted equally, so a small cohort counts in full.
    """
    joint = counts / counts.sum(axis=1, keepdims=True) / len(counts)
    if_independent = np.broadcast_to(joint.sum(axis=0) / len(counts), joint.shape)
    present = joint > 0
    information = (joint[present] * np.log(joint[present] / if_independent[present])).sum()
    return float(information / np.log(len(counts)))
