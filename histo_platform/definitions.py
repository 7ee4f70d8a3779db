"""Dagster's entry point. The study is `$HISTO_STUDY`, else the current folder."""

import dagster as dg

from histo_platform.defs.automation import automation
from histo_platform.defs.cohorts import cohort_assets
from histo_platform.defs.jobs import analyse_cohorts, embed_slides
from histo_platform.defs.scope import scope_resource
from histo_platform.defs.slides import slide_assets

sensors, schedules = automation()

defs = dg.Definitions(
    assets=[slide_assets, cohort_assets],
    jobs=[embed_slides, analyse_cohorts],
    sensors=sensors,
    schedules=schedules,
    resources={"scope": scope_resource},
    # A process for each step would cost more than most steps do.
    executor=dg.in_process_executor,
)
