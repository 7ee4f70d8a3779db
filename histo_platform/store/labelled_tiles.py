"""The published tiles that have a label, from their cluster or from an annotation."""

import polars as pl

from histo_platform.store.catalog import open_catalog
from histo_platform.store.study import Study

_LABELLED = """
    SELECT label, cohort, coalesce(slides.patient_id, cores.patient_id) AS patient_id,
        slide_id, tile_id, tiles.x, tiles.y, size
    FROM {table} JOIN tiles USING (slide_id, tile_id) JOIN slides USING (slide_id)
        LEFT JOIN cores USING (slide_id, core)
    WHERE label IS NOT NULL AND slide_id IN (SELECT unnest($slides))
    QUALIFY row_number() OVER (PARTITION BY label ORDER BY hash(slide_id, tile_id)) <= $most
    ORDER BY slide_id, tile_id
"""


def labelled_tiles(
    study: Study, slide_ids: list[str], from_annotations: bool, per_label: int | None = None
) -> pl.DataFrame:
    """`per_label` takes a random, repeatable sample of the labels that have more tiles."""
    query = _LABELLED.format(table="tile_annotations" if from_annotations else "tile_labels")
    with open_catalog(study, spare=True) as catalog:
        chosen = catalog.sql(query, params={"slides": slide_ids, "most": per_label or 2**62})
        return pl.DataFrame(chosen.to_arrow_table())
