"""Tables of classifiers, their scores and their predictions."""

from histo_platform.store.schemas.table import SLIDE_ID, TILE_ID, Column, Table

_CLASSIFIER = Column("classifier", "VARCHAR", "The name of its folder under classifiers/")
_METHOD = Column("method", "VARCHAR", "knn or finetune")

CLASSIFIERS = Table(
    "classifiers",
    "The study's saved classifiers",
    (
        _CLASSIFIER,
        _METHOD,
        Column("encoder", "VARCHAR", "The encoder that it was built on"),
        Column("classes", "VARCHAR[]", "Its classes; of two, the second is the positive one"),
        Column("size", "INTEGER", "Side of its input in pixels"),
        Column("mpp", "DOUBLE", "Microns per pixel of that input; null if never stated"),
        Column("applied", "BOOLEAN", "Whether it scores the study's tiles"),
        Column("created", "TIMESTAMP", "When it was saved, in UTC"),
    ),
)

CLASSIFIER_SCORES = Table(
    "classifier_scores",
    "Every score that an experiment in this study has given",
    (
        Column("encoder", "VARCHAR", "The encoder, as it was named"),
        _METHOD,
        Column("train", "VARCHAR", "The training set"),
        Column("test", "VARCHAR", "The test set, or cross-validation"),
        Column(
            "auroc",
            "DOUBLE",
            "Mean over the repeats; null for a subset of one class, or k or fewer neighbours",
        ),
        Column("auroc_sd", "DOUBLE", "Standard deviation over the repeats; null for one"),
        Column("auroc_low", "DOUBLE", "Start of a 95% interval, from resampling the test groups"),
        Column("auroc_high", "DOUBLE", "Its end; both are null under ten groups"),
        Column("subset", "VARCHAR", "COLUMN=VALUE of the images scored; null for all"),
        Column("blocks", "VARCHAR", "How many blocks were fine-tuned"),
        Column("train_limit", "VARCHAR", "The tiles or slides that training was limited to"),
        Column("n_train", "INTEGER", "Images that each model was trained on, on average"),
        Column("n_test", "INTEGER", "Images scored"),
        Column("grouped_by", "VARCHAR", "What the scored images are grouped by"),
        Column("repeats", "INTEGER", "Runs that the mean is over"),
        Column("weights", "VARCHAR", "The encoder's weights file; null for the published ones"),
        Column("normalize", "VARCHAR", "How images were normalised, as under [encoder]"),
        Column("classifier", "VARCHAR", "The name that the first repeat was saved under"),
        Column("time", "TIMESTAMP", "When the experiment began, in UTC"),
        Column("settings", "JSON", "All that was asked for"),
    ),
)

TILE_PREDICTIONS = Table(
    "tile_predictions",
    "What each applied classifier makes of each tile",
    (
        _CLASSIFIER,
        SLIDE_ID,
        TILE_ID,
        Column("label", "VARCHAR", "The likeliest class"),
        Column("probability", "FLOAT", "That class's probability, or its share of the neighbours"),
        Column("score", "FLOAT", "The same of the positive class; null with over two classes"),
        Column("probabilities", "FLOAT[]", "Of every class, in the order of classifiers.classes"),
    ),
)

TABLES = (CLASSIFIERS, CLASSIFIER_SCORES, TILE_PREDICTIONS)
