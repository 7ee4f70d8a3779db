"""`[annotations]` and `[cohorts.NAME.annotations]`: labelling tiles, and judging clusters."""

from pydantic import Field, field_validator

from histo_platform.settings.section import Section

Groups = dict[str, list[str]]
BY_LABEL, BY_GROUP = "labels", "groups"


def label_key(label: str) -> str:
    """`Gleason 3` is `gleason_3`. Other signs count, since ER+ is not ER-."""
    return "".join(label.casefold().replace("_", " ").split())


class AnnotationSettings(Section):
    min_cover: float = Field(0.5, gt=0, le=1)
    """Least share of a tile that must be annotated for the tile to get a label."""
    groups: Groups = {}  # noqa: RUF012
    """Labels that purity also counts as one: `{ cancer = ["gleason3", "gleason4", "gleason5"] }`.
    Labels in no group stand for themselves."""
    comparisons: dict[str, Groups] = {}  # noqa: RUF012
    """Further sets of groups, by name. Each leaves out the tiles whose label is in none of them."""

    @field_validator("groups")
    @classmethod
    def _groups_are_apart(cls, groups: Groups) -> Groups:
        seen: dict[str, str] = {}
        for group, labels in groups.items():
            for label in labels:
                if (other := seen.setdefault(label_key(label), group)) != group:
                    raise ValueError(f"should not have '{label}' in both {other} and {group}")
        return groups

    @field_validator("comparisons")
    @classmethod
    def _comparisons_compare(cls, comparisons: dict[str, Groups]) -> dict[str, Groups]:
        for name, groups in comparisons.items():
            if name in (BY_LABEL, BY_GROUP):
                raise ValueError(f"should not use the name '{name}', which is taken")
            if len(cls._groups_are_apart(groups)) < 2:
                raise ValueError(f"should have at least two groups in '{name}'")
        return comparisons


class CohortAnnotationSettings(Section):
    mask_classes: dict[str, str] = {}  # noqa: RUF012
    """The label of each value in a mask, such as `{ 1 = "benign", 2 = "cancer" }`. A value
    named `""` is not annotated, nor is 0 unless it is named."""
    unclassified: str | None = Field(None, min_length=1)
    """The label of outlines that have no class; by default they are left out."""
    elsewhere: str | None = Field(None, min_length=1)
    """The label of what no outline covers, for slides on which only the tumour was outlined."""
    holes: list[str] = []  # noqa: RUF012
    """Classes whose outlines are cut out of those around them, such as CAMELYON's `_2`."""

    @field_validator("mask_classes")
    @classmethod
    def _keys_are_values(cls, classes: dict[str, str]) -> dict[str, str]:
        if not all(key.isdecimal() for key in classes):
            raise ValueError('should have whole numbers as keys, as in { 2 = "cancer" }')
        return classes
