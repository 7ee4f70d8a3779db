"""How a SQL table is declared. The catalog and the SQL reference both come from these."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Column:
    name: str
    type: str
    """A DuckDB type."""
    comment: str


@dataclass(frozen=True)
class Table:
    name: str
    comment: str
    columns: tuple[Column, ...]


COHORT = Column("cohort", "VARCHAR", "Name of the cohort's folder")
PATIENT_ID = Column("patient_id", "VARCHAR", "The patient, as text: 007 is not 7")
SLIDE_ID = Column("slide_id", "VARCHAR", "The slide; made from its cohort and relative path")
TILE_ID = Column("tile_id", "INTEGER", "The tile's number within its slide, from 0")
CLUSTER = Column("cluster", "VARCHAR", "The cluster's name")
