"""Whether two cohorts differ in a measure, judged from summaries that describe no patient."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

MIN_PATIENTS = 5


@dataclass(frozen=True)
class Profile:
    """A summary of one vector per patient."""

    n: int
    mean: list[float]
    variance: float
    """Between patients, summed over the vector's components."""
    freedom: float
    """The number of independent directions in which patients differ (Satterthwaite)."""


@dataclass(frozen=True)
class Drift:
    """How far a cohort's mean lies from a reference's."""

    size: float
    """In standard deviations between patients, less what sampling adds."""
    p_value: float


def make_profile(values: "np.ndarray") -> Profile:
    """Summarise (patients, dim), for at least two patients."""
    centred = (values - values.mean(axis=0)).astype(float)
    gram = centred @ centred.T / (len(values) - 1)
    variance = max(float(gram.trace()), 1e-12)
    freedom = max(1.0, variance**2 / max(float((gram**2).sum()), 1e-24))
    return Profile(len(values), values.mean(axis=0).tolist(), variance, freedom)


def measure_drift(reference: Profile, cohort: Profile) -> Drift:
    """Compare two means. For vectors of length 1 this is Welch's t-test."""
    from scipy.special import fdtrc

    both = (reference, cohort)
    squared = math.dist(cohort.mean, reference.mean) ** 2
    by_chance = sum(each.variance / each.n for each in both)
    patients = by_chance**2 / sum((each.variance / each.n) ** 2 / (each.n - 1) for each in both)
    freedom = max(each.freedom for each in both)
    size = math.sqrt(max(0, squared - by_chance) / (sum(each.variance for each in both) / 2))
    return Drift(size, float(fdtrc(freedom, freedom * patients, squared / by_chance)))
