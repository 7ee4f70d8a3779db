"""Building the next snapshot and pointing `histo.duckdb` at it, whoever has the last one open."""

import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import duckdb

from histo_platform.store.analyst import carry_over, fingerprints
from histo_platform.store.files import (
    new_folder,
    read_json,
    remove_folder,
    unfinished_beside,
    write_json,
)
from histo_platform.store.filling import Contents, fill_catalog, literal
from histo_platform.store.snapshots import (
    Snapshot,
    Summary,
    is_open,
    settings_id,
    snapshots,
)
from histo_platform.store.study import Study

logger = logging.getLogger(__name__)

# A client that has just followed the link must still find its file.
_ALWAYS_KEPT = 3
_DATABASE = "histo"


def publish(study: Study, contents: Contents, summary: Summary, uses: Sequence[str]) -> None:
    """The caller holds the writer's lock. `uses` lists the stored folders that the tables read."""
    _adopt_plain_file(study)
    earlier = snapshots(study)
    _adopt_stray_log(study, earlier)
    latest = _after(study, earlier)
    seen: dict[Snapshot, dict[str, Any]] = {}
    with new_folder(latest.folder) as unfinished, duckdb.connect() as connection:
        draft = Snapshot(unfinished)
        # Starting from a copy keeps all that an analyst made, constraints and macros included.
        copied_stamp = _copy_whole(connection, earlier[-1], draft) if earlier else None
        connection.execute(
            f"ATTACH {literal(draft.file)} AS {_DATABASE} (STORAGE_VERSION 'v1.0.0'); "
            f"USE {_DATABASE}"
        )
        if copied_stamp:
            seen[earlier[-1]] = {"stamp": copied_stamp, "made": fingerprints(connection, _DATABASE)}
        fill_catalog(connection, study.storage, contents)
        for old in earlier[:-1]:
            if old.is_edited():
                seen |= _carry_over(connection, old)
        made = fingerprints(connection, _DATABASE)
        connection.execute(f"USE memory; CHECKPOINT {_DATABASE}; DETACH {_DATABASE}")
        draft.spare.parent.mkdir()
        shutil.copyfile(draft.file, draft.spare)
        write_json(draft.seen_file, {"stamp": draft.stamp(), "made": made})
        place = {"root": str(study.root), "number": latest.folder.name}
        write_json(draft.summary_file, {**summary, **place, "settings_id": settings_id(study)})
        write_json(draft.uses_file, list(uses))
    _link(study, latest)
    for old, state in seen.items():
        write_json(old.seen_file, state)
    prune_snapshots(study, _ALWAYS_KEPT)


def prune_snapshots(study: Study, keep: int) -> None:
    for old in snapshots(study)[:-keep]:
        if not (old.is_edited() or read_json(old.seen_file).get("left") or is_open(old)):
            remove_folder(old.folder)


def _after(study: Study, earlier: list[Snapshot]) -> Snapshot:
    number = int(earlier[-1].folder.name) + 1 if earlier else 1
    return Snapshot(study.storage / "catalogs" / f"{number:010d}")


def _copy_whole(
    connection: duckdb.DuckDBPyConnection, source: Snapshot, draft: Snapshot
) -> list[list[int]] | None:
    """Returns the source's stamp, or None when a client holds it and its spare was copied."""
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
    connection: duckdb.DuckDBPyConnection, old: Snapshot
) -> dict[Snapshot, dict[str, Any]]:
    stamp = old.stamp()
    try:
        made, left = carry_over(connection, _DATABASE, old.file, read_json(old.seen_file)["made"])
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
