"""The step that fits or keeps the cluster model, and counts the tiles in its clusters."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from histo_platform.settings.analysis import MAIN
from histo_platform.steps.clusters.assigning import assign_slides
from histo_platform.steps.clusters.fitting import update_model
from histo_platform.steps.clusters.harmonizing import update_corrections
from histo_platform.steps.clusters.parts import leaf_counts, store_parts
from histo_platform.steps.clusters.suggestions import suggest_labels
from histo_platform.steps.cohort_slides import CohortSlides, slides_of
from histo_platform.steps.sites.explained import (
    clusters_follow_origin,
    dominant_sites,
    explained_shares,
)
from histo_platform.steps.step import Context, Need, Skipped, shared, shown, step
from histo_platform.store.assignments import Counts, assignment_id
from histo_platform.store.cluster_models import Coverage, write_coverage
from histo_platform.store.files import digest
from histo_platform.store.frames import typed_frames
from histo_platform.store.reviewed_clusters import Review
from histo_platform.store.snapshots import published_paths
from histo_platform.store.split_parts import Pack, PartCounts
from histo_platform.store.step_results import Output, Stored
from histo_platform.store.tables import (
    CLUSTER,
    SLIDE_ID,
    TILE_ID,
    Column,
    Table,
)

Row = dict[str, Any]

CLUSTERS = Table(
    "clusters",
    "The clusters of the analysis's k-means model, which all cohorts share",
    (
        CLUSTER,
        Column("parent", "VARCHAR", "The cluster that this one was split from, if any"),
        Column("n_tiles", "BIGINT", "Tiles in it or in its parts, over all cohorts"),
        Column("label", "VARCHAR", "Its own label or its parent's; NULL for an artefact"),
        Column("is_leaf", "BOOLEAN", "False once it has been split"),
        Column("artefact", "BOOLEAN", "Marked as an artefact, and so left out of fractions"),
        Column("n_patients", "INTEGER", "Patients with a tile in it"),
        Column("suggested_label", "VARCHAR", "Its tiles' commonest label before the last refit"),
        Column("suggested_share", "DOUBLE", "Share of its tiles that had that label"),
        Column("dominant_site", "VARCHAR", "A site that gave 90% of it, allowing for sites' sizes"),
        Column("dominant_site_share", "DOUBLE", "Share of its tiles that are from that site"),
    ),
)

TILE_LABELS = Table(
    "tile_labels",
    "The label of each tile whose cluster has one. Artefacts have none",
    (SLIDE_ID, TILE_ID, Column("label", "VARCHAR", "Its cluster's label, own or inherited")),
    kind="view by result",
    query="SELECT slide_id, tile_id, label FROM {schema}.tile_clusters "
    "JOIN {schema}.clusters USING (cluster) WHERE label IS NOT NULL",
)


@step(
    group="clusters",
    needs=lambda study: [
        "cohort_slides",
        Need("label_history", analysis=MAIN),
        *["tile_selection"] * bool(study.own_settings.only_tiles),
    ],
    tables=[CLUSTERS, TILE_LABELS],
    per_cohort=False,
    inputs=None,
    kinds=["scikitlearn", "duckdb"],
)
def clusters(context: Context) -> Output:
    """The mini-batch k-means model that all cohorts share, with its splits and labels. It is
    refitted when its cohorts have grown by half, unless it is frozen.
    """
    study = context.study
    if study.own_settings.only_tiles:
        context.require("tile_selection")
    update = update_model(context.plan)
    context.evaluation.reread_clusters()
    if not (model := update.model):
        raise Skipped(update.waiting_for)
    review = context.plan.review
    cohorts = [cohort for cohort in context.cohorts if cohort.get("cohort_slides")]
    entries = [entry for cohort in cohorts for entry in slides_of(cohort).usable]
    harmonization = update_corrections(context.plan, model, entries)
    counts = {name: own for cohort in cohorts for name, own in counts_of(cohort).items()}
    tile_sets = {
        e.slide.content_hash or "": assignment_id(study, review, e.result.result_id)
        for e in entries
    }
    packs = [pack.path for cohort in cohorts for pack in packs_of(cohort)]
    write_coverage(study, model.model_id, coverage := Coverage(model.model_id, tile_sets, packs))
    suggested = suggest_labels(study, review, coverage)
    effects = explained_shares(entries, counts, len(review.leaves))
    dominated = dominant_sites(entries, counts, review)
    rows = cluster_rows(review, list(map(slides_of, cohorts)), counts, suggested)
    rows = [row | dominated.get(row["cluster"], {}) for row in rows]
    return Output(
        typed_frames([CLUSTERS], {CLUSTERS.name: rows}),
        facts={
            "model": asdict(model),
            "site_effects": effects,
            "tile_sets": digest(tile_sets),
            "exploratory": review.exploratory,
        },
        metadata={
            "clusters": model.k,
            "labelled": sum(bool(review.nodes[leaf].label) for leaf in review.leaves),
            "fitted on": ", ".join(model.fit_on),
            "slides at the fit": model.n_slides,
            "tiles at the fit": model.n_tiles,
            "tiles sampled": model.n_sampled,
            "review app": shown("review app"),
            "frozen": context.plan.models.frozen,
        },
        status={
            "model_id": model.model_id,
            "tree_id": review.tree_id,
            "corrections_id": digest(harmonization.by_result),
            "warning": clusters_follow_origin(effects, review.harmonized),
        },
    )


@shared
def counts_of(context: Context) -> dict[str, Counts]:
    """Count each slide's tiles in each leaf, by result. Slides new to the model are assigned."""
    review, counts = context.plan.review, _counts_before_splits(context)
    if not review.splits:
        return counts
    parts: dict[str, PartCounts] = {name: [] for name in counts}
    for pack in packs_of(context):
        for key, own in zip(pack.slides, pack.counts, strict=True):
            parts[key.rpartition("/")[2]] += own
    return {name: leaf_counts(review, own, parts[name]) for name, own in counts.items()}


