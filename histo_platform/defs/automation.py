"""The sensors and the schedule. A tick only lists files and reads records."""

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import dagster as dg

from histo_platform.defs.agreement import Agreement
from histo_platform.defs.backfills import pass_backfills
from histo_platform.defs.jobs import ANALYSE, EMBED, SCORE, slide_requests
from histo_platform.defs.location import Location
from histo_platform.defs.recording import find_differences, record_study, register_partitions
from histo_platform.defs.runs import UNDER_WAY, fail_abandoned_runs
from histo_platform.defs.states import State, study_states
from histo_platform.errors import HistoError
from histo_platform.ingest.arrivals import unsettled
from histo_platform.ingest.embed import workloads
from histo_platform.ingest.plan import Plan, make_plans, stale_cohort_names
from histo_platform.ingest.planned_slide import cohort_key
from histo_platform.ingest.scorings import current_scorings, unscored
from histo_platform.settings.analysis import MAIN
from histo_platform.steps.clusters.fitting import check_frozen
from histo_platform.store.files import digest

Decision = dg.SkipReason | dg.RunRequest | list[dg.RunRequest]

_LONGEST_PAUSE_SECONDS = 3600
_MOST_RECORDED = 1500
"""States in one tick, which must end within a minute."""


@dataclass(frozen=True)
class _Tick:
    context: dg.SensorEvaluationContext
    location: Location
    plans: dict[str, Plan]

    @property
    def main(self) -> Plan:
        return self.plans[MAIN]

    def is_busy(self, job: str) -> bool:
        """Whether a run of one of this study's jobs is queued or under way."""
        runs = dg.RunsFilter(
            job_name=self.location.named(job),
            statuses=[dg.DagsterRunStatus.QUEUED, *UNDER_WAY],
            tags=self.location.tags,
        )
        return bool(self.context.instance.get_run_records(runs, limit=1))

    def pause(self, *work: object) -> dg.SkipReason | None:
        """The same work, asked for again, has failed: wait twice as long before each attempt."""
        settings = self.main.study.settings
        name = digest(work, settings.model_dump())
        last, attempts, asked_at = json.loads(self.context.cursor or "[null, 0, 0]")
        attempts = attempts if last == name else 0
        tick_seconds = min(30, settings.arrivals.settle_seconds)
        wait = min(_LONGEST_PAUSE_SECONDS, tick_seconds * (2 ** min(attempts, 12) - 1))
        if (left := asked_at + wait - time.time()) > 0:
            return dg.SkipReason(
                f"The last {attempts} runs failed; the next starts in {left:.0f} s."
            )
        self.context.update_cursor(json.dumps([name, attempts + 1, time.time()]))
        return None


def automation(
    location: Location, jobs: Mapping[str, Any]
) -> tuple[list[dg.SensorDefinition], dg.ScheduleDefinition]:
    """Build the sensors and the schedule, which launch the jobs of `update_jobs`."""
    arrivals, status = location.loaded.settings.arrivals, dg.DefaultScheduleStatus
    decisions = {EMBED: new_slides, ANALYSE: changed_cohorts, SCORE: unscored_slides}
    schedule = dg.ScheduleDefinition(
        name=location.named("scheduled_load"),
        job=jobs[EMBED],
        cron_schedule=arrivals.cron or "0 2 * * *",
        execution_timezone=arrivals.timezone,
        default_status=status.RUNNING if arrivals.cron else status.STOPPED,
        description="Embed whatever has arrived, and retry slides whose failure may be transient.",
    )
    return [_sensor(location, decide, jobs[job]) for job, decide in decisions.items()], schedule


def new_slides(tick: _Tick) -> Decision:
    """Embed new and changed slides once their files have stopped changing."""
    changing, is_watching = unsettled(tick.plans), tick.main.study.settings.arrivals.watch
    if tick.is_busy(EMBED):
        return dg.SkipReason("Slides are being embedded.")
    plans = list(tick.plans.values())
    due = workloads(
        plans, lambda slide: is_watching and slide.stale and slide.slide_id not in changing
    )
    if not due:
        waiting = len({slide.slide_id for plan in plans for slide in plan.slides if slide.stale})
        until = "to stop changing" if is_watching else "for the schedule"
        return dg.SkipReason(f"{waiting:,} slides wait {until}." if waiting else "No new slides.")
    files = [(s.slide_id, s.found and s.found.mtime_ns) for work in due for s in work.files]
    return tick.pause(files, [plan.space for plan in plans]) or [
        request
        for work in due
        for request in slide_requests(
            tick.context.instance, tick.location, list(work.slides), work.analyses
        )
    ]


