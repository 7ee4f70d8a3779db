"""Building the next snapshot and pointing `histo.duckdb` at it, whoever has the last one open."""

import logging
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import duckdb

from histo_platform.store.analyst import carry_over, fingerprints
from histo_platform.store.files import new_folder, read_cached_json, unfinished_beside, write_json
from histo_platform.store.filling import TableFiles, fill_catalog, literal, relocate_views
from histo_platform.store.garbage import drop_superseded
from histo_platform.store.snapshots import (
    Snapshot,
    Summary,
    is_open,
    published_paths,
    published_summary,
    snapshots,
)
from histo_platform.store.study import Study

logger = logging.getLogger(__name__)

_DATABASE = "histo"


def publish(
    study: Study, tables: Sequence[TableFiles], summary: Summary, uses: Sequence[str]
) -> None:
    """Replace the tables of every analysis. `uses` lists the stored folders that they read.

    What is superseded is then deleted. The caller holds the writer's lock.
    """

    def fill(catalog: duckdb.DuckDBPyConnection, is_as_published: bool) -> None:
        before = published_summary(study.main) or {}
        is_current = is_as_published and before.get("root") == str(study.root)
        present = {name: v if is_current else None for name, v in before.get("tables", {}).items()}
        fill_catalog(catalog, study.storage, tables, present)

    _publish(study, fill, summary | {"tables": {each.name: each.version for each in tables}}, uses)
    drop_superseded(study)


def publish_unchanged(study: Study) -> None:
    """Publish the same rows again, for a study that was moved or has lost its link."""
    summary = published_summary(study.main)
    assert summary, "only published tables can be published again"

    def relocate(catalog: duckdb.DuckDBPyConnection, is_as_published: bool) -> None:
        relocate_views(catalog, summary["root"], study)

    _publish(study, relocate, _unverified(summary), published_paths(study))


def publish_compacted(study: Study) -> None:
    """Publish the same tables in a new file. A byte copy keeps deleted rows in its free blocks."""
    summary, latest = published_summary(study.main), snapshots(study)[-1]
    assert summary, "only published tables can be published again"

    def copy_tables(catalog: duckdb.DuckDBPyConnection, is_as_published: bool) -> None:
        catalog.execute(f"ATTACH {literal(latest.file)} AS source (READ_ONLY)")
        catalog.execute(f"COPY FROM DATABASE source TO {_DATABASE}; DETACH source")

    _publish(study, copy_tables, _unverified(summary), published_paths(study), start_empty=True)
    write_json(latest.seen_file, latest.seen() | {"stamp": latest.stamp()})


def _unverified(summary: Summary) -> Summary:
    """Forget the tables' versions, since a client may have changed the tables that are copied."""
    return summary | {"tables": dict.fromkeys(summary.get("tables", {}), "")}


def _publish(
    study: Study,
    change: Callable[[duckdb.DuckDBPyConnection, bool], None],
    summary: Summary,
    uses: Sequence[str],
    start_empty: bool = False,
) -> None:
    """Copy the last snapshot, `change` the copy, and link to it.

    `change` is also told whether the copy is exactly what the last summary describes.
    """
    _adopt_plain_file(study)
    earlier = snapshots(study)
    _adopt_stray_log(study, earlier)
    latest = _after(study, earlier)
    seen: dict[Snapshot, dict[str, Any]] = {}
    summaries = [summary, *(read_cached_json(old.summary_file) for old in earlier)]
    ours = {name for each in summaries if each for name in each.get("tables", {})}
    with new_folder(latest.folder) as unfinished, duckdb.connect() as connection:
        draft = Snapshot(unfinished)
        # Starting from a copy keeps all that an analyst made, constraints and macros included.
        is_copied = earlier and not start_empty
        copied_stamp = _copy_whole(connection, earlier[-1], draft) if is_copied else None
        connection.execute(
            f"ATTACH {literal(draft.file)} AS {_DATABASE} "
            f"(STORAGE_VERSION 'v1.0.0', RECOVERY_MODE no_wal_writes); USE {_DATABASE}"
        )
        if copied_stamp:
            made = fingerprints(connection, _DATABASE, ours)
            seen[earlier[-1]] = {"stamp": copied_stamp, "made": made}
        change(connection, bool(copied_stamp and summaries[-1] and not earlier[-1].is_edited()))
        for old in earlier[:-1]:
            if old.is_edited():
                seen |= _carry_over(connection, old, ours)
        made = fingerprints(connection, _DATABASE, ours)
        connection.execute(f"USE memory; CHECKPOINT {_DATABASE}; DETACH {_DATABASE}")
        draft.spare.parent.mkdir()
        shutil.copyfile(draft.file, draft.spare)
        write_json(draft.seen_file, {"stamp": draft.stamp(), "made": made})
        where = {"root": str(study.root), "number": latest.folder.name}
        write_json(draft.summary_file, {**summary, **where})
        write_json(draft.uses_file, list(uses))
    _link(study, latest)
    for old, state in seen.items():
        write_json(old.seen_file, state)


