"""The commands, and how errors become messages and exit statuses."""

import atexit
import gc
import os
import sys
from typing import Any

import click

from histo_platform import __version__
from histo_platform.cli import (
    browse,
    classifier,
    clusters,
    demo,
    encoders,
    export,
    forget,
    importing,
    init,
    maintenance,
    pretrain,
    regions,
    run,
    serve,
    sql,
    status,
)
from histo_platform.errors import HistoError, SettingsError


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except HistoError as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(2 if isinstance(error, SettingsError) else 1)
        except KeyboardInterrupt:
            click.echo("Interrupted. What was finished is kept.", err=True)
            sys.exit(130)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    commands=[
        init.init,
        demo.demo,
        encoders.encoders,
        run.run,
        serve.serve,
        status.status,
        sql.sql,
        clusters.clusters,
        browse.similar,
        browse.show,
        export.export,
        importing.import_,
        regions.regions,
        classifier.classifier,
        pretrain.pretrain,
        maintenance.doctor,
        maintenance.gc,
        forget.forget,
    ],
)
@click.version_option(__version__, prog_name="histo")
def main() -> None:
    """From whole-slide images to embeddings, clusters and survival models.

    Exit status: 0 done; 1 done, but some input failed; 2 wrong usage or settings.
    """
    # Imports and plans make many objects and little garbage. With Python's defaults, searching
    # them for cycles takes a tenth of a short run.
    gc.set_threshold(100_000)
    # After it is loaded, each copy of OpenBLAS would keep every other core busy for 0.1 s.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    # Python would search them all once more as it exits. Triton reports a leak if it does not.
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())
