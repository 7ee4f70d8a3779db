"""Dagster's entry point. The study is `$HISTO_STUDY`, else the current folder."""

import dagster as dg

from histo_platform.defs.automation import automation
from histo_platform.defs.classifiers import classifiers, tile_predictions
from histo_platform.defs.cohorts import cohort_assets
from histo_platform.defs.jobs import (
    analyse_cohorts,
    embed_slides,
    pretrain_encoder,
    score_tiles,
    train_classifier,
)
from histo_platform.defs.pretraining import pretraining_asset
from histo_platform.defs.scope import scope_resource
from histo_platform.defs.slides import slide_assets

sensors, schedules = automation()

defs = dg.Definitions(
    assets=[slide_assets, cohort_assets, classifiers, tile_predictions, pretraining_asset],
    jobs=[embed_slides, analyse_cohorts, train_classifier, score_tiles, pretrain_encoder],
    sensors=sensors,
    schedules=schedules,
    resources={"scope": scope_resource},
    # A process for each step would cost more than most steps do.
    executor=dg.in_process_executor,
)
