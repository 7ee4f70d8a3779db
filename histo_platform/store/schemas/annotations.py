"""Tables about annotation files, how pure they find the clusters, and regions given by hand."""

from histo_platform.store.schemas.table import CLUSTER, COHORT, SLIDE_ID, TILE_ID, Column, Table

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

ANNOTATION_FILES = Table(
    "annotation_files",
    "Each file in a cohort's annotations folder, and what came of it",
    (
        COHORT,
        Column("file", "VARCHAR", "Path relative to the annotations folder"),
        SLIDE_ID,
        Column("status", "VARCHAR", "ok, failed or unused"),
        Column("reason", "VARCHAR", "Why it failed or is unused, or what was left out of it"),
        Column("n_tiles", "INTEGER", "Tiles that it labels"),
    ),
)

TILE_ANNOTATIONS = Table(
    "tile_annotations",
    "The label that annotation files give a tile; tiles without one have no row",
    (
        SLIDE_ID,
        TILE_ID,
        Column("label", "VARCHAR", "The label that covers most of the tile"),
        Column("cover", "FLOAT", "Share of the tile that it covers, 0 to 1"),
    ),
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

REGION_EMBEDDINGS = Table(
    "region_embeddings",
    "The encoder's output for regions given to `histo regions embed`",
    (
        Column("region_set", "VARCHAR", "The name under which the table of regions was given"),
        Column("region_id", "VARCHAR", "The table's region_id, or else the row's number"),
        COHORT,
        SLIDE_ID,
        Column("x", "INTEGER", "Left edge in level-0 pixels"),
        Column("y", "INTEGER", "Top edge in level-0 pixels"),
        Column("size", "INTEGER", "Side in level-0 pixels, before resampling to [tiles] size"),
        Column("embedding", "FLOAT[n]", "The encoder's own output"),
    ),
)

TABLES = (
    *(ANNOTATION_FILES, TILE_ANNOTATIONS, CLUSTER_PURITY, GROUP_PURITY),
    *(PURITY_SUMMARY, PURITY_CURVE, REGION_EMBEDDINGS),
)
