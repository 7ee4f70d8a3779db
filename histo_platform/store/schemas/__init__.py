"""Every SQL table, declared once."""

from histo_platform.store.schemas import (
    annotations,
    classifiers,
    clusters,
    labels,
    outcomes,
    pretraining,
    slides,
)

TABLES = {
    table.name: table
    for module in (slides, clusters, labels, annotations, outcomes, classifiers, pretraining)
    for table in module.TABLES
}
