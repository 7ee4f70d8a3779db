"""Bringing a whole study up to date. With nothing to do, Dagster is not even imported."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from histo_platform.defs.session import Session
from histo_platform.errors import EncoderError, storage_error
from histo_platform.ingest.embed import Workload, for_each_workload, start_workers, workloads
from histo_platform.ingest.plan import Plan, make_plans, stale_cohort_names
from histo_platform.ingest.scorings import unscored
from histo_platform.ingest.workers.local import early_process
from histo_platform.settings.analysis import MAIN
from histo_platform.steps.clusters.fitting import check_frozen
from histo_platform.store.files import read_cached_json, write_json
from histo_platform.store.search_index import update_index
from histo_platform.store.snapshots import snapshots
from histo_platform.store.study import Study

if TYPE_CHECKING:
    from histo_platform.defs.launch import Launcher
    from histo_platform.ingest.predicting import Scored


class Observer:
    """Is told how an update goes. This one shows nothing."""

    def say(self, text: str) -> None:
        """Show a line of progress."""

    @contextmanager
    def embedding(self, work: Workload, session: Session) -> Iterator[None]:
        """Surround a workload. Set the session's callbacks here to follow it."""
        yield

    @contextmanager
    def scoring(self, session: Session) -> Iterator[None]:
        """Surround the scoring of slides with the applied classifiers."""
        yield

    def finished(self, updated: Updated) -> None:
        """Show how the update ended."""


@dataclass(frozen=True)
class Updated:
    plans: dict[str, Plan]
    """As they are afterwards, by analysis."""
    errors: list[str] = field(default_factory=list)
    """Those that the plans do not tell of: of the user's own assets, or of another encoder."""
    scored: list[Scored] = field(default_factory=list)


def update_study(
    study: Study,
    observer: Observer,
    retry: str = "transient",
    confirmed_removals: tuple[str, ...] = (),
    only_scoring: bool = False,
) -> Updated:
    """Embed, analyse, score and publish whatever is stale, in every analysis."""

    def say_waiting() -> None:
        observer.say("Waiting for another run on this study to finish...")

    with storage_error(study.root), study.writing(say_waiting), ExitStack() as stack:
        if not (only_scoring or study.settings.compute.ray_address) and _may_have_new_slides(study):
            stack.enter_context(early_process())
        session = Session(make_plans(study, confirmed_removals, verify=True), retry)
        for plan in session.plans.values():
            check_frozen(plan)
        update = _Update(session, observer, stack, lambda: make_plans(study, confirmed_removals))
        due = workloads(list(session.plans.values()), lambda s: not only_scoring and s.work(retry))
        try:
            update.run(due)
        except (KeyboardInterrupt, EncoderError):
            observer.say("Publishing the tables...")
            from histo_platform.steps.publishing.refresh import refresh

            refresh(study)
            raise
    observer.finished(updated := Updated(session.plans, update.errors, session.scored))
    if not only_scoring:
        update_index(study, observer.say)
    return updated


def _may_have_new_slides(study: Study) -> bool:
    """Guess, without listing them, from when the slides' folders last changed."""
    published = max((each.folder.stat().st_mtime for each in snapshots(study)[-1:]), default=0)
    folders = filter(os.path.exists, map(study.slides_folder, study.cohorts()))
    return any(folder.stat().st_mtime > published for folder in folders)


@dataclass
class _Update:
    session: Session
    observer: Observer
    stack: ExitStack
    plan_again: Callable[[], dict[str, Plan]]
    errors: list[str] = field(default_factory=list)

    @cached_property
    def launcher(self) -> Launcher:
        from histo_platform.defs.launch import Launcher

        launcher = Launcher(self.session, self.errors)
        self.stack.enter_context(launcher.instance)
        return launcher

    def run(self, due: list[Workload]) -> None:
        session, is_idle = self.session, not due
        self.errors.extend(for_each_workload(due, self._embed))
        if due:
            session.plans = self.plan_again()
        if cohorts := stale_cohort_names(session.plans, retry=True):
            self.observer.say("Updating clusters, cohorts and tables...")
            self.launcher.analyse(cohorts)
        if is_unscored := bool(unscored(session.plans[MAIN])):
            with self.observer.scoring(session):
                self.launcher.score()
        if any(plan.needs_publishing() for plan in session.plans.values()):
            from histo_platform.steps.publishing.refresh import update_steps

            self.observer.say("Publishing the tables...")
            session.plans, cohorts, is_idle = update_steps(session.plans), [], False
        elif is_idle and not (cohorts or is_unscored):
            self.observer.say("Nothing to do: the study is up to date.")
        self._record(is_recorded=bool(cohorts))

    def _embed(self, work: Workload) -> None:
        session = self.session
        # Started first, so that the encoder loads on one core while Dagster does on another.
        with (
            closing(start_workers(work)) as session.workers,
            self.observer.embedding(work, session),
        ):
            self.launcher.embed(work)

    def _record(self, is_recorded: bool) -> None:
        """Tell Dagster of what was published outside a run, such as a label."""
        main = self.session.plans[MAIN]
        file = main.study.storage / "dagster" / "recorded.json"
        number = (main.published or {}).get("number")
        if main.cohorts and read_cached_json(file) != number:
            if not is_recorded:
                self.launcher.record()
            write_json(file, number)
        if self.session.agreement:
            self.session.agreement.store()
