"""The step that measures how pure the clusters are, and would be with other numbers of them."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from histo_platform.annotations.purity import cluster_purity as purity_of_clusters
from histo_platform.annotations.purity import groupings, pure_shares
from histo_platform.clustering.kmeans import assign, fit_centroids
from histo_platform.settings.annotations import BY_LABEL, AnnotationSettings, label_key
from histo_platform.steps.clusters.fit_sample import draw_sample
from histo_platform.steps.clusters.parts import read_clusters
from histo_platform.steps.cohort_slides import slides_of
from histo_platform.steps.step import Context, step
from histo_platform.steps.tile_annotations import annotated_slides
from histo_platform.store.code_version import code_version
from histo_platform.store.corrections import read_harmonization, slide_corrections
from histo_platform.store.paths import result_folder
from histo_platform.store.records import SlideResult
from histo_platform.store.results import ROW_GROUP_TILES, read_chosen_embeddings, read_tile_cores
from histo_platform.store.reviewed_clusters import Review
from histo_platform.store.selections import count_selected, read_mask, tile_set_id
from histo_platform.store.step_results import Output, stored_or_computed
from histo_platform.store.study import Study
from histo_platform.store.tables import CLUSTER, COHORT, Column, Table
from histo_platform.wording import some_of

CURVE_CLUSTERS = (2, 4, 8, 16, 32, 64, 128, 256)
CURVE_TILES = 20_000
_CURVE_ROW_GROUPS = 400
_FIT_SLIDES, _FIT_TILES = 200, 10_000
_LEAST_TILES_PER_CLUSTER = 5

Annotated = Sequence[tuple[str, pl.DataFrame]]
"""Each annotated slide's result, and its tiles' labels with the `tissue` that each stands for."""


_GROUPING = Column("grouping", "VARCHAR", "labels, groups, or the name of a comparison")

_PURITY = (
    Column("label", "VARCHAR", "The commonest among the cluster's annotated tiles"),
    Column("purity", "DOUBLE", "Its share of those tiles, 0 to 1; trivially high if they are few"),
    Column("n_tiles", "BIGINT", "The cluster's annotated tiles in this cohort"),
)

_SHARES = (
    Column("label", "VARCHAR", "The label or group; null for all annotated tiles together"),
    Column("n_tiles", "BIGINT", "Annotated tiles with this label"),
    Column("n_pure", "INTEGER", "Clusters over 90% pure for it"),
    Column("share", "DOUBLE", "Share of those tiles that lie in those clusters"),
    Column("share_large", "DOUBLE", "The same, counting clusters of 20 annotated tiles or more"),
    Column("share_by_chance", "DOUBLE", "What share would be with the labels shuffled"),
)

CLUSTER_PURITY = Table(
    "cluster_purity",
    "How far each leaf cluster's annotated tiles agree on one label",
    (COHORT, CLUSTER, *_PURITY),
)

GROUP_PURITY = Table(
    "group_purity",
    "As cluster_purity, with labels merged by [annotations] groups and comparisons",
    (COHORT, _GROUPING, CLUSTER, *_PURITY),
)

PURITY_SUMMARY = Table(
    "purity_summary",
    "The share of annotated tiles in leaf clusters over 90% pure, overall and by label",
    (
        COHORT,
        _GROUPING,
        Column("n_clusters", "INTEGER", "Leaf clusters that hold annotated tiles"),
        *_SHARES,
    ),
)

PURITY_CURVE = Table(
    "purity_curve",
    "As purity_summary, for fresh k-means fits, judged on a sample of annotated tiles",
    (COHORT, _GROUPING, Column("n_clusters", "INTEGER", "The k of the fit"), *_SHARES),
)


@step(
    group="annotations",
    needs=lambda study: [
        "cohort_slides",
        "tile_annotations",
        "tile_clusters",
        *["patients"] * bool(study.own_settings.only_patients),
    ],
    tables=[CLUSTER_PURITY, GROUP_PURITY, PURITY_SUMMARY, PURITY_CURVE],
    inputs=lambda context: context.settings.annotations.model_dump(),
)
def cluster_purity(context: Context) -> Output:
    """How far each cluster's tiles agree on a label from the annotation files."""
    files = context.require("tile_annotations").table("annotation_files")
    if not (annotated := _annotated_tiles(context)):
        raise context.blocked("tile_annotations")
    context.require("tile_clusters")
    study, review = context.study, context.plan.review
    results = [e.result for e in slides_of(context).usable if count_selected(study, e.result)]
    tables, notes = _purity_tables(study, review, results, annotated)
    if failed := files.filter(status="failed")["file"].to_list():
        notes.append(f"Purity leaves out annotation files that failed: {some_of(failed)}.")
    return Output(
        {name: t.with_columns(cohort=pl.lit(context.cohort.name)) for name, t in tables.items()},
        notes=notes,
        metadata={"tiles in pure clusters": tables["purity_summary"].to_dicts()},
    )


