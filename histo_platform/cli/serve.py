"""`histo serve`."""

from __future__ import annotations

import os
import socket
import sys
from typing import TYPE_CHECKING

import click

from histo_platform.cli.options import say, study_option
from histo_platform.errors import SettingsError

if TYPE_CHECKING:
    from histo_platform.store.study import Study

# Dagster's UI has no login, so it is never offered to other machines.
_LOOPBACK = "127.0.0.1"


@click.command()
@study_option
@click.option("--port", type=click.IntRange(1, 65535), default=3000, show_default=True)
def serve(study: Study, port: int) -> None:
    """Start the Dagster UI, with the sensors and the schedule."""
    from filelock import FileLock, Timeout

    from histo_platform.defs.instance import dagster_home

    home = dagster_home(study)
    try:
        with FileLock(home / "serve.lock", blocking=False):
            _check_port(port)
            say(f"Serving {study.root} at http://{_LOOPBACK}:{port}. Ctrl-C stops it.")
            sys.exit(_run_dagster(study, str(home), port))
    except Timeout:
        raise SettingsError(f"{study.root} is being served already. Stop that one first.") from None


def _check_port(port: int) -> None:
    try:
        socket.create_server((_LOOPBACK, port)).close()
    except OSError as error:
        raise SettingsError(f"Port {port} is not free ({error}). Use --port.") from None


def _run_dagster(study: Study, home: str, port: int) -> int:
    import signal
    import subprocess

    # Dagster stops, with its children, when this pipe closes: also after `kill -9`.
    watched, held = os.pipe()
    command = [
        *(sys.executable, "-P", "-W", "ignore", "-m", "dagster", "dev"),
        *("--module-name", "histo_platform.definitions", "--working-directory", home),
        *("--host", _LOOPBACK, "--port", str(port), "--log-level", "warning"),
        *("--shutdown-pipe", str(watched)),
    ]
    environment = os.environ | {"DAGSTER_HOME": home, "HISTO_STUDY": str(study.root)}
    dagster = subprocess.Popen(
        command, env=environment, cwd=home, pass_fds=[watched], start_new_session=True
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return dagster.wait()
    except KeyboardInterrupt:
        say("Stopping...")
        os.close(held)
        dagster.wait()
        return 0
