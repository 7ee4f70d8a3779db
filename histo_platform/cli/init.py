"""`histo init`."""

import shlex
from pathlib import Path

import click

from histo_platform.errors import SettingsError
from histo_platform.wording import printable


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--encoder", metavar="NAME", help="The encoder; see `histo encoders`.  [default: prostate-s]"
)
@click.option(
    "--preset",
    type=click.Choice(["paper"]),
    help="The paper's survival set-up: prostate-m, 512 px, 25% overlap, 32 clusters.",
)
@click.option(
    "--model",
    metavar="FILE",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A file from `histo export model`, with which every cohort is scored.",
)
def init(folder: Path, encoder: str | None, preset: str | None, model: Path | None) -> None:
    """Make a study, with a commented histo.toml."""
    from histo_platform.settings.template import PRESETS
    from histo_platform.upkeep.creating import create_receiving_study, create_study

    chosen = dict(PRESETS[preset]) if preset else {}
    if encoder:
        _check_encoder(encoder)
        chosen["encoder"] = {"name": encoder}
    steps = []
    if model and chosen:
        raise click.UsageError(
            "A model file brings its own settings. Leave out --encoder and --preset."
        )
    if model:
        from histo_platform.exchange.model_summary import describe_model

        file, missing = create_receiving_study(folder, model)
        click.echo("\n".join(map(printable, describe_model(file))))
        steps = [printable(f"  put the sender's weights file at {path}") + "\n" for path in missing]
    else:
        create_study(folder, chosen)
    click.echo(
        f"Made the study {folder}. Next:\n{''.join(steps)}"
        f"  put slides in {folder / 'cohorts' / '<cohort>' / 'slides'}\n"
        f"  put outcomes, if you have them, in {folder / 'cohorts' / '<cohort>' / 'clinical.csv'}\n"
        f"  histo run --study {shlex.quote(str(folder))}"
    )


def _check_encoder(name: str) -> None:
    from histo_platform.model_zoo.entry import HUB_PREFIX
    from histo_platform.model_zoo.registry import find_entry, unknown_encoder

    if not find_entry(name) and not name.startswith(HUB_PREFIX):
        from histo_platform.encoders.quick_import import import_timm

        if not import_timm().is_model(name):
            raise SettingsError(
                f"{unknown_encoder(name)} For another tool's embeddings, leave --encoder out: "
                "`histo import` names it."
            )
