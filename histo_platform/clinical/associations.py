"""How each cluster's fraction goes with a clinical variable, among patients of the same site."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

MIN_PATIENTS = 10
MAX_CATEGORIES = 20
MIN_PERMUTATIONS, MAX_PERMUTATIONS = 9_999, 199_999

_ENOUGH_AS_LARGE = 50
_VALUES_AT_ONCE = 250_000


@dataclass(frozen=True)
class Associations:
    """One variable against k clusters. NaN where a fraction does not vary within any site."""

    effect: np.ndarray
    """(k,) a rank correlation. For over two categories it is multiple, and has no sign."""
    p_value: np.ndarray
    levels: Sequence[str | None]
    """The category that a positive effect goes with; None for a number."""
    is_signed: bool


def permutations_for(n_tests: int) -> int:
    """Choose enough permutations for one association among `n_tests` to reach q < 0.05."""
    return int(np.clip(40 * n_tests, MIN_PERMUTATIONS, MAX_PERMUTATIONS))


def associate(
    fractions: np.ndarray, values: np.ndarray, sites: np.ndarray, permutations: int
) -> Associations | None:
    """Test `fractions` (k, n) against `values` (n,), which are numbers or text, within `sites`.

    Returns None if there are too few patients or too many categories, or if no site's values vary.
    """
    levels = np.unique(values if values.dtype.kind == "U" else values[:0])
    if len(values) < MIN_PATIENTS or len(levels) > min(MAX_CATEGORIES, len(values) / 2):
        return None
    order = np.argsort(sites, kind="stable")
    fractions, values = fractions[:, order], values[order]
    edges = np.unique(sites[order], return_index=True)[1][1:]
    x = _centred(fractions, edges, rank=True)
    lengths = np.linalg.norm(x, axis=1, keepdims=True)
    x /= np.where(lengths > 1e-9, lengths, np.nan)
    columns = values == np.reshape(levels, (-1, 1)) if len(levels) else values[None]
    y = _centred(columns.astype(float), edges, rank=not len(levels))
    _, strengths, basis = np.linalg.svd(y, full_matrices=False)
    if not len(basis := basis[strengths > 1e-9]):
        return None
    p_values = _p_values(x, basis, edges, permutations)
    correlations = y @ x.T / np.maximum(np.linalg.norm(y, axis=1, keepdims=True), 1e-9)
    if len(levels) <= 2:
        level = str(levels[-1]) if len(levels) else None
        return Associations(correlations[-1], p_values, [level] * len(x), is_signed=True)
    richest = [str(levels[place]) for place in np.nan_to_num(correlations).argmax(axis=0)]
    return Associations(np.linalg.norm(basis @ x.T, axis=0), p_values, richest, is_signed=False)


def q_values(p_values: np.ndarray) -> np.ndarray:
    """Compute Benjamini and Hochberg's false discovery rates. SciPy's takes 0.5 s to import."""
    largest_first = np.argsort(p_values)[::-1]
    rates = p_values[largest_first] * len(p_values) / np.arange(len(p_values), 0, -1)
    return np.minimum.accumulate(rates)[np.argsort(largest_first)]


def _centred(rows: np.ndarray, edges: np.ndarray, rank: bool) -> np.ndarray:
    """Centre (m, n) within each site, after replacing the values with their ranks from 0 to 1."""
    sites = np.split(rows, edges, axis=1)
    if rank:
        ranked = (pl.DataFrame(list(site), orient="col").select(pl.all().rank()) for site in sites)
        sites = [ranks.to_numpy().T / (ranks.height + 1) for ranks in ranked]
    return np.concatenate([site - site.mean(axis=1, keepdims=True) for site in sites], axis=1)


def _p_values(x: np.ndarray, basis: np.ndarray, edges: np.ndarray, most: int) -> np.ndarray:
    """Permute patients within sites. A chi-squared test would flatter rare clusters and findings.

    A cluster's test stops once it is plainly no discovery, as in Besag and Clifford's.
    """
    size, rng = x.shape[1], np.random.default_rng(0)
    observed = np.square(basis @ x.T).sum(axis=0)
    as_large, done = np.zeros(len(x)), np.zeros(len(x))
    at_once, running = int(np.clip(_VALUES_AT_ONCE // basis.size, 10, 500)), np.isfinite(observed)
    while running.any():
        shuffled = np.tile(np.arange(size), (at_once, 1))
        for site in np.split(shuffled, edges, axis=1):
            rng.permuted(site, axis=1, out=site)
        statistics = np.square(basis[:, shuffled] @ x[running].T).sum(axis=0)
        as_large[running] += (statistics >= observed[running] - 1e-12).sum(axis=0)
        done[running] += at_once
        running &= (as_large < _ENOUGH_AS_LARGE) & (done < most)
    return np.where(done > 0, (as_large + 1) / (done + 1), np.nan)
