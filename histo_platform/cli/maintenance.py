"""`histo doctor` and `histo gc`."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from dataclasses import astuple
from typing import TYPE_CHECKING

import click

from histo_platform.cli.options import format_option, say, study_option, whole_study_option, writing
from histo_platform.cli.rows import print_rows

if TYPE_CHECKING:
    from histo_platform.store.study import Study


@click.command()
@study_option
@format_option
def doctor(study: Study, style: str) -> None:
    """Check the devices, weights, disk and folders, and time the encoder."""
    from histo_platform.encoders.quick_import import import_timm

    import_timm()
    from histo_platform.upkeep.diagnosis import diagnose

    findings = diagnose(study)
    print_rows(("check", "status", "detail"), map(astuple, findings), style)
    sys.exit(any(finding.status == "problem" for finding in findings))


@click.command()
@whole_study_option
@click.option("--dry-run", is_flag=True, help="Only say what would be freed.")
@format_option
def gc(study: Study, dry_run: bool, style: str) -> None:
    """Free the files of earlier settings and of removed slides, and Dagster's old history."""
    from histo_platform.ingest.shards import without_shards
    from histo_platform.upkeep.cleanup import collect_garbage
    from histo_platform.wording import counted

    with writing(study), nullcontext() if dry_run else without_shards(study):
        freed = collect_garbage(study, dry_run)
        print_rows(("kind", "items", "megabytes"), map(astuple, freed), style)
        if not dry_run and (study.storage / "dagster").exists():
            from histo_platform.defs.history import prune_now

            if n_runs := prune_now(study):
                say(f"Deleted {counted(n_runs, 'old run')} from Dagster's history.")
