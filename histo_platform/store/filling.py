"""Filling a DuckDB file with the study's tables: native when small, views over Parquet when big."""

import glob
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path

import duckdb

from histo_platform.machine import cpu_count
from histo_platform.settings.analysis import MAIN
from histo_platform.store.code_version import code_version
from histo_platform.store.files import digest
from histo_platform.store.paths import PARTS
from histo_platform.store.study import STORAGE_FOLDER, Study
from histo_platform.store.tables import Table


@dataclass(frozen=True)
class TableFiles:
    """One table of one analysis, and the Parquet files that hold its rows."""

    schema: str
    table: Table
    files: Sequence[str]
    """Relative to the storage folder."""
    dim: int | None
    """The length of the analysis's embeddings."""

    @property
    def name(self) -> str:
        return f"{self.schema}.{self.table.name}"

    @cached_property
    def version(self) -> str:
        return digest(code_version(), astuple(self.table), self.files, self.dim)


def fill_catalog(
    catalog: duckdb.DuckDBPyConnection,
    storage: Path,
    tables: Sequence[TableFiles],
    present: Mapping[str, str | None],
) -> None:
    """Replace the product's tables, and leave whatever else the file holds.

    `present` has the version of each that the file holds already, or None if that is in doubt.
    """
    versions = {each.name: each.version for each in tables}
    _drop_and_rename(catalog, set(versions), set(present))
    (database,) = catalog.sql("SELECT current_database()").fetchall()[0]
    for schema in {each.schema for each in tables}:
        catalog.execute(f"CREATE SCHEMA IF NOT EXISTS {quoted(schema)}")

    def run(statements: str) -> None:
        with catalog.cursor() as cursor:
            cursor.execute(f"USE {quoted(database)}; BEGIN; {statements}; COMMIT")

    # In each stage, the statements need only those of earlier stages.
    stages: dict[tuple[bool, int], list[str]] = defaultdict(list)
    for each in tables:
        table, version = each.table, versions[each.name]
        # Another analysis's view may have been a view of main's, which has changed since.
        if (each.schema == MAIN or table.kind == "table") and present.get(each.name) == version:
            continue
        name, is_other = f"{quoted(each.schema)}.{table.name}", each.schema != MAIN
        if table.kind == "table":
            columns = ", ".join(f"{quoted(c.name)} {c.type}" for c in table.columns)
            kind, body = "TABLE", f"({columns})"
            if each.files:
                insert = f"INSERT INTO {name} BY NAME FROM {_read(storage, each.files)}"
                stages[is_other, 1].append(insert)
        elif is_other and each.files and versions.get(f"{MAIN}.{table.name}") == version:
            kind, body = "VIEW", f"AS FROM {MAIN}.{table.name}"
        else:
            kind, body = "VIEW", f"AS {_view_query(each, storage)}"
        comments = _comments(kind, name, table.comment, {c.name: c.comment for c in table.columns})
        stage = 0 if kind == "TABLE" else 2 if table.query else 1
        stages[is_other, stage].append(f"CREATE OR REPLACE {kind} {name} {body}; {comments}")
    # Side by side, since DuckDB looks at a view's thousands of files on one core.
    with ThreadPoolExecutor(cpu_count()) as threads:
        for _, statements in sorted(stages.items()):
            list(threads.map(run, statements))


def relocate_views(catalog: duckdb.DuckDBPyConnection, old_root: str, study: Study) -> None:
    """Make the views read the study's own files, after it was moved or copied from `old_root`."""
    old, new = (
        literal(f"{glob.escape(root)}/{STORAGE_FOLDER}/")[:-1]
        for root in (old_root, study.root.as_posix())
    )
    views = """
        SELECT schema_name, view_name, sql, comment, (
            SELECT map(list(column_name), list(c.comment)) FROM duckdb_columns() c
            WHERE table_oid = view_oid AND c.comment IS NOT NULL
        )
        FROM duckdb_views() WHERE database_name = current_database() AND contains(sql, ?)
    """
    found = catalog.execute(views, [old]).fetchall() if old != new else []
    for schema, name, sql, comment, comments in found:
        with suppress(duckdb.Error):  # The next run replaces a view whose files are damaged.
            catalog.execute(sql.replace(old, new).replace("CREATE", "CREATE OR REPLACE", 1))
            if comment:
                view = f"{quoted(schema)}.{quoted(name)}"
                catalog.execute(_comments("VIEW", view, comment, comments or {}))


def quoted(name: str) -> str:
    """Quote a name for SQL."""
    return '"' + name.replace('"', '""') + '"'


