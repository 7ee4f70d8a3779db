"""Names inside a study's storage folder. `result=` is a Hive partition, so DuckDB skips files."""

from pathlib import Path

TILES = "tiles.parquet"
EMBEDDINGS = "embeddings.parquet"
THUMBNAIL = "thumbnail.jpg"
CORES = "cores.json"
RESULT = "result.json"
TILE_CLUSTERS = "tile_clusters.parquet"
TILE_PREDICTIONS = "tile_predictions.parquet"
COUNTS = "counts.json"

RESULTS = "results"
ASSIGNMENTS = "assignments"
PREDICTIONS = "predictions"
TABLES = "tables"


def result_place(result_id: str) -> str:
    return f"{RESULTS}/result={result_id}"


def assignment_place(tree_id: str, result_id: str) -> str:
    return f"{ASSIGNMENTS}/{tree_id}/result={result_id}"


def prediction_place(scoring_id: str, result_id: str) -> str:
    return f"{PREDICTIONS}/{scoring_id}/result={result_id}"


def tables_place(tables_id: str) -> str:
    return f"{TABLES}/{tables_id}"


def result_folder(storage: Path, result_id: str) -> Path:
    return storage / result_place(result_id)
