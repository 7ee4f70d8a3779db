"""Rows as Polars frames with the types that their tables declare."""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from histo_platform.store.schemas.table import Table

_TYPES: dict[str, tuple[type, type[pl.DataType]]] = {
    "VARCHAR": (str, pl.String),
    "INTEGER": (int, pl.Int32),
    "DOUBLE": (float, pl.Float64),
    "BOOLEAN": (bool, pl.Boolean),
}


def typed_frames(
    tables: Sequence[Table], rows: Mapping[str, list[dict[str, Any]]], **constants: object
) -> dict[str, pl.DataFrame]:
    """Every table, typed even when it is empty, with NULL for NaN."""
    frames = {}
    for table in tables:
        series = []
        for column in table.columns:
            convert, dtype = _TYPES[column.type]
            source = (
                [constants] * len(rows[table.name])
                if column.name in constants
                else rows[table.name]
            )
            found = (row[column.name] for row in source)
            values = [None if value is None else convert(value) for value in found]
            series.append(pl.Series(column.name, values, dtype))
        frames[table.name] = pl.DataFrame(series).fill_nan(None)
    return frames
