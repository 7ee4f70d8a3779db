"""From a log hazard to the probability of the event by the horizon."""

from dataclasses import dataclass

import numpy as np

from histo_platform.survival.follow_up import FollowUp, leading_sums
from histo_platform.survival.incidence import ratio, survival_after

MAX_PERIODS = 32
MAX_LOG_HAZARD = 300


@dataclass(frozen=True)
class BaselineHazard:
    """Breslow's step function up to the horizon, for b fits, in consecutive periods.

    Without competing events one period is exact, and risk is `1 - exp(-hazard * exp(score))`.
    """

    cumulative: np.ndarray
    """(b, periods) at the end of each; NaN if the fitted rows say nothing about the horizon."""
    spared: np.ndarray
    """(b, periods): the chance that no competing event has come first."""

    def risks(self, scores: np.ndarray) -> np.ndarray:
        """(b, m) from scores (b, m) on the scale that was fitted."""
        by_end = -np.expm1(-self.cumulative[:, :, None] * _hazards(scores)[:, None])
        return (np.diff(by_end, axis=1, prepend=0) * self.spared[:, :, None]).sum(axis=1)


def baseline_hazard(
    follow_up: FollowUp, train: np.ndarray, scores: np.ndarray, horizon: float
) -> BaselineHazard:
    """From the `train` (b, n) rows and their fitted `scores` (b, n)."""
    early = np.flatnonzero(follow_up.time[follow_up.event] <= horizon)[::-1]
    if not len(early):
        return BaselineHazard(np.full((len(train), 1), np.nan), np.ones((len(train), 1)))
    rows = follow_up.event_rows[early]
    at_risk = leading_sums(_hazards(scores) * train)[:, follow_up.at_risk[early]]
    jumps = np.nan_to_num(ratio(train[:, rows], at_risk))

    periods = min(len(early), MAX_PERIODS) if follow_up.competing.any() else 1
    starts = np.arange(periods) * len(early) // periods
    spared = survival_after(train.astype(float), follow_up.competing)[:, rows]
    within = np.add.reduceat(jumps, starts, axis=1)
    spared = np.nan_to_num(ratio(np.add.reduceat(jumps * spared, starts, axis=1), within))
    known = (train & (follow_up.time >= horizon)).any(axis=1) & jumps.any(axis=1)
    return BaselineHazard(np.where(known[:, None], within.cumsum(axis=1), np.nan), spared)


def _hazards(scores: np.ndarray) -> np.ndarray:
    return np.exp(np.clip(scores, -MAX_LOG_HAZARD, MAX_LOG_HAZARD))
