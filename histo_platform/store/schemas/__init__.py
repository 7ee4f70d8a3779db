"""Every SQL table, declared once."""

from histo_platform.store.schemas import annotations, clusters, labels, outcomes, slides

TABLES = {
    table.name: table
    for module in (slides, clusters, labels, annotations, outcomes)
    for table in module.TABLES
}