def _annotated_tiles(context: Context) -> Annotated:
    """Keep the annotated tiles that the analysis uses, of the patients that it has."""
    study, slides, found = context.study, slides_of(context), []
    entries = {entry.result.result_id: entry for entry in slides.usable}
    patients = None
    if study.own_settings.only_patients:
        patients = set(context.require("patients").table("patients")["patient_id"])
    for result_id, stored in annotated_slides(context):
        entry, labels = entries[result_id], stored.table("tile_annotations")
        mask = read_mask(study, result_id, entry.result.n_tiles)
        tissue, folder = np.ones(len(mask)), result_folder(study.storage, result_id)
        if entry.result.tile_weights:
            tissue = np.array(list(map(entry.result.weight_of, read_tile_cores(folder).tolist())))
        if patients is not None:
            kept = [core for core, name in slides.patients_of(entry).items() if name in patients]
            mask &= np.isin(read_tile_cores(folder), kept)
        tile_id = labels["tile_id"].to_numpy()
        if (labels := labels.with_columns(tissue=tissue[tile_id]).filter(mask[tile_id])).height:
            found.append((result_id, labels))
    return found


def _purity_tables(
    study: Study, review: Review, results: list[SlideResult], annotated: Annotated
) -> tuple[dict[str, pl.DataFrame], list[str]]:
    """Return the tables, which lack `cohort`, and notes. `results` are all the cohort's slides."""
    settings = study.settings.annotations
    parts, row_groups = [], []
    for slide, (result_id, labels) in enumerate(annotated):
        leaves = read_clusters(study, review, result_id)["cluster"]
        tile_id = labels["tile_id"].to_numpy()
        parts.append(_count(pl.Series(leaves.take(tile_id)), labels))
        row_groups += [(slide, group) for group in np.unique(tile_id // ROW_GROUP_TILES).tolist()]
    counts = pl.concat(parts).group_by("cluster", "label").agg(pl.col("n_tiles", "tissue").sum())

    def for_each_grouping(
        counts: pl.DataFrame, measure: Callable[[pl.DataFrame], pl.DataFrame]
    ) -> pl.DataFrame:
        return pl.concat(
            measure(grouped).with_columns(grouping=pl.lit(name))
            for name, grouped in groupings(counts, settings).items()
        )

    purity, summary = (for_each_grouping(counts, of) for of in (purity_of_clusters, pure_shares))
    sample = _sample(annotated, row_groups)
    curve = [
        for_each_grouping(_count(clusters, sample), pure_shares).with_columns(n_clusters=pl.lit(k))
        for k, clusters in _partitions(study, review.model_id or "", results, sample).items()
    ]
    tables = {
        "cluster_purity": purity.filter(grouping=BY_LABEL).drop("grouping"),
        "group_purity": purity.filter(pl.col("grouping") != BY_LABEL),
        "purity_summary": summary,
        "purity_curve": pl.concat([summary.clear(), *curve]),
    }
    return tables, _notes(sorted(counts["label"].unique()), settings)


def _count(cluster: pl.Series, labels: pl.DataFrame) -> pl.DataFrame:
    by_both = labels.with_columns(cluster=cluster).group_by("cluster", "label")
    return by_both.agg(pl.col("tissue").sum(), n_tiles=pl.len().cast(pl.Int64))


def _sample(annotated: Annotated, row_groups: list[tuple[int, int]]) -> pl.DataFrame:
    """Every annotated tile is equally likely, yet the embeddings to be read are bounded."""
    rng = np.random.default_rng(0)
    chosen = defaultdict(list)
    for index in np.sort(rng.permutation(len(row_groups))[:_CURVE_ROW_GROUPS]):
        slide, group = row_groups[index]
        chosen[slide].append(group)
    tiles = pl.concat(
        labels.filter((pl.col("tile_id") // ROW_GROUP_TILES).is_in(chosen[slide])).with_columns(
            result=pl.lit(result_id)
        )
        for slide, (result_id, labels) in enumerate(annotated)
        if slide in chosen
    )
    return tiles[np.sort(rng.permutation(tiles.height)[:CURVE_TILES])].sort("result", "tile_id")


def _partitions(
    study: Study, model_id: str, results: list[SlideResult], sample: pl.DataFrame
) -> dict[int, pl.Series]:
    """Assign the sample to fresh clusters, for each k."""
    parts, corrections = [], slide_corrections(study, model_id)
    for result_id, tile_ids in sample.group_by("result", maintain_order=True).agg("tile_id").rows():
        folder, correction = result_folder(study.storage, result_id), corrections.get(result_id)
        for rows in read_chosen_embeddings(folder, np.array(tile_ids)):
            parts.append(correction.apply(rows) if correction else rows)
    points = np.concatenate(parts)
    return {
        len(centroids): pl.Series(assign(points, centroids)[0])
        for centroids in _curve_centroids(study, model_id, results)
        if len(centroids) * _LEAST_TILES_PER_CLUSTER <= len(points)
    }


def _curve_centroids(study: Study, model_id: str, results: list[SlideResult]) -> list[np.ndarray]:
    """Fitted blind to the annotations, so neither a changed file nor a split fits them again."""
    chosen = sorted(results, key=lambda result: result.result_id)[:_FIT_SLIDES]

    def compute() -> Output:
        points = draw_sample(study, chosen, max(CURVE_CLUSTERS), slide_corrections(study, model_id))
        points = points[np.random.default_rng(0).permutation(len(points))[:_FIT_TILES]]
        sizes = [k for k in CURVE_CLUSTERS if k * _LEAST_TILES_PER_CLUSTER <= len(points)]
        fits = {str(k): fit_centroids(points, k, quick=True) for k in sizes}
        return Output(files={k: fit.astype("<f4").tobytes() for k, fit in fits.items()})

    inputs = [
        "curve centroids",
        code_version(),
        [tile_set_id(study, each.result_id) for each in chosen],
        [read_harmonization(study, model_id).by_result.get(each.result_id) for each in chosen],
    ]
    stored = stored_or_computed(study, inputs, compute)
    return [np.fromfile(stored.folder / k, "<f4").reshape(int(k), -1) for k in stored.other_files]


def _notes(labels: list[str], settings: AnnotationSettings) -> list[str]:
    notes = []
    if len(labels) == 1:
        notes.append(
            f"Every annotated tile is '{labels[0]}', so every cluster is pure. If the rest of each "
            "slide is benign, say so with `elsewhere` in the cohort's annotation settings."
        )
    keys = list(map(label_key, labels))
    if alike := [label for label, key in zip(labels, keys, strict=True) if keys.count(key) > 1]:
        notes.append(f"These count as different labels, unless in one group: {some_of(alike)}.")
    named = {
        label
        for groups in (settings.groups, *settings.comparisons.values())
        for members in groups.values()
        for label in members
    }
    if absent := sorted(label for label in named if label_key(label) not in keys):
        notes.append(f"[annotations] groups labels that no tile here has: {some_of(absent)}.")
    return notes
