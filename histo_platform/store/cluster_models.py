"""Cluster models, which are all kept, and the record of which one is in use."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from histo_platform.store.files import new_folder, read_json, write_json
from histo_platform.store.study import Study

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class ClusterModel:
    model_id: str
    k: int
    space: dict[str, Any]
    """The tiling and encoder whose embeddings it clusters."""
    fit_on: list[str]
    n_slides: int
    n_tiles: int
    """Tiles in those cohorts at the time of the fit."""
    n_sampled: int
    far_distance: float
    """One in twenty sampled tiles lies further than this from its centroid."""
    code_version: str


@dataclass(frozen=True)
class ModelState:
    latest: dict[str, str] = field(default_factory=dict)
    """The newest model for each combination of settings, so returning to one refits nothing."""
    first_cohorts: list[str] = field(default_factory=list)
    """Cohorts present at the first fit: the default for `fit_on`."""
    in_use: str | None = None
    frozen: bool = False
    refit_for: str | None = None
    """The settings that a refit was asked for; it lapses when they change."""


@dataclass(frozen=True)
class Coverage:
    """The assignments of a model when it was last published."""

    tree_id: str
    results: dict[str, str]
    """By the hash of a slide's content."""


def read_state(study: Study) -> ModelState:
    return ModelState(**read_json(_folder(study) / "state.json") or {})


def write_state(study: Study, state: ModelState) -> None:
    write_json(_folder(study) / "state.json", asdict(state))


def read_model(study: Study, model_id: str | None) -> ClusterModel | None:
    fields = read_json(_folder(study) / model_id / "model.json") if model_id else None
    return ClusterModel(**fields) if fields else None


def write_model(
    study: Study, model: ClusterModel, centroids: np.ndarray, tiles_by_result: dict[str, int]
) -> None:
    import numpy as np

    with new_folder(_folder(study) / model.model_id) as unfinished:
        np.save(unfinished / "centroids.npy", centroids)
        write_json(unfinished / "fitted.json", tiles_by_result)
        write_json(unfinished / "model.json", asdict(model))


def read_fitted(study: Study, model_id: str) -> dict[str, int]:
    """The tile count of each result that the model was fitted on."""
    return dict(read_json(_folder(study) / model_id / "fitted.json"))


def read_coverage(study: Study, model_id: str) -> Coverage | None:
    fields = read_json(_folder(study) / f"coverage-{model_id}.json")
    return Coverage(**fields) if fields else None


def write_coverage(study: Study, model_id: str, coverage: Coverage) -> None:
    write_json(_folder(study) / f"coverage-{model_id}.json", vars(coverage))


def read_centroids(study: Study, model_id: str) -> np.ndarray:
    """float32 (k, dim)."""
    import numpy as np

    return np.load(_folder(study) / model_id / "centroids.npy")


def _folder(study: Study) -> Path:
    return study.storage / "models"
