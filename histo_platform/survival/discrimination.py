"""How well scores put patients in order: Harrell's concordance and the time-dependent AUC.

The batched functions judge b sets of m patients. `rows` (b, m) are positions in the `FollowUp`,
rising along each set, and `scores` (b, m) go with them.
"""

import numpy as np
from numpy.typing import ArrayLike

from histo_platform.survival.follow_up import FollowUp, leading_sums, sort_follow_up
from histo_platform.survival.incidence import ratio, survival_after

TIE_TOLERANCE = 1e-8
"""Scores closer than this are tied, so that rounding noise cannot put equal patients in order."""


def concordance(time: ArrayLike, event: ArrayLike, risk: ArrayLike) -> float:
    """Harrell's C, with higher risk meaning an earlier event; NaN if no pair can be compared."""
    follow_up = sort_follow_up(time, event)
    scores = np.asarray(risk, dtype=float)
    if scores.shape != follow_up.time.shape or not np.isfinite(scores).all():
        raise ValueError(f"risk must be {len(follow_up)} finite numbers, one for each patient")
    if not follow_up.event.any():
        return float("nan")
    rows = np.arange(len(follow_up))[None]
    return float(concordances(follow_up, rows, scores[follow_up.order][None])[0])


def rank_scores(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each set's rising order, and per patient how many score lower, and how many no higher."""
    order = np.argsort(scores, axis=1)
    size = scores.shape[1]
    ranked = np.take_along_axis(scores, order, axis=1)
    rises = np.diff(ranked, axis=1, prepend=-np.inf, append=np.inf) > TIE_TOLERANCE
    edges = np.arange(size + 1)
    starts = np.maximum.accumulate(np.where(rises, edges, 0), axis=1)
    stops = np.minimum.accumulate(np.where(rises, edges, size)[:, ::-1], axis=1)[:, ::-1]
    lower, no_higher = np.empty_like(order), np.empty_like(order)
    np.put_along_axis(lower, order, starts[:, :-1], axis=1)
    np.put_along_axis(no_higher, order, stops[:, 1:], axis=1)
    return order, lower, no_higher


def concordances(follow_up: FollowUp, rows: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """(b,) Harrell's C, without listing the pairs."""
    sets, size = rows.shape
    _, lower, no_higher = rank_scores(scores)
    which, place = np.nonzero(follow_up.event[rows])
    outliving = follow_up.outliving[np.searchsorted(follow_up.event_rows, rows[which, place])]
    laid_end_to_end = (rows + len(follow_up) * np.arange(sets)[:, None]).ravel()
    pairs = np.searchsorted(laid_end_to_end, outliving + len(follow_up) * which) - size * which
    # Counting both the lower and the no-higher scores gives a tie half the credit.
    limits = np.stack([lower[which, place], no_higher[which, place]])
    credit = _count_leading_below(lower, which, pairs, limits).mean(axis=0)
    return ratio(np.bincount(which, credit, sets), np.bincount(which, pairs, sets))


def _count_leading_below(
    ranks: np.ndarray, which: np.ndarray, leading: np.ndarray, limits: np.ndarray
) -> np.ndarray:
    """For each query q, how many of `ranks[which[q], :leading[q]]` are under `limits[:, q]`.

    A leading run is one block for each set bit of its length, and each block is searched sorted.
    """
    sets, size = ranks.shape
    counts = np.zeros(limits.shape, dtype=np.int64)
    for level in range(size.bit_length()):
        blocks = size * np.arange(sets)[:, None] + (np.arange(size) >> level << level)
        keys = np.sort(blocks * (size + 1) + ranks, axis=1).ravel()
        asking = np.flatnonzero(leading >> level & 1)
        start = size * which[asking] + (leading[asking] >> level + 1 << level + 1)
        counts[:, asking] += np.searchsorted(keys, start * (size + 1) + limits[:, asking]) - start
    return counts


def censoring_weights(follow_up: FollowUp) -> np.ndarray:
    """(n,): for an event, one over the chance of being still uncensored just after it."""
    time = follow_up.time
    # Events come last among equal times, so they have left the risk set before the censored do.
    uncensored = survival_after(np.ones(len(time)), ~follow_up.event)
    at_own_time = uncensored[np.searchsorted(-time, -time, "left")]
    return np.nan_to_num(ratio(follow_up.event, at_own_time))


def time_dependent_auc(
    follow_up: FollowUp,
    rows: np.ndarray,
    scores: np.ndarray,
    times: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """(b, t) cumulative/dynamic AUC; NaN at a time without both a case and a control."""
    order, lower, no_higher = rank_scores(scores)
    time = follow_up.time[rows]
    controls = leading_sums(np.take_along_axis(time, order, axis=1)[:, None] > times[:, None])
    # Only cases matter from here on, and they are few.
    is_case = follow_up.event[rows]
    cases = np.argsort(~is_case, axis=1, kind="stable")[:, : is_case.sum(axis=1).max()]
    lower, no_higher, time, weight = (
        np.take_along_axis(values, cases, axis=1)[:, None]
        for values in (lower, no_higher, time, weights[rows])
    )
    beaten = np.take_along_axis(controls, lower, 2) + np.take_along_axis(controls, no_higher, 2)
    weight = weight * (time <= times[:, None])
    return ratio((weight * beaten).sum(axis=2) / 2, weight.sum(axis=2) * controls[:, :, -1])


def mean_auc(
    follow_up: FollowUp, rows: np.ndarray, times: np.ndarray, auc: np.ndarray
) -> np.ndarray:
    """(b,): the defined AUCs (b, t), weighted by the fall in each set's Kaplan-Meier curve."""
    survival = survival_after(np.ones(rows.shape), follow_up.event[rows])
    later = (follow_up.time[rows][:, None] > times[:, None]).sum(axis=2)
    falls = -np.diff(np.take_along_axis(survival, later, axis=1), axis=1, prepend=1)
    falls[np.isnan(auc)] = 0
    return ratio(np.nansum(auc * falls, axis=1), falls.sum(axis=1))
