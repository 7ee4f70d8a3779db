"""Each patient's share of tiles in each cluster."""

import polars as pl


def cluster_fractions(counts: pl.DataFrame, k: int) -> pl.DataFrame:
    """Pool rows of `patient_id, cluster (0 to k-1), n_tiles`, adding the clusters left at zero.

    Tile counts are pooled, so a small slide weighs less than a large one.
    """
    pooled = counts.group_by("patient_id", "cluster").agg(pl.col("n_tiles").sum())
    every_cluster = pl.DataFrame({"cluster": pl.Series(range(k), dtype=counts["cluster"].dtype)})
    return (
        counts.select(pl.col("patient_id").unique())
        .join(every_cluster, how="cross")
        .join(pooled, on=["patient_id", "cluster"], how="left")
        .with_columns(pl.col("n_tiles").fill_null(0))
        .sort("patient_id", "cluster")
        .with_columns(
            pl.col("cluster").cast(pl.String),
            fraction=pl.col("n_tiles") / pl.col("n_tiles").sum().over("patient_id"),
        )
    )
