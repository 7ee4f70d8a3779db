"""The jobs. Sensors, the schedule and `histo run` launch the same ones; people launch training."""

import dagster as dg

from histo_platform.defs.classifiers import classifiers, tile_predictions
from histo_platform.defs.cohorts import cohort_assets
from histo_platform.defs.pretraining import pretraining_asset
from histo_platform.defs.slides import slide_assets

embed_slides = dg.define_asset_job(
    "embed_slides",
    selection=[slide_assets],
    description="Tile and embed a batch of slides.",
)

analyse_cohorts = dg.define_asset_job(
    "analyse_cohorts",
    selection=[cohort_assets],
    description="Update the clusters and every stale cohort, then publish the tables.",
    # Ahead of queued batches, so that a finished cohort does not wait for another's slides.
    run_tags={"dagster/priority": "1"},
)

train_classifier = dg.define_asset_job(
    "train_classifier",
    selection=[classifiers],
    description="Train and test a classifier. Name its sets in the Launchpad.",
)

score_tiles = dg.define_asset_job(
    "score_tiles",
    selection=[tile_predictions],
    description="Score the slides that an applied classifier has not seen.",
)


def slide_run_config(slide_ids: list[str]) -> dict[str, object]:
    return {"ops": {"embed": {"config": {"slide_ids": slide_ids}}}}


pretrain_encoder = dg.define_asset_job(
    "pretrain_encoder",
    selection=[pretraining_asset],
    description="Start or resume the run that [pretraining] describes, then publish its log.",
)
