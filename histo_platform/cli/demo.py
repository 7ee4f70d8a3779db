"""`histo demo`."""

import shlex
import shutil
import sys
from pathlib import Path

import click

from histo_platform.cli.options import say
from histo_platform.errors import SettingsError


@click.command()
@click.argument(
    "folder",
    metavar="[DIR]",
    default="histo-demo",
    type=click.Path(file_okay=False, path_type=Path),
)
@click.option("--patients", type=click.IntRange(1, 10_000), default=160, show_default=True)
@click.option("--no-run", is_flag=True, help="Only draw the slides and write the clinical table.")
def demo(folder: Path, patients: int, no_run: bool) -> None:
    """Generate a synthetic study, run it, and say where to look."""
    from histo_platform.cli.updating import run_study
    from histo_platform.demo.cohort import COHORT, SETTINGS, write_cohort
    from histo_platform.store.study import open_study
    from histo_platform.upkeep.creating import create_study

    is_empty = not any(folder.glob("[!.]*"))
    study = create_study(folder, SETTINGS) if is_empty else None
    if not study and (folder / "histo.toml").exists():
        study = open_study(folder)
    if not study or not study.settings.cohort(COHORT).synthetic:
        raise SettingsError(f"{folder} holds other files. Give the demo a folder of its own.")
    if not (study.cohort_folder(COHORT) / "clinical.csv").exists():
        say(f"Drawing {patients} synthetic slides, with a planted survival signal...")
        write_cohort(study.cohort_folder(COHORT), patients)
    if no_run:
        return
    stdout = sys.stdout
    status = run_study(study)

    histo = "histo" if shutil.which("histo") else shlex.quote(sys.argv[0])
    where = f"--study {shlex.quote(str(folder))}"
    query = "SELECT baseline, c_baseline, c_augmented, p_value FROM survival_summary"
    click.echo(
        "\nThese slides and patients are synthetic: the result shows the method, not biology.\n"
        "Next:\n"
        f'  {histo} sql {where} "{query}"\n'
        f"  {histo} serve {where}    # the Dagster UI\n"
        f"  {histo} init my-study    # for your own slides",
        file=stdout,
    )
    sys.exit(status)
