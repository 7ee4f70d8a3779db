"""Showing a slide as failed in Dagster's UI, whichever run came upon it.

The UI calls a partition failed when a failed run had planned it. Only a run over a range of
partitions plans them by itself, so the schedule's failures would show as missing, and a slide that
turned bad would stay green. There is no public call for this; a test pins it.
"""

import dagster as dg
from dagster._core.events import AssetMaterializationPlannedData

from histo_platform.defs.partitions import by_slide, chosen_partitions


def not_shown_as_failed(instance: dg.DagsterInstance, partitions: list[str]) -> set[str]:
    if not partitions:
        return set()
    shown = instance.get_status_by_partition(dg.AssetKey("slides"), partitions, by_slide) or {}
    return {key for key in partitions if not (status := shown.get(key)) or status.value != "FAILED"}


def mark_failed(context: dg.AssetExecutionContext, partition: str) -> None:
    """The run must go on to fail."""
    if partition in chosen_partitions(context):
        return
    for asset in context.selected_asset_keys:
        planned = dg.DagsterEvent.build_asset_materialization_planned_event(
            context.job_name, context.op_def.name, AssetMaterializationPlannedData(asset, partition)
        )
        context.instance.report_dagster_event(planned, context.run.run_id)
