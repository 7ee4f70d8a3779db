"""Tables about self-supervised pre-training."""

from histo_platform.store.schemas.table import Column, Table

RUN = Column("run", "VARCHAR", "The run's name, and its folder under pretraining/")

PRETRAINING_RUNS = Table(
    "pretraining_runs",
    "One row per pre-training run, as of its last checkpoint",
    (
        RUN,
        Column("status", "VARCHAR", "finished, unfinished (under way or stopped) or unreadable"),
        Column("encoder", "VARCHAR", "The name to give under [encoder]"),
        Column("weights", "VARCHAR", "The weights to give there; null until it has finished"),
        Column("normalize", "VARCHAR", "The mean and std that it is trained with, as JSON"),
        Column("start_weights_hash", "VARCHAR", "SHA-256 of its first weights; null from scratch"),
        Column("step", "INTEGER", "Steps done"),
        Column("steps", "INTEGER", "Steps in all"),
        Column("n_slides", "INTEGER", "Slides that it draws tiles from"),
        Column("n_tiles", "BIGINT", "Tiles that it draws from, after balancing"),
        Column("classifier", "VARCHAR", "Whose scores balanced the tiles; null if none did"),
        Column("left_out", "VARCHAR", "Slides that could not be read, and why, as JSON"),
        Column("settings", "VARCHAR", "The settings that shape its weights, as JSON"),
        Column("code_version", "VARCHAR", "Release and source hash of the code that started it"),
    ),
)

PRETRAINING_LOG = Table(
    "pretraining_log",
    "How each pre-training run went; a row averages the steps since the one before",
    (
        RUN,
        Column("step", "INTEGER", "Steps done; the row for 0 holds only the first probe"),
        Column("loss", "DOUBLE", "Cross-entropy of the student with the teacher, in nats"),
        Column("teacher_entropy", "DOUBLE", "Of one crop's targets: 0 one-hot, 1 uniform"),
        Column("information", "DOUBLE", "Nats that targets tell of their crop; 0 in a collapse"),
        Column("feature_spread", "DOUBLE", "Of a batch's unit embeddings: 0 all alike, at most 1"),
        Column("knn_auroc", "DOUBLE", "The teacher's KNN score on the probe; null between probes"),
        Column("learning_rate", "DOUBLE", "At this step"),
        Column("tiles_per_second", "DOUBLE", "Over all processes, probes and checkpoints excluded"),
        Column("waiting", "DOUBLE", "Share of that time spent waiting for slides to be read"),
        Column("replaced", "DOUBLE", "Share of tiles that were blurred or unreadable"),
    ),
)

TABLES = (PRETRAINING_RUNS, PRETRAINING_LOG)