@shared
def packs_of(context: Context) -> list[Pack]:
    """List the stored parts of the cohort's split clusters. Missing ones are stored first."""
    _counts_before_splits(context)
    slides = {entry.slide.slide_id: entry.result.result_id for entry in slides_of(context).usable}
    return store_parts(context.study, context.plan.review, slides)


@shared
def _counts_before_splits(context: Context) -> dict[str, Counts]:
    names = [entry.result.result_id for entry in slides_of(context).usable]
    intact = set(published_paths(context.study)) - context.plan.damaged
    return assign_slides(context.study, context.plan.review, names, intact)


def cluster_rows(
    review: Review,
    cohorts: list[CohortSlides],
    by_result: Mapping[str, Counts],
    suggested: Stored | None,
) -> list[Row]:
    """A split cluster counts the tiles and patients of all its parts."""
    n_tiles: Counter[str] = Counter()
    patients: dict[str, set[tuple[str, str]]] = {name: set() for name in review.nodes}
    for cohort in cohorts:
        for entry in cohort.usable:
            counts, patient_of = by_result[entry.result.result_id], cohort.patients_of(entry)
            people = {core: (cohort.name, patient) for core, patient in patient_of.items()}
            for core, leaf, n in zip(counts.core, counts.leaf, counts.n_tiles, strict=True):
                n_tiles[review.leaves[leaf]] += n
                if core in people:
                    patients[review.leaves[leaf]].add(people[core])
    for node in reversed(review.nodes.values()):
        if node.parent:
            n_tiles[node.parent] += n_tiles[node.name]
            patients[node.parent] |= patients[node.name]
    return [
        {
            "cluster": node.name,
            "parent": node.parent,
            "n_tiles": n_tiles[node.name],
            "label": node.label,
            "is_leaf": not node.children,
            "artefact": node.artefact,
            "n_patients": len(patients[node.name]),
            **(suggested.facts.get(node.name, {}) if suggested and not node.artefact else {}),
        }
        for node in review.nodes.values()
    ]
