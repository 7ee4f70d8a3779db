"""Every SQL table, declared once."""

from histo_platform.store.schemas import clusters, outcomes, slides

TABLES = {table.name: table for module in (slides, clusters, outcomes) for table in module.TABLES}
