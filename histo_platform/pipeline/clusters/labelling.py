"""A reviewer's edits. Each is on disk when it returns; the tables follow at the next publish."""

import unicodedata
from datetime import UTC, datetime
from typing import Any

from histo_platform.errors import LabelConflict, SettingsError
from histo_platform.store.cluster_models import read_model, read_state
from histo_platform.store.label_log import Action, Edit, append_edit, editing, read_edits
from histo_platform.store.reviewed_clusters import UNLABELLED, ClusterNode, Review, play
from histo_platform.store.study import Study
from histo_platform.wording import counted

LONGEST_TEXT = 100


def read_review(study: Study) -> Review:
    model = read_model(study, read_state(study).in_use)
    return play(model, read_edits(study), study.settings.survival.by_label)


def label_cluster(
    study: Study,
    cluster: str,
    label: str | None,
    reviewer: str,
    seen: int | None = None,
    model_id: str | None = None,
) -> Review:
    """`seen` and `model_id` say which version of the cluster the reviewer was looking at."""
    with editing(study):
        review = read_review(study)
        node = editable(review, cluster, reviewer, seen, model_id)
        spelled = None if label is None else _spelled_as_before(review, node, label)
        record(study, review, reviewer, "label", cluster, spelled)
        return read_review(study)


def mark_artefact(
    study: Study,
    cluster: str,
    artefact: bool,
    reviewer: str,
    seen: int | None = None,
    model_id: str | None = None,
) -> Review:
    with editing(study):
        review = read_review(study)
        editable(review, cluster, reviewer, seen, model_id)
        record(study, review, reviewer, "artefact", cluster, artefact)
        return read_review(study)


def undo(study: Study, reviewer: str) -> Edit:
    """Take back this reviewer's last edit, unless someone has built on it. Returns that edit."""
    with editing(study):
        review, reviewer = read_review(study), _clean(reviewer, "reviewer's name")
        own = [edit for edit in review.standing_edits if edit.reviewer == reviewer]
        if not own:
            raise SettingsError(f"{reviewer} has no edit of these clusters to undo.")
        last = own[-1]
        for later in review.standing_edits:
            is_part = last.action == "split" and f"{later.cluster}".startswith(f"{last.cluster}.")
            if later.number > last.number and (later.cluster == last.cluster or is_part):
                raise LabelConflict(
                    f"{later.reviewer} has edited cluster {later.cluster} since, so your "
                    f"{last.action} of {last.cluster} stays. They can undo theirs first."
                )
        record(study, review, reviewer, "undo", last.cluster, last.number)
        return last


def reveal_outcomes(study: Study, reviewer: str) -> Review:
    """Cannot be undone: what has been seen may steer any later edit."""
    with editing(study):
        record(study, read_review(study), reviewer, "reveal", None, None)
        return read_review(study)


def editable(
    review: Review, cluster: str, reviewer: str, seen: int | None, model_id: str | None
) -> ClusterNode:
    if model_id not in (None, review.model_id):
        raise LabelConflict("The clusters have been refitted since you saw them. Look again.")
    if not review.model_id:
        raise SettingsError("There are no clusters yet. `histo run` fits them.")
    if not (node := review.nodes.get(cluster)):
        raise SettingsError(f"There is no cluster '{cluster}'. `histo clusters list` shows them.")
    unseen = [
        edit
        for edit in review.history
        if (edit.model_id, edit.cluster) == (review.model_id, cluster)
        and seen is not None
        and edit.number > seen
        and edit.reviewer != _clean(reviewer, "reviewer's name")
    ]
    if unseen:
        now = f"labelled '{node.label}'" if node.label else "unlabelled"
        raise LabelConflict(
            f"{unseen[-1].reviewer} edited cluster {cluster} {_ago(unseen[-1])}, and it is "
            f"{now}{', as an artefact' * node.artefact}. Nothing was changed."
        )
    return node


def _ago(edit: Edit) -> str:
    """Not a time of day, since the reviewer's time zone need not be the server's."""
    seconds = (datetime.now(UTC) - datetime.fromisoformat(edit.time)).total_seconds()
    for unit, length in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= length:
            return f"{counted(int(seconds // length), unit)} ago"
    return "just now"


def record(
    study: Study,
    review: Review,
    reviewer: str,
    action: Action,
    cluster: str | None,
    value: Any,
    centroids_id: str | None = None,
) -> None:
    """The caller holds the log's lock, and read `review` under it."""
    edit = Edit(
        number=len(review.history) + 1,
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        reviewer=_clean(reviewer, "reviewer's name"),
        model_id=review.model_id or "",
        action=action,
        cluster=cluster,
        value=value,
        centroids_id=centroids_id,
    )
    append_edit(study, edit)


def _spelled_as_before(review: Review, node: ClusterNode, label: str) -> str:
    """`gleason 4` and `Gleason 4` would otherwise become two fractions."""
    label = _clean(label, "label")
    if label.casefold() == UNLABELLED:
        raise SettingsError(f"'{label}' stands for having no label. Choose another.")
    in_use = (other.own_label for other in review.nodes.values() if other is not node)
    return next(
        (known for known in in_use if known and known.casefold() == label.casefold()), label
    )


def _clean(text: str, what: str) -> str:
    text = " ".join(unicodedata.normalize("NFC", text).split())
    if not 0 < len(text) <= LONGEST_TEXT or not text.isprintable():
        raise SettingsError(f"A {what} needs 1 to {LONGEST_TEXT} printable characters.")
    return text