def changed_cohorts(tick: _Tick) -> Decision:
    """Update clusters, fractions, survival models and the tables when their inputs change, and
    record in Dagster whatever was changed outside it.
    """
    if tick.is_busy(ANALYSE):
        return dg.SkipReason("Cohorts are being analysed.")
    states = list(study_states(tick.location, tick.plans))
    recorded = _record(tick, states)
    changing, due = unsettled(tick.plans), stale_cohort_names(tick.plans)
    if not any(plan.needs_publishing() for plan in tick.plans.values()):
        failed = {state.key for state in states if state.status == "failed"}
        pass_backfills(tick.context.instance, {state.key for state in states} - failed)
        also = f" Recorded {recorded:,} changes that were made outside a run." * bool(recorded)
        return dg.SkipReason(f"The tables are up to date.{also}")
    if changing.intersection(due):
        return dg.SkipReason("Waiting for a clinical table to stop changing.")
    pending = {c.name for plan in tick.plans.values() for c in plan.cohorts if c.pending}
    ready = [name for name in due if name not in pending] if tick.is_busy(EMBED) else due
    if due and not ready:
        return dg.SkipReason("Waiting for slides to be embedded.")
    number = (tick.main.published or {}).get("number")
    inputs = [(p.shared_id, [cohort.inputs for cohort in p.cohorts]) for p in tick.plans.values()]
    requests = [dg.RunRequest(partition_key=cohort_key(name)) for name in ready]
    # With no cohort to name, as when one was removed, the clusters alone publish the tables.
    clusters = tick.location.key(tick.main.study, "clusters")
    publish_only = dg.RunRequest(asset_selection=[clusters], asset_check_keys=[])
    return tick.pause(number, inputs) or requests or publish_only


def unscored_slides(tick: _Tick) -> Decision:
    """Score newly embedded slides with the classifiers that `histo classifier predict` applied."""
    if not (due := unscored(tick.main)):
        errors = current_scorings(tick.main.study, tick.main.space)[1]
        return dg.SkipReason(" ".join(errors) or "No slide waits for a classifier.")
    # Scoring holds the lock for long, so the others go first.
    if any(map(tick.is_busy, (EMBED, ANALYSE, SCORE))):
        return dg.SkipReason("Waiting for another run.")
    work = [(scoring.id, [slide.slide_id for slide in slides]) for scoring, slides in due]
    return tick.pause(work) or dg.RunRequest()


def _sensor(
    location: Location, decide: Callable[[_Tick], Decision], job: Any
) -> dg.SensorDefinition:
    def evaluate(context: dg.SensorEvaluationContext) -> Decision:
        try:
            study = location.open()
            fail_abandoned_runs(context.instance, location, study)
            plans = make_plans(study, verify=decide is changed_cohorts)
            for plan in plans.values():
                check_frozen(plan)
        except HistoError as error:  # A failed tick is red in the UI, and a skipped one looks idle.
            raise dg.Failure(str(error)) from None
        register_partitions(context.instance, location, plans)
        return decide(_Tick(context, location, plans))

    return dg.SensorDefinition(
        name=location.named(decide.__name__),
        description=" ".join((decide.__doc__ or "").split()),
        evaluation_fn=evaluate,
        target=job,
        minimum_interval_seconds=min(30, location.loaded.settings.arrivals.settle_seconds),
        default_status=dg.DefaultSensorStatus.RUNNING,
    )


def _record(tick: _Tick, states: list[State]) -> int:
    """Correct Dagster's record, unless a run is writing. The lock is taken only if need be."""
    instance, location, study = tick.context.instance, tick.location, tick.main.study
    agreement = Agreement(instance, study, is_writer=False) if location.is_standalone else None
    if not find_differences(
        instance, location, agreement.doubtful(states) if agreement else states
    ):
        if agreement:
            agreement.store()
        return 0

    def give_up() -> None:
        raise BlockingIOError

    try:
        with study.writing(on_wait=give_up):
            return record_study(instance, location, make_plans(study), _MOST_RECORDED)
    except BlockingIOError:
        return 0