def _after(study: Study, earlier: list[Snapshot]) -> Snapshot:
    number = int(earlier[-1].folder.name) + 1 if earlier else 1
    return Snapshot(study.storage / "catalogs" / f"{number:010d}")


def _copy_whole(
    connection: duckdb.DuckDBPyConnection, source: Snapshot, draft: Snapshot
) -> list[list[int]] | None:
    """Returns the source's stamp, or None when a client holds it and its spare was copied."""
    if source.is_edited() and source.is_damaged():
        logger.warning(
            "%s was damaged. The study's tables are rebuilt, but what you added to them since "
            "the last run is lost, unless you restore it from a backup.",
            source.file,
        )
        if source.spare.exists():
            shutil.copyfile(source.spare, draft.file)
        return None
    # Opened first and closed last: closing any handle on a file drops this process's lock on it.
    with source.file.open("rb") as original, draft.file.open("wb") as copy:
        try:
            connection.execute(f"ATTACH {literal(source.file)} AS source (READ_ONLY)")
        except duckdb.Error:
            with source.spare.open("rb") as spare:
                shutil.copyfileobj(spare, copy)
            return None
        shutil.copyfileobj(original, copy)
        if source.log.exists():
            shutil.copyfile(source.log, draft.log)
        stamp = source.stamp()
        connection.execute("DETACH source")
        return stamp


def _carry_over(
    connection: duckdb.DuckDBPyConnection, old: Snapshot, ours: set[str]
) -> dict[Snapshot, dict[str, Any]]:
    stamp = old.stamp()
    try:
        made, left = carry_over(connection, _DATABASE, old.file, old.seen()["made"], ours)
    except (duckdb.IOException, duckdb.BinderException):
        return {}  # Still held by its client; it stays until a later publish can read it.
    if left:
        logger.warning("Could not carry over %s, so %s is kept.", ", ".join(left), old.file)
    return {old: {"stamp": stamp, "made": made, "left": left}}


def _adopt_plain_file(study: Study) -> None:
    """Archives and some copy tools turn the link into a file, which may since have been edited."""
    if study.catalog.is_symlink() or not study.catalog.exists():
        return
    adopted = _after(study, snapshots(study))
    with new_folder(adopted.folder) as unfinished:
        draft = Snapshot(unfinished)
        os.link(study.catalog, draft.file)
        draft.spare.parent.mkdir()
        shutil.copyfile(study.catalog, draft.spare)
        write_json(draft.seen_file, {"stamp": None, "made": {}})
    _link(study, adopted)


def _adopt_stray_log(study: Study, earlier: list[Snapshot]) -> None:
    """DuckDB 1.x keeps its write-ahead log beside the link, and leaves it there when killed."""
    stray = Snapshot(study.root).log
    if not (stray.exists() and earlier) or earlier[-1].log.exists():
        return
    if not any(is_open(snapshot, writers_only=True) for snapshot in earlier):
        stray.rename(earlier[-1].log)


def _link(study: Study, snapshot: Snapshot) -> None:
    link: Path = unfinished_beside(study.storage / "link")
    link.symlink_to(snapshot.file.relative_to(study.root))
    link.replace(study.catalog)
