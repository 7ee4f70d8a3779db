"""The clusters as reviewers have left them: the label log, played over one model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from histo_platform.store.cluster_models import ClusterModel
from histo_platform.store.files import digest
from histo_platform.store.label_log import Edit

UNLABELLED = "(unlabelled)"


@dataclass(frozen=True)
class ClusterNode:
    name: str
    parent: str | None
    children: tuple[str, ...]
    own_label: str | None
    label: str | None
    """Its own, or else its parent's."""
    artefact: bool
    version: int
    """The number of the last edit that touched it; 0 if none has."""
    reviewer: str | None
    time: str | None


@dataclass(frozen=True)
class Review:
    model_id: str | None
    nodes: dict[str, ClusterNode]
    """Each cluster, followed by its parts."""
    splits: dict[str, str]
    """By cluster: the centroids of its parts."""
    history: list[Edit]
    """Every edit of the study, those of earlier models too."""
    exploratory: bool = False
    """What the survival models rest on was edited after outcomes had been revealed."""

    @cached_property
    def leaves(self) -> list[str]:
        return [name for name, node in self.nodes.items() if not node.children]

    @cached_property
    def tree_id(self) -> str:
        return digest(self.model_id, self.splits) if self.splits else self.model_id or ""

    @property
    def revealed(self) -> bool:
        return any(edit.action == "reveal" for edit in self.history)

    @property
    def standing_edits(self) -> list[Edit]:
        return _standing(self.history, self.model_id)

    def features(self, by_label: bool) -> dict[str, str]:
        """The fraction that each leaf counts towards. Artefacts count towards none."""
        leaves = (self.nodes[name] for name in self.leaves)
        return {
            leaf.name: (leaf.label or UNLABELLED) if by_label else leaf.name
            for leaf in leaves
            if not leaf.artefact
        }


def play(model: ClusterModel | None, edits: Sequence[Edit], by_label: bool = False) -> Review:
    """`by_label` says that survival models use label fractions, so that labels matter to them."""
    review = _play(model, edits)
    reveal = next((edit for edit in edits if edit.action == "reveal"), None)
    if reveal:
        blind = _play(model, [edit for edit in edits if edit.number < reveal.number])
        same = (blind.splits, blind.features(by_label)) == (
            review.splits,
            review.features(by_label),
        )
        review = replace(review, exploratory=not same)
    return review


def _play(model: ClusterModel | None, edits: Sequence[Edit]) -> Review:
    undone = {edit.value for edit in edits if edit.action == "undo"}
    history = [replace(edit, undone=True) if edit.number in undone else edit for edit in edits]
    if not model:
        return Review(None, {}, {}, history)
    standing = {(edit.cluster, edit.action): edit for edit in _standing(history, model.model_id)}
    last = {edit.cluster: edit for edit in history if edit.model_id == model.model_id}

    def value(cluster: str, action: Any, otherwise: Any) -> Any:
        return standing[cluster, action].value if (cluster, action) in standing else otherwise

    def with_parts(name: str, parent: ClusterNode | None) -> Iterator[ClusterNode]:
        own_label, edit = value(name, "label", None), last.get(name)
        node = ClusterNode(
            name=name,
            parent=parent.name if parent else None,
            children=tuple(f"{name}.{part + 1}" for part in range(value(name, "split", 0))),
            own_label=own_label,
            label=own_label or (parent.label if parent else None),
            artefact=value(name, "artefact", parent.artefact if parent else False),
            version=edit.number if edit else 0,
            reviewer=edit.reviewer if edit else None,
            time=edit.time if edit else None,
        )
        yield node
        for child in node.children:
            yield from with_parts(child, node)

    nodes = {node.name: node for top in range(model.k) for node in with_parts(str(top), None)}
    splits = {e.cluster: e.centroids_id for e in standing.values() if e.cluster and e.centroids_id}
    return Review(model.model_id, nodes, splits, history)


def _standing(history: Sequence[Edit], model_id: str | None) -> list[Edit]:
    of_model = (edit for edit in history if edit.model_id == model_id and not edit.undone)
    return [edit for edit in of_model if edit.action not in ("undo", "reveal")]
