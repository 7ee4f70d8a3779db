"""Runs whose process was killed. Dagster leaves them started, which would block the queue."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import dagster as dg
from filelock import FileLock, Timeout

from histo_platform.store.study import Study

UNDER_WAY = [
    dg.DagsterRunStatus.NOT_STARTED,
    dg.DagsterRunStatus.STARTING,
    dg.DagsterRunStatus.STARTED,
    dg.DagsterRunStatus.CANCELING,
]
_START_UP_SECONDS = 60


@contextmanager
def alive(study: Study, run_id: str) -> Iterator[None]:
    """Hold a lock that the system releases however the process ends."""
    with FileLock(_lock_file(study, run_id)):
        try:
            yield
        finally:
            _lock_file(study, run_id).unlink(missing_ok=True)


def fail_abandoned_runs(instance: dg.DagsterInstance, study: Study) -> None:
    for record in instance.get_run_records(dg.RunsFilter(statuses=UNDER_WAY)):
        run = record.dagster_run
        if _is_abandoned(instance, study, record):
            instance.report_run_failed(run, "Its process is gone. What it had committed is kept.")
            _lock_file(study, run.run_id).unlink(missing_ok=True)


def _is_abandoned(instance: dg.DagsterInstance, study: Study, record: dg.RunRecord) -> bool:
    run_id = record.dagster_run.run_id
    if _lock_file(study, run_id).exists():
        try:
            with FileLock(_lock_file(study, run_id), blocking=False):
                return True
        except Timeout:
            return False
    if not Path(instance.root_directory).is_relative_to(study.storage):
        return False  # The instance is shared, and the run may be another project's.
    last = instance.get_records_for_run(run_id, limit=1, ascending=False).records
    times = [record.update_timestamp.timestamp(), *(event.timestamp for event in last)]
    return time.time() - max(times) > _START_UP_SECONDS


def _lock_file(study: Study, run_id: str) -> Path:
    return study.storage / "running" / f"{run_id}.lock"
