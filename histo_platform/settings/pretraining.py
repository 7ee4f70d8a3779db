"""`[pretraining]`: what `histo pretrain` trains, on which tiles, and for how long."""

from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from histo_platform.settings.section import Section

Share = Annotated[float, Field(gt=0, le=1)]


class PretrainingSettings(Section):
    name: str = Field("adapted", pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")
    """The run, and its folder under `pretraining/`. Running the same name again resumes it."""
    encoder: str | None = Field(None, min_length=1)
    """An XCiT or timm ViT, named as under `[encoder]`; by default the study's name and weights."""
    weights: str | None = None
    """A checkpoint to start from; relative to the study's folder."""
    from_scratch: bool = False
    """Start from random weights."""

    cohorts: list[str] | None = Field(None, min_length=1)
    """Whose slides to train on; by default every cohort's."""
    size: int = Field(640, ge=32, le=2048)
    """Side of the tiles that crops are taken from, in pixels."""
    mpp: list[Annotated[float, Field(ge=0.05, le=64)]] = Field([0.5, 1.0, 2.0], min_length=1)
    """Microns per pixel at which they are cut; by default 20x, 10x and 5x."""
    overlap: float = Field(0.2, ge=0, le=0.9)
    """Share of a tile's side that it has in common with its neighbour."""

    balance: bool = True
    """Choose tiles by a classifier's scores, if `tile_predictions` has any."""
    classifier: str | None = None
    """Whose scores to balance by; needed only when there are several."""
    score_threshold: float = Field(0.2, ge=0, lt=1)
    """Every tile that scores above this is used."""
    others_per_positive: float = Field(2.0, ge=0)
    """How many of the other tiles are drawn for each of those."""

    steps: int = Field(20_000, ge=1, le=10_000_000)
    """Length of the run, in batches. Every schedule is stretched to it."""
    batch_size: int = Field(64, ge=2, le=16_384)
    """Tiles in a step, over all processes together."""
    learning_rate: float | None = Field(None, gt=0, le=1)
    """At its peak. By default 0.0005 from scratch, else 0.0001, times sqrt(batch_size / 256)."""
    teacher_momentum: float | None = Field(None, gt=0, lt=1)
    """Share of the teacher that a step leaves as it is, at first; it rises to 1. By default
    0.996, and less in runs of under 5,000 steps."""
    teacher_temperature: float = Field(0.04, ge=0.01, lt=0.1)
    """Lower gives sharper targets. One above 0.04 is reached over the first 30% of the steps."""
    prototypes: int = Field(65_536, ge=16, le=262_144)
    """Outputs of the DINO head."""
    head_width: int = Field(2048, ge=16, le=8192)
    """Width of its hidden layers."""
    global_size: int = Field(224, ge=16, le=1024)
    """Side of the two large crops of each tile, in pixels."""
    global_area: list[Share] = Field([0.12, 1.0], min_length=2, max_length=2)
    """Least and greatest share of the tile that one shows."""
    local_crops: int = Field(8, ge=0, le=32)
    """Small crops of each tile, which only the student sees."""
    local_size: int = Field(96, ge=16, le=1024)
    """Their side, in pixels."""
    local_area: list[Share] = Field([0.02, 0.12], min_length=2, max_length=2)
    """Least and greatest share of the tile that one shows."""
    colour_changes: float = Field(1.0, ge=0, le=2)
    """Strength of the changes to the crops' colours: 1 is DINO's, and 0 none."""
    tiles_per_visit: int = Field(16, ge=1, le=256)
    """Tiles read each time a slide is opened. Twice as many batches are held in memory."""
    mixed_precision: bool = True
    """Use half precision where the device has it."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the random weights, the tiles drawn, their order and their crops."""

    probe: str | None = None
    """A labelled set (a CSV or a folder for each class) on which to follow the KNN score."""
    probe_group: str | None = None
    """Its column that names each tile's slide or patient."""
    probe_negative: str | None = None
    """Its negative label; all others are then one class."""
    probe_size: int | None = Field(None, ge=16, le=1024)
    """Side that its images are resized to, in pixels; by default `global_size`."""
    probe_every: int = Field(1000, ge=1)
    """Steps between probes."""
    log_every: int = Field(50, ge=1)
    """Steps between rows of the log."""
    checkpoint_every: int = Field(500, ge=1)
    """Steps between checkpoints: the most that a kill can cost."""

    @field_validator("mpp")
    @classmethod
    def _each_once(cls, scales: list[float]) -> list[float]:
        return sorted(set(scales))

    @field_validator("global_area", "local_area")
    @classmethod
    def _least_first(cls, shares: list[float]) -> list[float]:
        if shares[0] > shares[1]:
            raise ValueError("should give the least share first")
        return shares

    @model_validator(mode="after")
    def _one_start(self) -> Self:
        if self.from_scratch and self.weights:
            raise ValueError("should have either weights or from_scratch, not both")
        return self


# They decide what is watched and how often it is saved, and so may change when a run is resumed.
WATCHING = frozenset(
    key for key in PretrainingSettings.model_fields if key.startswith("probe") or "_every" in key
)
