"""Opening the published tables for a query."""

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
