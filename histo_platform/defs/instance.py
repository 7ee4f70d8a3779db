"""The study's own Dagster instance, which `histo run` and `histo serve` share."""

import importlib.util
from pathlib import Path
from typing import Any

import dagster as dg
import yaml

from histo_platform.errors import SettingsError
from histo_platform.store.files import new_folder, write_bytes
from histo_platform.store.study import Study

_CONFIG = "dagster.yaml"


def dagster_home(study: Study) -> Path:
    """The instance's folder, with a `dagster.yaml` that follows the study's settings."""
    config: dict[str, Any] = {
        "telemetry": {"enabled": False},
        "nux": {"enabled": False},
        # One run already uses every device, and a study has one writer.
        "concurrency": {"runs": {"max_concurrent_runs": 1}},
        "retention": {kind: {"purge_after_days": 7} for kind in ("sensor", "schedule")},
        "python_logs": {"managed_python_loggers": ["histo_platform"], "python_log_level": "INFO"},
        # Capturing the output would take the terminal away from the progress bar.
        "compute_logs": {
            "module": "dagster._core.storage.noop_compute_log_manager",
            "class": "NoOpComputeLogManager",
        },
    }
    if url := study.settings.dagster.postgres_url:
        if not importlib.util.find_spec("dagster_postgres"):
            raise SettingsError(
                "[dagster] postgres_url needs dagster-postgres: in the project's folder, "
                "pip install '.[postgres]'"
            )
        # The driver that dagster-postgres installs, which is no longer SQLAlchemy's default.
        url = url.replace("postgresql://", "postgresql+psycopg2://", 1)
        _check_postgres(url)
        config["storage"] = {"postgres": {"postgres_url": url}}
    home, text = study.storage / "dagster", yaml.safe_dump(config).encode()
    if not home.exists():
        # Made aside, because Dagster cannot open databases whose creation was cut short.
        with new_folder(home) as unfinished:
            (unfinished / _CONFIG).write_bytes(text)
            open_home(unfinished).dispose()
    elif (home / _CONFIG).read_bytes() != text:
        write_bytes(home / _CONFIG, text)
    return home


def _check_postgres(url: str) -> None:
    """Dagster would retry for a while, and then show the address with its password."""
    import sqlalchemy

    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    try:
        engine.connect().close()
    except sqlalchemy.exc.DBAPIError as error:
        raise SettingsError(
            f"[dagster] postgres_url: cannot connect to {engine.url}: {str(error.orig).strip()} "
            "Start the server, or mend the address."
        ) from None


def open_home(home: Path) -> dg.DagsterInstance:
    return dg.DagsterInstance.from_config(str(home))
