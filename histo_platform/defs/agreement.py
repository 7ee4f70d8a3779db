"""Knowing that Dagster's record of the slides is right, without reading all of it again."""

from collections.abc import Sequence

import dagster as dg

from histo_platform.defs.states import State
from histo_platform.steps.step import SLIDE_ASSETS
from histo_platform.store.files import digest, read_cached_json, write_json
from histo_platform.store.study import Study


class Agreement:
    """The slides' states that Dagster showed when it was last found to be right.

    It holds until Dagster's log or its list of runs changes. The study's writer renews it after
    its own runs, but would miss a wipe in the UI meanwhile, so a sensor checks the writer's once.
    """

    def __init__(self, instance: dg.DagsterInstance, study: Study, is_writer: bool) -> None:
        self._instance, self._is_writer = instance, is_writer
        self._file = study.storage / "dagster" / "agreed.json"
        stored, self._stamp = read_cached_json(self._file) or {}, self._present_stamp()
        is_trusted = stored.get("stamp") == self._stamp and (is_writer or not stored["by_writer"])
        self._agreed = stored["agreed"] if is_trusted else None
        self._recorded: set[tuple[str, ...]] = set()
        self._compared: set[tuple[str, ...]] = set()

    def note(self, state: State) -> None:
        """Note that a run has recorded a state."""
        if state.key.path[-1] in SLIDE_ASSETS and _facts(state) not in self._compared:
            self._recorded.add(_facts(state))

    def doubtful(self, states: Sequence[State]) -> Sequence[State]:
        """Leave out the slides' states if they are the agreed ones plus the noted ones.

        The caller compares the rest with Dagster's record, and corrects that.
        """
        slides = sorted(_facts(state) for state in states if state.key.path[-1] in SLIDE_ASSETS)
        earlier = [facts for facts in slides if facts not in self._recorded]
        is_right = digest(earlier) == self._agreed and len(earlier) + len(self._recorded) == len(
            slides
        )
        self._agreed, self._compared, self._recorded = digest(slides), set(slides), set()
        return [s for s in states if s.key.path[-1] not in SLIDE_ASSETS] if is_right else states

    def end(self) -> None:
        """Forget it, after changes that were not noted. A run that fails makes some."""
        self._agreed = None

    def store(self) -> None:
        """Keep it for the next run or tick."""
        stored = {
            "stamp": self._present_stamp() if self._is_writer else self._stamp,
            "agreed": None if self._recorded else self._agreed,
            "by_writer": self._is_writer,
        }
        if self._file.parent.exists() and stored != read_cached_json(self._file):
            write_json(self._file, stored)

    def _present_stamp(self) -> str:
        newest = self._instance.event_log_storage.get_maximum_record_id()
        return digest(
            self._instance.root_directory, newest, self._instance.run_storage.get_runs_count()
        )


def _facts(state: State) -> tuple[str, ...]:
    return *state.key.path, state.partition or "", state.status, state.version
