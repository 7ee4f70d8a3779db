"""After a refit, the labels of the last labelled model, carried over by where tiles lie."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from histo_platform.store.assignments import read_assignment
from histo_platform.store.cluster_models import Coverage, read_coverage, read_model
from histo_platform.store.places import assignment_place
from histo_platform.store.reviewed_clusters import Review, play
from histo_platform.store.step_results import Computed, Stored, stored_or_computed
from histo_platform.store.study import Study

_SLIDES_COMPARED = 500


def suggest_labels(study: Study, review: Review, coverage: Coverage) -> Stored | None:
    """Its facts give each leaf's commonest earlier label, and the share of tiles that had it."""
    for model_id in dict.fromkeys(edit.model_id for edit in reversed(review.history)):
        earlier = play(read_model(study, model_id), review.history)
        labels = {name: node.label for name, node in earlier.nodes.items() if node.label}
        if model_id != review.model_id and labels and (covered := read_coverage(study, model_id)):
            break
    else:
        return None
    both = sorted(covered.results.keys() & coverage.results.keys())[:_SLIDES_COMPARED]
    places = [
        [assignment_place(c.tree_id, c.results[slide]) for c in (covered, coverage)]
        for slide in both
    ]

    def compute(_: Path) -> Computed:
        votes: dict[str, Counter[str | None]] = defaultdict(Counter)
        for old, new in places:
            for leaf, old_leaf in _overlaps(study.storage / old, study.storage / new):
                votes[leaf][labels.get(old_leaf)] += 1
        return Computed(facts={leaf: _winner(counted) for leaf, counted in votes.items()})

    return stored_or_computed(study, ["suggestions", places, labels], compute)


def _overlaps(old_folder: Path, new_folder: Path) -> list[tuple[str, str]]:
    """For each new tile whose centre lies in an old tile: their clusters."""
    from scipy.spatial import KDTree

    old, new = read_assignment(old_folder), read_assignment(new_folder)
    old_centres, new_centres = (
        np.stack([tiles["x"], tiles["y"]], axis=1) + tiles["size"].to_numpy()[:, None] / 2
        for tiles in (old, new)
    )
    gap, nearest = KDTree(old_centres).query(new_centres, p=np.inf)
    inside = gap <= old["size"].to_numpy()[nearest] / 2
    pairs = new["cluster"].to_numpy()[inside], old["cluster"].to_numpy()[nearest[inside]]
    return list(zip(*pairs, strict=True))


def _winner(votes: Counter[str | None]) -> dict[str, Any]:
    label, count = next(((name, n) for name, n in votes.most_common() if name), (None, 0))
    return {"suggested_label": label, "suggested_share": count / votes.total() if label else None}
