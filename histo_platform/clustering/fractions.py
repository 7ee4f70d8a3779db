"""Each patient's share of tiles in each cluster, or under each label."""

from collections.abc import Sequence

import numpy as np
import polars as pl


def pool_fractions(counts: pl.DataFrame, column: str, names: Sequence[str]) -> pl.DataFrame:
    """Pool counts of tiles into each patient's `n_tiles`, `fraction` and `standard_error`.

    Tissue is pooled, so a small slide weighs less than a large one, whatever their samples' sizes.

    Args:
        counts: Rows of `patient_id`, `column` and `n_tiles`, with the `unit` (a slide or a core)
            that they are from, the `weight` of each of its tiles, and its `sample`'s size.
        names: The values of `column`. Those that a patient lacks get a row of zeros.
    """
    unit = ["patient_id", "unit", "weight", "sample"]
    units = counts.select(unit).unique().sort(unit).with_row_index("row")
    cells = counts.join(units, on=unit).select(
        "row", pl.col(column).cast(pl.Enum(names)), "n_tiles"
    )
    n_tiles = np.zeros((len(units), len(names)), np.int64)
    row, place, count = (each.to_physical().to_numpy() for each in cells)
    np.add.at(n_tiles, (row, place), count)
    patient = units["patient_id"].rle_id().to_numpy()
    firsts = np.unique(patient, return_index=True)[1]
    weight, sample = (units[name].to_numpy()[:, None] for name in ("weight", "sample"))
    tissue = np.add.reduceat(n_tiles * weight, firsts)
    whole = tissue.sum(axis=1, keepdims=True)
    fraction, counted = (tissue / whole)[patient], n_tiles.sum(axis=1, keepdims=True)
    # The variance of a ratio in a stratified random sample. A tile's residual is 1 - fraction if
    # it is in the group, -fraction if in another, and 0 if it was dropped or is an artefact.
    total = n_tiles - fraction * counted
    squares = n_tiles * (1 - fraction) ** 2 + (counted - n_tiles) * fraction**2
    variance = (weight * (weight - 1) * (squares - total**2 / sample)).clip(0)
    every_name = pl.DataFrame({column: pl.Series(names, dtype=pl.String)})
    return (
        units[firsts, ["patient_id"]]
        .join(every_name, how="cross", maintain_order="left_right")
        .with_columns(
            n_tiles=np.add.reduceat(n_tiles, firsts).ravel(),
            fraction=fraction[firsts].ravel(),
            standard_error=(np.sqrt(np.add.reduceat(variance, firsts)) / whole).ravel(),
        )
    )
