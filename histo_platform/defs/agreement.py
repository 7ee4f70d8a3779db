"""Knowing that Dagster's record of the slides is right, without reading all of it again."""

from collections.abc import Sequence

import dagster as dg

from histo_platform.defs.states import State
from histo_platform.steps.step import SLIDE_ASSETS
from histo_platform.store.files import digest, read_cached_json, write_json
from histo_platform.store.study import Study


class Agreement:
    """The slides' states that Dagster showed when it was last found to be right.

    It holds while Dagster's log has no event but those of the runs that are noted here.
    """

    def __init__(self, instance: dg.DagsterInstance, study: Study) -> None:
        self._instance = instance
        self._file = study.storage / "dagster" / "agreement.json"
        last_event, agreed = read_cached_json(self._file) or (None, None)
        self._last_event = self._newest_event()
        self._agreed = agreed if last_event == self._last_event else None
        self._recorded: set[tuple[object, ...]] = set()
        self._compared: set[tuple[object, ...]] = set()

    def note(self, state: State) -> None:
        """Note that a run has recorded a state."""
        if state.key.path[-1] in SLIDE_ASSETS and _facts(state) not in self._compared:
            self._recorded.add(_facts(state))

    def doubtful(self, states: Sequence[State]) -> Sequence[State]:
        """Leave out the slides' states if they are the agreed ones plus the noted ones.

        The caller compares the rest with Dagster's record, and corrects that.
        """
        slides = [_facts(state) for state in states if state.key.path[-1] in SLIDE_ASSETS]
        earlier = [facts for facts in slides if facts not in self._recorded]
        is_right = digest(earlier) == self._agreed
        self._agreed, self._compared, self._recorded = digest(slides), set(slides), set()
        return [s for s in states if s.key.path[-1] not in SLIDE_ASSETS] if is_right else states

    def end(self) -> None:
        """Forget it, after changes that were not noted. A run that fails makes some."""
        self._agreed = None

    def store(self, is_writer: bool = True) -> None:
        """Keep it for the next run or tick. Only the study's writer knows of the newer events."""
        last_event = self._newest_event() if is_writer else self._last_event
        stored = [last_event, None if self._recorded else self._agreed]
        if self._file.parent.exists() and stored != read_cached_json(self._file):
            write_json(self._file, stored)

    def _newest_event(self) -> str:
        number = self._instance.event_log_storage.get_maximum_record_id()
        return digest(self._instance.root_directory, number)


def _facts(state: State) -> tuple[object, ...]:
    return *state.key.path, state.partition, state.status, state.version
