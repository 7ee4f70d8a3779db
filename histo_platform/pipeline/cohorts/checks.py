"""Signs that results deserve a second look. Each gives a warning to show, or None."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from histo_platform.clustering.batch_effects import origin_explained
from histo_platform.pipeline.cohorts.state import CohortState
from histo_platform.pipeline.planning.roster import Entry, usable
from histo_platform.store.cluster_models import ClusterModel

MOST_FAR_SHARE = 0.25
MOST_ORIGIN_EXPLAINED = 0.5


def far_share(cohort: CohortState) -> float:
    """Share of the cohort's tiles beyond the distance that 5% of the fitted tiles exceed."""
    counts = cohort.counts.values()
    return sum(c.n_far for c in counts) / max(1, sum(sum(c.n_tiles) for c in counts))


def far_from_centroids(cohort: CohortState, model: ClusterModel) -> str | None:
    if (share := far_share(cohort)) <= MOST_FAR_SHARE:
        return None
    return (
        f"{share:.0%} of {cohort.name}'s tiles lie far from every centroid, against 5% of those "
        f"that the clusters were fitted on ({', '.join(model.fit_on)}). Its stain, scanner or "
        "tissue differs, so its fractions may not be comparable; consider [clusters] fit_on."
    )


def clusters_follow_origin(cohorts: Sequence[CohortState], n_leaves: int) -> str | None:
    origins: dict[str, Callable[[Entry], str]] = {
        "cohort": lambda entry: entry.slide.cohort,
        "scanner": lambda entry: entry.result.scanner,
    }
    findings = []
    for kind, origin_of in origins.items():
        sizes: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(n_leaves))
        for cohort in cohorts:
            by_origin = defaultdict(list)
            for entry in usable(cohort.roster):
                by_origin[origin_of(entry)].append(entry)
            for origin, entries in by_origin.items():
                sizes[origin] += cohort.cluster_sizes(entries, n_leaves)
        # With fewer tiles than clusters, any origin looks as though it had clusters of its own.
        counted = [row for row in sizes.values() if row.sum() >= 2 * n_leaves]
        if counted[1:] and (share := origin_explained(np.array(counted))) > MOST_ORIGIN_EXPLAINED:
            findings.append(f"{share:.0%} of which {kind}")
    if not findings:
        return None
    return (
        f"A tile's cluster explains {' and '.join(findings)} it came from, so the clusters may "
        'separate stains or scanners rather than tissue. Try [encoder] normalize = "slide".'
    )
