"""Running the jobs in this process, on the study's own instance, so that they show in the UI."""

import uuid
import warnings
from pathlib import Path

import dagster as dg

from histo_platform.defs.agreement import Agreement
from histo_platform.defs.build import standalone_definitions
from histo_platform.defs.history import prune_daily
from histo_platform.defs.instance import dagster_home, open_home
from histo_platform.defs.jobs import ANALYSE, EMBED, SCORE, slide_requests
from histo_platform.defs.location import Location
from histo_platform.defs.outputs import InputFailure
from histo_platform.defs.recording import record_study, register_partitions
from histo_platform.defs.runs import fail_abandoned_runs, run_lock
from histo_platform.defs.session import Session
from histo_platform.ingest.embed import Workload
from histo_platform.ingest.planned_slide import cohort_key
from histo_platform.settings.analysis import MAIN

_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


class Launcher:
    """Runs one study's jobs. The caller holds the writer's lock."""

    def __init__(self, session: Session, errors: list[str]) -> None:
        """Failures of the user's own assets are added to `errors`."""
        self._session, self._study = session, session.plans[MAIN].study
        self._location = Location(self._study.root, is_standalone=True, session=session)
        self._defs = standalone_definitions(self._location)
        self.instance = open_home(dagster_home(self._study))
        self._errors = errors
        fail_abandoned_runs(self.instance, self._location, self._study)
        self._agreement = session.agreement = Agreement(self.instance, self._study, is_writer=True)
        prune_daily(self.instance, self._study)

    def embed(self, work: Workload) -> None:
        """Run `embed_slides` on a workload, batch by batch."""
        register_partitions(self.instance, self._location, self._session.plans)
        for request in slide_requests(
            self.instance, self._location, list(work.slides), work.analyses
        ):
            self._execute(EMBED, request)

    def analyse(self, cohorts: list[str]) -> None:
        """Run `analyse_cohorts` for each cohort. The first run brings them all up to date."""
        register_partitions(self.instance, self._location, self._session.plans)
        for name in cohorts:
            if name not in self._session.plans[MAIN].cohort_names and self._session.is_updated:
                continue  # It was removed.
            self._execute(ANALYSE, dg.RunRequest(tags={"dagster/partition": cohort_key(name)}))

    def score(self) -> None:
        """Run `score_tiles`."""
        self._execute(SCORE, dg.RunRequest())

    def record(self) -> None:
        """Record what was changed outside a run."""
        self._agreement.end()
        record_study(self.instance, self._location, self._session.plans)

    def _execute(self, name: str, request: dg.RunRequest) -> None:
        job, run_id = self._defs.resolve_job_def(name), str(uuid.uuid4())
        lock, tags = run_lock(self._study, run_id), {**request.tags, **self._location.tags}
        succeeded = False
        try:
            with lock, warnings.catch_warnings():
                # Dagster cannot tidy its own event loop while a notebook's is running.
                warnings.filterwarnings("ignore", "coroutine 'BaseEventLoop.shutdown_asyncgens'")
                succeeded = job.execute_in_process(
                    {**request.run_config, **_QUIET}, self.instance, run_id=run_id, tags=tags
                ).success
        except InputFailure:
            pass
        except dg.DagsterExecutionInterruptedError:
            raise KeyboardInterrupt from None
        except Exception as error:
            failures = self.instance.all_logs(run_id, of_type=dg.DagsterEventType.STEP_FAILURE)
            if not failures or failures[0].step_key in ("embed", "analyse"):
                raise
            self._errors.append(f"Your asset {failures[0].step_key} failed: {error!r}")
        finally:
            if not succeeded:
                self._agreement.end()
            Path(lock.lock_file).unlink(missing_ok=True)
