"""`histo clusters`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import click

from histo_platform.cli.options import say_waiting, study_option

if TYPE_CHECKING:
    from histo_platform.store.study import Study


@click.group()
def clusters() -> None:
    """Freeze or refit the study's clusters."""


@clusters.command()
@study_option
def freeze(study: Study) -> None:
    """Keep the clusters as they are, however the study grows."""
    from histo_platform.cli.updating import republish
    from histo_platform.pipeline import cluster_model
    from histo_platform.pipeline.plan import make_plan

    with study.writing(say_waiting):
        model = cluster_model.freeze(make_plan(study))
        republish(study)
    click.echo(f"The {model.k} clusters are frozen. Only `histo clusters refit` changes them.")


@clusters.command()
@study_option
def refit(study: Study) -> None:
    """Fit the clusters anew on today's slides and settings. This renumbers them."""
    from histo_platform.cli.updating import update_study
    from histo_platform.pipeline.cluster_model import request_refit

    with study.writing(say_waiting):
        request_refit(study)
        status = update_study(study)
    sys.exit(status)
