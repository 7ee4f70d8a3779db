"""`[survival]`: the Cox models and how they are compared."""

from typing import Literal

from pydantic import Field, field_validator

from histo_platform.settings.section import Section


class SurvivalSettings(Section):
    clusters: int | list[str] = 6
    """How many cluster fractions join the clinical baseline, chosen inside each training split;
    or the names of clusters that were fixed before the outcomes were seen."""
    features: Literal["clusters", "labels"] = "clusters"
    """Whose fractions describe a patient. With `"labels"`, `clusters` counts or names labels."""
    model: Literal["selected", "ridge"] = "selected"
    """The model that the summary and the verdict are about: those clusters, or all under a ridge
    penalty. Both are always fitted."""
    splits: int = Field(1000, ge=1, le=100_000)
    """Number of stratified training and test splits."""
    test_share: float = Field(0.25, ge=0.1, le=0.5)
    """Share of the patients, and of the events, that each split holds out."""
    horizon_years: float = Field(15, gt=0)
    """Time at which risk, net benefit and calibration are judged."""
    auc_years: int = Field(23, ge=1, le=60)
    """The time-dependent AUC is taken at each whole year from 1 to this."""
    penalizer: float = Field(0.001, ge=1e-5, le=10)
    """Strength of the elastic-net penalty, per patient."""
    l1_ratio: float = Field(0.5, ge=0, le=1)
    """Share of that penalty which is lasso."""
    ridge: float = Field(0.3, ge=0.001, le=100)
    """Strength of the ridge penalty on the fractions of the all-cluster model."""
    permutations: int = Field(9999, ge=99, le=1_000_000)
    """Permutations behind the p-value, which cannot be less than 1 / (permutations + 1)."""
    seed: int = Field(0, ge=0)
    """Seed of the splits, permutations and bootstraps."""

    @field_validator("clusters", mode="before")
    @classmethod
    def _count_or_names(cls, value: object) -> object:
        if type(value) is int and value >= 1:
            return value
        if isinstance(value, list) and value and all(type(name) in (int, str) for name in value):
            return list(dict.fromkeys(map(str, value)))
        raise ValueError('give a number of at least 1, or names in quotes such as ["3", "7.2"]')

    @property
    def by_label(self) -> bool:
        return self.features == "labels"

    @property
    def feature_noun(self) -> str:
        return self.features.removesuffix("s")

    @property
    def named_clusters(self) -> list[str]:
        return self.clusters if isinstance(self.clusters, list) else []
