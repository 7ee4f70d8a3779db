"""Opening the published tables for a query."""

from typing import Any

import duckdb

from histo_platform.store.snapshots import snapshots
from histo_platform.store.study import Study


def open_catalog(study: Study, spare: bool = False) -> duckdb.DuckDBPyConnection:
    """Read-only. While a read-write client holds the catalog, its spare copy answers.

    A process that stays connected asks for the `spare`, since a reader locks writers out too.
    """
    latest = snapshots(study)[-1]
    if spare:
        return duckdb.connect(latest.spare, read_only=True)
    try:
        return duckdb.connect(latest.file, read_only=True)
    except (duckdb.IOException, duckdb.ConnectionException):
        return duckdb.connect(latest.spare, read_only=True)


def query(study: Study, sql: str, *parameters: Any, **tables: Any) -> list[dict[str, Any]]:
    """From the catalog's spare copy, so that an analyst's client is never locked out."""
    with open_catalog(study, spare=True) as catalog:
        for name, table in tables.items():
            catalog.register(name, table)
        result = catalog.execute(sql, parameters)
        names = [column[0] for column in result.description]
        return [dict(zip(names, row, strict=True)) for row in result.fetchall()]