def literal(text: str | Path) -> str:
    """Quote a text for SQL."""
    return "'" + str(text).replace("'", "''") + "'"


def _comments(kind: str, name: str, comment: str, columns: dict[str, str]) -> str:
    statements = [f"COMMENT ON {kind} {name} IS {literal(comment)}"] + [
        f"COMMENT ON COLUMN {name}.{quoted(column)} IS {literal(text)}"
        for column, text in columns.items()
    ]
    return "; ".join(statements)


def _drop_and_rename(catalog: duckdb.DuckDBPyConnection, wanted: set[str], had: set[str]) -> None:
    """Drop the tables of removed analyses, and rename an analyst's that has a name of ours.

    Ours are those in `had` with a comment. Format 1 lists none: there, ours are those that have a
    comment on every column too.
    """
    found = catalog.execute(
        "SELECT lower(table_schema), lower(table_name), table_type = 'VIEW', "
        "table_comment IS NOT NULL, bool_and(column_comment IS NOT NULL) "
        "FROM information_schema.tables "
        "JOIN information_schema.columns USING (table_catalog, table_schema, table_name) "
        "WHERE table_catalog = current_database() GROUP BY ALL"
    ).fetchall()
    taken = {f"{schema}.{name}" for schema, name, *_ in found}
    for schema, name, is_view, has_comment, has_column_comments in found:
        key, target = (
            f"{schema}.{name}",
            f"{'VIEW' if is_view else 'TABLE'} {quoted(schema)}.{quoted(name)}",
        )
        is_ours = has_comment and (key in had if had else has_column_comments)
        if key in wanted and not is_ours:
            number = next(n for n in itertools.count(2) if f"{key}_{n}" not in taken)
            catalog.execute(f"ALTER {target} RENAME TO {name}_{number}")
        elif is_ours and key in had - wanted:
            catalog.execute(f"DROP {target}")
    for schema in {key.partition(".")[0] for key in had} - {
        key.partition(".")[0] for key in wanted
    }:
        with suppress(duckdb.DependencyException):  # It also holds an analyst's tables.
            catalog.execute(f"DROP SCHEMA IF EXISTS {quoted(schema)}")


def _view_query(each: TableFiles, storage: Path) -> str:
    table, schema = each.table, quoted(each.schema)
    if table.query:
        return table.query.format(schema=schema)
    types = {quoted(c.name): c.type.replace("[n]", f"[{each.dim or ''}]") for c in table.columns}
    if not each.files:
        nulls = ", ".join(f"NULL::{kind} AS {name}" for name, kind in types.items())
        return f"SELECT {nulls} WHERE false"
    casts = {name: f"{name}::{kind} AS {name}" for name, kind in types.items()}
    if table.kind == "view":
        return f"SELECT {', '.join(casts.values())} FROM {_read(storage, each.files)}"
    # Files are keyed by content, so the slide comes from a join, which also picks the files. DuckDB
    # joins a user's few slides first only if this join has one key, and no cast comes after it.
    own = ", ".join(cast for name, cast in casts.items() if name != quoted("slide_id"))
    packs = [file for file in each.files if f"{PARTS}/" in file]
    by_result = [file for file in each.files if f"{PARTS}/" not in file]
    stored = _read(storage, by_result, "true, hive_types_autocast = 0")
    rows, slides = f"SELECT result AS key, {own} FROM {stored}", f"{schema}.slide_provenance"
    keys = f"SELECT slide_id, result_id AS key FROM {slides}"
    if packs:
        rows += f" UNION ALL SELECT key, {own} FROM {_read(storage, packs)}"
        keys += f" UNION ALL SELECT slide_id, slide_id || '/' || result_id FROM {slides}"
    return (
        f"SELECT {', '.join(types)} FROM ({rows}) JOIN ({keys}) USING (key) "
        f"WHERE {table.condition.format(schema=schema)}"
    )


def _read(storage: Path, files: Sequence[str], hive_partitioning: str = "false") -> str:
    # DuckDB reads every path as a pattern, and a study may live in a folder named `[2024]`.
    folder = literal(f"{glob.escape(storage.as_posix())}/")
    # It parses one long text much sooner than a long list. No escaped path holds two stars.
    # The functions are named in full, since an analyst's macro could hide them.
    text = f"{folder} || system.main.replace({literal('**'.join(files))}, '**', '**' || {folder})"
    paths = f"system.main.string_split({text}, '**')"
    return f"read_parquet({paths}, hive_partitioning = {hive_partitioning})"
