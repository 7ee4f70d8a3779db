"""The study's own Dagster instance, which `histo run` and `histo serve` share."""

import importlib.util
from pathlib import Path
from typing import Any

import yaml

from histo_platform.errors import SettingsError
from histo_platform.store.files import write_bytes
from histo_platform.store.study import Study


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
        config["storage"] = {"postgres": {"postgres_url": url}}
    file, text = study.storage / "dagster" / "dagster.yaml", yaml.safe_dump(config).encode()
    if not file.exists() or file.read_bytes() != text:
        write_bytes(file, text)
    return file.parent
