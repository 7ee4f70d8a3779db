"""`histo export`, `histo import` and `histo regions`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from histo_platform.cli.options import format_option, say, study_option, writing
from histo_platform.cli.rows import print_rows
from histo_platform.errors import storage_error
from histo_platform.wording import printable

if TYPE_CHECKING:
    from histo_platform.exchange.layouts import Layout
    from histo_platform.exchange.outcome import Outcome
    from histo_platform.exchange.published import Published
    from histo_platform.store.study import Study

Command = Callable[..., None]


def _export_options(command: Command) -> Command:
    folder = click.Path(file_okay=False, path_type=Path)
    out = click.option("--out", required=True, metavar="DIR", type=folder, help="Where to write.")
    cohorts = click.option(
        "--cohort", "cohorts", multiple=True, metavar="NAME", help="Only this one; may be repeated."
    )
    return study_option(out(cohorts(format_option(command))))


def _import_options(command: Command) -> Command:
    folder = click.Path(exists=True, file_okay=False, path_type=Path)
    for option in (
        format_option,
        click.option("--replace", is_flag=True, help="Also for slides that have embeddings."),
        click.option("--encoder", metavar="NAME", help="For files that do not name theirs."),
        click.option("--cohort", required=True, metavar="NAME", help="Made if it is new."),
        study_option,
        click.argument("folder", metavar="DIR", type=folder),
    ):
        command = option(command)
    return command


_overwrite_option = click.option("--overwrite", is_flag=True, help="Replace what is there already.")


@click.group()
def export() -> None:
    """Write clusters, embeddings or tiles for other tools."""


@export.command()
@_export_options
@click.option(
    "--by",
    type=click.Choice(["cluster", "label"]),
    default="cluster",
    show_default=True,
    help="What each outline holds.",
)
@_overwrite_option
def qupath(by: str, overwrite: bool, **options: Any) -> None:
    """Outlines of clusters and labels, as a GeoJSON file for each slide."""
    from histo_platform.exchange.qupath import export_qupath

    _export(
        lambda published, out: export_qupath(published, out, by == "label", overwrite), **options
    )


@export.command("h5")
@_export_options
@_overwrite_option
def h5_out(overwrite: bool, **options: Any) -> None:
    """Embeddings in TRIDENT's layout, as an .h5 file for each slide."""
    from histo_platform.exchange.trident import export_h5

    _export(lambda published, out: export_h5(published, out, overwrite), **options)


@export.command()
@_export_options
@click.option(
    "--labels",
    type=click.Choice(["clusters", "annotations"]),
    default="clusters",
    show_default=True,
    help="Where a tile's label comes from.",
)
@click.option(
    "--per-label", type=click.IntRange(min=1), metavar="N", help="At most N tiles, at random."
)
def tiles(labels: str, per_label: int | None, **options: Any) -> None:
    """Labelled tiles, as a folder of images for each label."""
    from histo_platform.exchange.image_folders import export_tiles

    annotated = labels == "annotations"
    _export(lambda published, out: export_tiles(published, out, annotated, per_label), **options)


@click.group("import")
def import_() -> None:
    """Take embeddings that another tool made."""


@import_.command("h5")
@_import_options
@click.option(
    "--tile-size",
    type=click.IntRange(1, 100_000),
    metavar="PX",
    help="A tile's side in level-0 pixels, for files that do not state it.",
)
def h5_in(**options: Any) -> None:
    """TRIDENT's or CLAM's .h5 files, one for each slide."""
    from histo_platform.exchange.layouts import H5

    _import(H5, **options)


@import_.command()
@_import_options
def histoencoder(**options: Any) -> None:
    """HistoEncoder's folders, each with a features.parquet."""
    from histo_platform.exchange.layouts import HISTOENCODER

    _import(HISTOENCODER, **options)


