"""Bringing a study up to date from the command line, with its progress on the console."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from histo_platform.api import Study as OpenStudy
from histo_platform.cli.options import say, say_waiting
from histo_platform.cli.summary import print_summary
from histo_platform.defs.session import Session
from histo_platform.defs.update import Observer, Updated
from histo_platform.ingest.embed import Workload
from histo_platform.store.study import Study
from histo_platform.wording import printable


class Console(Observer):
    """Shows an update's progress, and then where the study stands."""

    def __init__(self, style: str = "table") -> None:
        self._style, self._stdout = style, sys.stdout

    def say(self, text: str) -> None:
        say(text)

    @contextmanager
    def embedding(self, work: Workload, session: Session) -> Iterator[None]:
        from histo_platform.cli.progress import SlideProgress

        with SlideProgress(work) as progress:
            session.on_progress, session.on_slide = progress.on_progress, progress.on_slide
            yield
        progress.print_totals(session.workers.devices if session.workers else [])

    @contextmanager
    def scoring(self, session: Session) -> Iterator[None]:
        from histo_platform.cli.meter import Meter

        with Meter() as session.on_scoring:
            yield
        for one in (one for one in session.scored if one.failure):
            say(printable(f"{one.classifier} could not score {one.file}: {one.failure}"))

    def finished(self, updated: Updated) -> None:
        if self._style:
            with redirect_stdout(self._stdout):
                print_summary(updated.plans, self._style)
        for error in updated.errors:
            say(printable(f"Error: {error}"))


def run_study(study: Study, style: str = "table", **options: object) -> int:
    """Run a study, with the options of `Study.run`, and return the exit status.

    Only the summary goes to standard output. `sys.stdout` then stays redirected to standard error
    until the process exits, because Ray may print about a lost machine after the run has ended.
    """
    console = Console(style)
    sys.stdout = sys.stderr
    result = OpenStudy(study.root, study.analysis).run(observer=console, **options)  # type: ignore[arg-type]
    return int(not result.ok)


def republish(study: Study) -> None:
    """Bring the tables up to date with a change, embedding nothing."""
    from histo_platform.steps.publishing.refresh import refresh

    say("Publishing the tables...")
    refresh(study, say_waiting)
