"""The paper's annotation loop, with a study's annotations standing in for the pathologist.

    python -m benchmarks.annotation_loop STUDY --cancer gleason3 gleason4 gleason5

STUDY is an embedded study with annotation files and no splits or labels. It is copied, and never
changed. Pure clusters are labelled and mixed ones split, the worst first, until all are pure or
the budget of clusters is spent. The loop then runs once more with the judge seeing only half of
the patients, and the other half's tiles score its labels.
"""

import argparse
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import polars as pl

from benchmarks.results import report
from histo_platform.annotations.purity import (
    LARGE_TILES,
    PURE,
    cluster_purity,
    groupings,
    pure_shares,
)
from histo_platform.settings.annotations import BY_GROUP, AnnotationSettings
from histo_platform.steps.clusters.labelling import label_cluster, read_review
from histo_platform.steps.clusters.splitting import split_cluster
from histo_platform.steps.publishing.refresh import refresh
from histo_platform.store.catalog import open_catalog
from histo_platform.store.study import Study, open_study

REVIEWER = "annotations as judge"
SPLIT_INTO = 4

COUNTS = """
    SELECT cluster, label, count(*) AS n_tiles, count(*)::DOUBLE AS tissue
    FROM tile_annotations JOIN tile_clusters USING (slide_id, tile_id) JOIN (
        SELECT slide_id, dense_rank() OVER (ORDER BY cohort, patient_id) % 2 AS half FROM slides
    ) USING (slide_id)
    WHERE half IN (SELECT unnest($halves)) GROUP BY ALL
"""


def counts_of(study: Study, halves: list[int]) -> pl.DataFrame:
    with open_catalog(study) as catalog:
        counts = pl.DataFrame(catalog.sql(COUNTS, params={"halves": halves}).to_arrow_table())
    return groupings(counts, study.settings.annotations)[BY_GROUP]


def follow_loop(study: Study, budget: int, seen: list[int], scored: list[int]) -> list[dict]:
    """A row for each round. The judge sees the halves in `seen`."""
    rounds: list[dict] = []
    while True:
        refresh(study)
        judged, leaves = cluster_purity(counts_of(study, seen)), read_review(study).leaves
        pure = judged.filter(pl.col("purity") > PURE)
        tiles = counts_of(study, scored)
        labelled = tiles.join(pure.select("cluster", given="label"), on="cluster")
        right = labelled.filter(pl.col("label") == pl.col("given"))["n_tiles"].sum()
        shares = pure_shares(tiles).row(0, named=True)
        rounds.append(
            {
                "judge": "all patients" if seen == scored else "other patients",
                "clusters": len(leaves),
                **{name: shares[name] for name in ("share", "share_large", "share_by_chance")},
                "labelled": labelled["n_tiles"].sum() / shares["n_tiles"],
                "labelled_rightly": right / labelled["n_tiles"].sum() if labelled.height else None,
            }
        )
        mixed = judged.filter(pl.col("purity") <= PURE, pl.col("n_tiles") >= LARGE_TILES)
        worst = mixed.sort(pl.col("n_tiles") * (pl.col("purity") - 1), "cluster")["cluster"]
        chosen = worst.head(max(0, budget - len(leaves)) // (SPLIT_INTO - 1))
        if chosen.is_empty():
            break
        for cluster in chosen:
            split_cluster(study, cluster, SPLIT_INTO, REVIEWER)
    for cluster, label in pure.select("cluster", "label").iter_rows():
        label_cluster(study, cluster, label, REVIEWER)
    refresh(study)
    with open_catalog(study) as catalog:
        published = catalog.execute(
            "SELECT count(*) FROM tile_labels JOIN tile_annotations USING (slide_id, tile_id)"
        ).fetchall()[0][0]
    everyone = counts_of(study, [0, 1]).join(pure, on="cluster", how="semi")
    assert published == everyone["n_tiles"].sum(), "tile_labels lacks labelled tiles"
    return rounds


def scratch_copy(source: Path, folder: Path, cancer: list[str]) -> Study:
    """Without clinical tables: outcomes stay hidden, and no survival model waits on a split."""
    copy = shutil.copytree(
        source, folder, symlinks=True, ignore=shutil.ignore_patterns("clinical.*")
    )
    study = open_study(copy)
    annotations = AnnotationSettings(groups={"cancer": cancer})
    settings = study.settings.model_copy(update={"annotations": annotations})
    return replace(study, main_settings=settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("--cancer", nargs="+", default=["gleason3", "gleason4", "gleason5"])
    parser.add_argument("--clusters", type=int, default=128, help="the budget")
    arguments = parser.parse_args()
    rows = []
    for seen, scored in (([0, 1], [0, 1]), ([0], [1])):
        with tempfile.TemporaryDirectory() as scratch:
            study = scratch_copy(arguments.study, Path(scratch) / "study", arguments.cancer)
            rows += follow_loop(study, arguments.clusters, seen, scored)
    report("annotation_loop", [{"encoder": study.settings.encoder.name, **row} for row in rows])


if __name__ == "__main__":
    main()
