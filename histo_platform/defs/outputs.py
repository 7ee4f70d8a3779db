"""Recording states from within a run: as the step's outputs where it can, and else as events."""

from collections.abc import Iterable, Iterator, Mapping

import dagster as dg

from histo_platform.defs import recording
from histo_platform.defs.location import Location
from histo_platform.defs.runs import Context, chosen_partitions
from histo_platform.defs.states import State, study_states
from histo_platform.ingest.plan import Plan

Yielded = recording.Event | dg.MaterializeResult


class InputFailure(dg.Failure):
    """A run's failure for bad input, which the study's own tables and summary also tell of."""


class RunOutputs:
    """An output marks the run's whole range of partitions as done, with the same metadata.

    So only a run of one partition gives its results as outputs. A wider run gives events, and
    outputs only if another asset of the run waits for them.
    """

    def __init__(self, location: Location, context: Context) -> None:
        self._location, self._context = location, context
        self._agreement = location.session and location.session.agreement
        self._chosen = set(chosen_partitions(context))
        self._recorded: dict[tuple[dg.AssetKey, str | None], State] = {}
        in_run = context.job_def.asset_layer.selected_asset_keys
        self.has_dependents = bool(in_run - context.selected_asset_keys)

    @property
    def is_single(self) -> bool:
        """Whether the run is of exactly one partition."""
        return len(self._chosen) == 1

    def record(self, states: Iterable[State]) -> Iterator[Yielded]:
        """Record states, whatever Dagster shows."""
        for state in states:
            is_first = (state.key, state.partition) not in self._recorded
            self._recorded[state.key, state.partition] = state
            if self._agreement:
                self._agreement.note(state)
            is_output = (
                is_first and self._is_planned(state) and (self.is_single or not state.partition)
            )
            for event in recording.events_of(self._context.instance, self._location, state):
                if is_output and isinstance(event, dg.AssetMaterialization):
                    version = dg.DataVersion(recording.data_version(self._location, state))
                    yield dg.MaterializeResult(
                        asset_key=state.key, metadata=event.metadata, data_version=version
                    )
                else:
                    yield event

    def record_study(self, plans: Mapping[str, Plan]) -> Iterator[Yielded]:
        """Record what the run was launched for, and whatever else Dagster shows wrongly."""
        instance, location = self._context.instance, self._location
        recording.register_partitions(instance, location, plans)
        states = recording.in_order(list(study_states(location, plans)))
        if self.has_dependents and not self.is_single:
            yield from self._outputs_of_wide_run(states)
        doubtful = self._agreement.doubtful(states) if self._agreement else states
        differences = recording.find_differences(instance, location, doubtful)
        instance.wipe_assets(differences.wiped)
        recording.mark_in_own_run(instance, location, differences.fixed)
        new = [
            s for s in states if self._is_planned(s) and (s.key, s.partition) not in self._recorded
        ]
        due = {(state.key, state.partition): state for state in (*new, *differences.states)}
        yield from self.record(recording.in_order(due.values()))

    def finish(self) -> None:
        """Mark what has failed or is missing, and fail the run if it was asked for a failed one."""
        instance, states = self._context.instance, self._recorded.values()
        failed = [state for state in states if state.status == "failed"]
        own = [state for state in failed if self._is_asked_for(state)]
        # Whatever a failed run has planned and not made would turn red.
        cleared = [s for s in states if s.status == "missing" and (own or not self._is_planned(s))]
        recording.mark_in_own_run(instance, self._location, cleared)
        if not own:
            recording.mark_in_own_run(instance, self._location, failed)
            return
        unplanned = (state for state in failed if not self._is_planned(state))
        recording.plan_in_run(instance, self._context.run, self._context.op_def.name, unplanned)
        raise InputFailure(recording.failure_message(own), allow_retries=False)

    def _outputs_of_wide_run(self, states: list[State]) -> Iterator[Yielded]:
        """Give an output for each asset that has any result. Its partitions are recorded after."""
        self._recorded.clear()
        done = {s.key: s for s in states if s.status == "done" and self._is_asked_for(s)}
        for key, state in done.items():
            yield from (
                [dg.MaterializeResult(asset_key=key)] if state.partition else self.record([state])
            )

    def _is_asked_for(self, state: State) -> bool:
        is_chosen = not (state.partition and self._chosen) or state.partition in self._chosen
        return is_chosen and state.key in self._context.selected_asset_keys

    def _is_planned(self, state: State) -> bool:
        """Whether Dagster expects this very partition from the run."""
        return self._is_asked_for(state) and bool(self._chosen or not state.partition)
