"""Finds patients who are in two cohorts, from their IDs and clinical rows.

Neither is proof alone: two hospitals may both count from 001, and coarse rows agree by chance. So
patients are named only when more rows agree than chance explains. That chance is estimated from
how often different patients of these two cohorts agree.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from histo_platform.clinical.matching import loose_id

# How unlikely the agreement must be. A user can end a false alarm under the same IDs by giving
# them a prefix. There is no such remedy under other IDs, so that level is much stricter.
_SAME_ID_LEVEL = 1e-4
_OTHER_ID_LEVEL = 1e-7
_EVERY_SHARED_ID_LEVEL = 0.05
# Rare rows are also tested by themselves, so that many common ones cannot hide them.
_CHANCE_LIMITS = (1, 0.02, 1e-3, 1e-5)
_RARE_CHANCE_LIMITS = _CHANCE_LIMITS[1:]
_PARTS = ("follow_up", "findings")


@dataclass(frozen=True)
class ClinicalRow:
    """The clinical values by which two cohorts' patients are compared."""

    follow_up: tuple[float | None, int | None]
    """Years, and whether the event ended them."""
    findings: tuple[Hashable, ...]
    """The other values that both cohorts record, with None for a missing one."""


Rows = Mapping[str, ClinicalRow]
"""By patient ID."""


def shared_ids(first: Rows, second: Rows) -> dict[str, str]:
    """Map IDs of `second` to those of `first` that differ only in case, zeros or marks."""
    by_likeness = {loose_id(patient): patient for patient in first}
    return {
        patient: patient if patient in first else by_likeness[loose_id(patient)]
        for patient in second
        if loose_id(patient) in by_likeness
    }


def shared_patients(first: Rows, second: Rows) -> dict[str, str]:
    """Map each patient of `second` who seems to be in `first` too to their ID there."""
    if not first or not second:
        return {}
    chances = {part: _chances(first, second, part) for part in _PARTS}
    found = _under_any_id(first, second, chances) | _under_same_id(first, second, chances)
    return dict(sorted(found.items()))


def _chances(first: Rows, second: Rows, part: str) -> dict[str, float]:
    """For each patient of `second`, the chance that a stranger has the same `part` of a row."""
    counts = [Counter(getattr(row, part) for row in rows.values()) for rows in (first, second)]
    agreeing = sum(n * (n - 1) // 2 for count in counts for n in count.values())
    pairs = sum(len(rows) * (len(rows) - 1) // 2 for rows in (first, second))
    average, strangers = (agreeing + 1) / (pairs + 1), max(len(first) + len(second) - 2, 1)

    def chance(values: tuple[Hashable, ...]) -> float:
        if all(value is None for value in values):
            return 1
        # One in each cohort may be this very patient.
        return max(average, sum(max(count[values] - 1, 0) for count in counts) / strangers)

    return {patient: chance(getattr(row, part)) for patient, row in second.items()}


def _under_any_id(
    first: Rows, second: Rows, chances: dict[str, dict[str, float]]
) -> dict[str, str]:
    """Patients whose whole row is in `first`, and is too detailed to be there by chance."""
    by_row = {row: patient for patient, row in first.items()}
    patients = list(second)
    agree = np.array([second[patient] in by_row for patient in patients])
    follow_ups = {row.follow_up for row in first.values()}
    # Follow-up may be more alike between the cohorts than within each. Rows that agree in it, but
    # not in their findings, show by how much.
    alike = np.mean([row.follow_up in follow_ups and row not in by_row for row in second.values()])
    follow_up, findings = (np.array([chances[part][p] for p in patients]) for part in _PARTS)
    chance = findings * np.maximum(follow_up * len(first), alike / np.maximum(1 - findings, 1e-9))
    found = _significant_matches(agree, chance, (0.1, 1e-2, 1e-4), _OTHER_ID_LEVEL)
    return {patients[i]: by_row[second[patients[i]]] for i in np.flatnonzero(found)}


def _under_same_id(
    first: Rows, second: Rows, chances: dict[str, dict[str, float]]
) -> dict[str, str]:
    """Patients who agree with the row of the same ID in follow-up, in findings, or in both."""
    shared = shared_ids(first, second)
    if not shared:
        return {}
    patients, ids = list(shared), sorted(first)
    place = {patient: index for index, patient in enumerate(ids)}

    def compare(part: str) -> tuple[np.ndarray, np.ndarray]:
        theirs = [getattr(first[patient], part) for patient in ids]
        agree, chance = [], []
        for patient, twin in shared.items():
            own, at = getattr(second[patient], part), place[twin]
            # Both tables may be sorted alike, by date or grade. Then the next IDs agree as well.
            near = theirs[max(at - 2, 0) : at] + theirs[at + 1 : at + 3]
            agree.append(own == theirs[at])
            chance.append(max(chances[part][patient], near.count(own) / max(len(near), 1)))
        return np.array(agree), np.array(chance, dtype=float)

    same_follow_up, follow_up_chance = compare("follow_up")
    same_findings, findings_chance = compare("findings")
    event = np.array([bool(second[patient].follow_up[1]) for patient in patients])
    if not _significant_matches(
        same_follow_up[event], follow_up_chance[event], _CHANCE_LIMITS
    ).any():
        # Censored follow-up only tells the date of entry. Two hospitals may enrol in step.
        in_step = _share(same_follow_up[~event & ~same_findings])
        follow_up_chance[~event] = np.maximum(follow_up_chance[~event], in_step)
    updated = [_may_be_update(first[twin], second[patient]) for patient, twin in shared.items()]
    joint = findings_chance * np.where(same_follow_up, follow_up_chance, 1)
    if same_findings.all() and all(updated) and joint.prod() < _EVERY_SHARED_ID_LEVEL:
        return shared

    # Findings that agree even where follow-up does not are no extra evidence.
    among_others = _share(same_findings[~same_follow_up])
    row_chance = follow_up_chance * np.maximum(findings_chance, among_others)
    found = _significant_matches(same_follow_up & same_findings, row_chance, _CHANCE_LIMITS)
    for agree, chance, limits in (
        (same_follow_up, follow_up_chance, _CHANCE_LIMITS),
        (same_findings, findings_chance, _RARE_CHANCE_LIMITS),
    ):
        rest = ~found
        found[rest] = _significant_matches(agree[rest], chance[rest], limits)
    return {patients[i]: shared[patients[i]] for i in np.flatnonzero(found)}


def _share(flags: np.ndarray) -> float:
    return float(flags.sum() / max(len(flags), 1))


def _may_be_update(one: ClinicalRow, other: ClinicalRow) -> bool:
    """Whether one follow-up could be a later version of the other: an event keeps its time."""
    earlier = min(one.follow_up, other.follow_up, key=lambda pair: (pair[0] or 0, pair[1] or 0))
    return one.follow_up == other.follow_up or not earlier[1]


def _significant_matches(
    agree: np.ndarray, chance: np.ndarray, limits: Sequence[float], level: float = _SAME_ID_LEVEL
) -> np.ndarray:
    """Those who `agree`, under the highest limit on `chance` at which too many do; else nobody."""
    from scipy.special import bdtrc

    for limit in limits:
        tested = chance <= limit
        count = (agree & tested).sum()
        if count and bdtrc(count - 1, tested.sum(), chance[tested].mean()) < level:
            return agree & tested
    return np.zeros_like(agree)