@import_.command("remove")
@click.argument("slides", metavar="[SLIDE]...", nargs=-1)
@study_option
@click.option("--cohort", required=True, metavar="NAME", help="The cohort that holds them.")
def remove_imported(study: Study, cohort: str, slides: tuple[str, ...]) -> None:
    """Drop these imported slides from the study, or all of a cohort's."""
    from histo_platform.cli.updating import republish
    from histo_platform.exchange.importing import remove_imports

    with writing(study):
        count = remove_imports(study, cohort, slides)
        republish(study)
    click.echo(f"Imported slides dropped: {count:,}. The files that they came from are untouched.")


@click.group()
def regions() -> None:
    """Embed given regions, such as transcriptomics spots."""


@regions.command()
@click.argument("table", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@study_option
@click.option("--name", metavar="NAME", help="Their region_set.  [default: the table's stem]")
@click.option("--cohort", metavar="NAME", help="Look for the slides in this cohort alone.")
@click.option("--centres", is_flag=True, help="x and y are centres, not top left corners.")
@_overwrite_option
@format_option
def embed(study: Study, table: Path, name: str | None, style: str, **options: Any) -> None:
    """Embed the squares of a TABLE of slide, x, y and size into region_embeddings."""
    from histo_platform.cli.updating import republish
    from histo_platform.exchange.regions import embed_regions

    with writing(study):
        outcomes = _gather(embed_regions(study, table, name or table.stem, **options))
        republish(study)
    _finish(outcomes, style, counted="regions")


@regions.command("remove")
@click.argument("name")
@study_option
def remove_region_set(study: Study, name: str) -> None:
    """Drop the regions that were embedded under NAME."""
    from histo_platform.cli.updating import republish
    from histo_platform.exchange.regions import remove_regions

    with writing(study):
        remove_regions(study, name)
        republish(study)


def _export(
    write: Callable[[Published, Path], Iterable[Outcome]],
    study: Study,
    out: Path,
    cohorts: tuple[str, ...],
    style: str,
) -> None:
    from histo_platform.exchange.published import read_published

    with writing(study):
        published = read_published(study, cohorts)
    if pending := sum(len(cohort.pending) for cohort in published.plan.cohorts):
        say(f"Slides that are left out until `histo run` embeds them: {pending:,}.")
    with storage_error(out):
        outcomes = _gather(write(published, out))
    _finish(outcomes, style)


def _import(layout: Layout, study: Study, style: str, **stated: Any) -> None:
    from histo_platform.cli.summary import print_summary
    from histo_platform.cli.updating import republish
    from histo_platform.exchange.importing import Request, import_embeddings
    from histo_platform.pipeline.plan import make_plan
    from histo_platform.store.study import open_study

    with writing(study):
        outcomes = _gather(import_embeddings(study, Request(layout, **stated), say))
        study = open_study(study.root)
        republish(study)
    if style == "table":
        print_summary(make_plan(study), style)
        click.echo()
    _finish(outcomes, style)


def _gather(outcomes: Iterable[Outcome]) -> list[Outcome]:
    gathered = []
    for outcome in outcomes:
        gathered.append(outcome)
        if sys.stderr.isatty():
            click.echo(f"\r{len(gathered):,} done", err=True, nl=False)
    if sys.stderr.isatty():
        click.echo("\r\x1b[K", err=True, nl=False)
    return gathered


def _finish(outcomes: list[Outcome], style: str, counted: str = "tiles") -> None:
    """A table has a row for each status, then the reasons; CSV and JSON a row for each slide."""
    if style == "table":
        groups: dict[str, list[int]] = {o.status: [] for o in outcomes}
        for outcome in outcomes:
            groups[outcome.status].append(outcome.n_tiles)
        print_rows(
            ("status", "slides", counted), [(s, len(n), sum(n)) for s, n in groups.items()], style
        )
        for outcome in outcomes:
            if outcome.reason:
                click.echo(printable(f"{outcome.status.title()}: {outcome.file}: {outcome.reason}"))
    else:
        print_rows(("file", "status", counted, "reason"), map(astuple, outcomes), style)
    sys.exit(any(outcome.reason for outcome in outcomes))
