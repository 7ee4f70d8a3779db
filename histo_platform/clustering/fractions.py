"""Each patient's share of tiles in each cluster, or under each label."""

from collections.abc import Sequence

import polars as pl


def pool_fractions(counts: pl.DataFrame, column: str, names: Sequence[str]) -> pl.DataFrame:
    """Pool rows of `patient_id`, `column` and `n_tiles`, adding the `names` left at zero.

    Tile counts are pooled, so a small slide weighs less than a large one.
    """
    pooled = counts.group_by("patient_id", column).agg(pl.col("n_tiles").sum())
    every_name = pl.DataFrame({column: pl.Series(names, dtype=pl.String)})
    return (
        counts.select(pl.col("patient_id").unique().sort())
        .join(every_name, how="cross", maintain_order="left_right")
        .join(pooled, on=["patient_id", column], how="left", maintain_order="left")
        .with_columns(pl.col("n_tiles").fill_null(0))
        .with_columns(fraction=pl.col("n_tiles") / pl.col("n_tiles").sum().over("patient_id"))
    )
