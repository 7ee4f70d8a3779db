"""Follow-up in the one order that every calculation here relies on: longest first."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class FollowUp:
    """Patients by falling time; at equal times the censored first and those with the event last.

    So those at risk at any time are a leading run of rows, and a sum over them is a cumulative sum.
    """

    time: np.ndarray
    event: np.ndarray
    competing: np.ndarray
    order: np.ndarray
    """The position that each row had in the caller's arrays."""

    def __len__(self) -> int:
        return len(self.time)

    @cached_property
    def event_rows(self) -> np.ndarray:
        return np.flatnonzero(self.event)

    @cached_property
    def ties(self) -> tuple[np.ndarray, np.ndarray]:
        """For each event, the first and one past the last of the events at the same time."""
        times = -self.time[self.event]
        return np.searchsorted(times, times, "left"), np.searchsorted(times, times, "right")

    @cached_property
    def outliving(self) -> np.ndarray:
        """For each event, how many rows are known to have outlived it."""
        return self.event_rows[self.ties[0]]

    @cached_property
    def at_risk(self) -> np.ndarray:
        """For each event, how many rows were at risk."""
        return self.event_rows[self.ties[1] - 1] + 1

    @cached_property
    def runs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Where runs of rows start that no risk set divides; `at_risk` and `outliving` in runs."""
        edges = np.unique(np.concatenate([[0, len(self)], self.outliving, self.at_risk]))
        return edges[:-1], edges.searchsorted(self.at_risk), edges.searchsorted(self.outliving)


def sort_follow_up(
    time: ArrayLike, event: ArrayLike, competing: ArrayLike | None = None
) -> FollowUp:
    times, events = np.asarray(time, dtype=float), np.asarray(event)
    if times.ndim != 1 or times.shape != events.shape:
        raise ValueError(f"time {times.shape} and event {events.shape} must both have shape (n,)")
    if not (np.isfinite(times) & (times >= 0)).all():
        raise ValueError("time must be finite and not negative")
    if not np.isin(events, (0, 1)).all():
        raise ValueError("event must be 1 for the event and 0 for censoring")
    events = events.astype(bool)
    rivals = np.zeros_like(events) if competing is None else np.asarray(competing, dtype=bool)
    order = np.lexsort((rivals, events, -times))
    return FollowUp(times[order], events[order], rivals[order], order)


def leading_sums(values: np.ndarray) -> np.ndarray:
    """(..., n) to (..., n + 1): entry i is the sum of the first i."""
    sums = np.zeros((*values.shape[:-1], values.shape[-1] + 1))
    np.cumsum(values, axis=-1, out=sums[..., 1:])
    return sums


def trailing_sums(values: np.ndarray) -> np.ndarray:
    """(..., n) to (..., n + 1): entry i is the sum from the i-th on."""
    return leading_sums(values[..., ::-1])[..., ::-1]
