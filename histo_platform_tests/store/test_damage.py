"""A stored file that is deleted or cut short is computed again, or else named."""

import shutil
import sys

import pytest

from histo_platform.ingest.plan import make_plan
from histo_platform_tests.studies import SmallStudy

TABLES = ("slides", "tiles", "embeddings", "tile_clusters", "cluster_fractions", "tile_predictions")
READ_ALL = "FROM embeddings NATURAL JOIN tiles NATURAL JOIN tile_clusters"
FILES = [
    "results/*/embeddings.parquet",
    "results/*/tiles.parquet",
    "results/*/result.json",
    "assignments/*/*/tile_clusters.parquet",
    "assignments/*/*/counts.json",
    "tables/*/cluster_fractions.parquet",
    "tables/*/contents.json",
    "records/*.json",
    "catalogs/*/summary.json",
    "catalogs/*/seen.json",
    "catalogs/*/histo.duckdb",
]


def delete(file):
    file.unlink()


def cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def rows(study):
    counts = [study.one(f"SELECT count(*) FROM (FROM {table} ORDER BY ALL)") for table in TABLES]
    return counts, study.sql("FROM cluster_fractions ORDER BY ALL")


@pytest.mark.parametrize("harm", [delete, cut])
def test_the_next_run_computes_it_again(done, harm):
    before = rows(done)
    for pattern in FILES:
        for file in list((done.root / ".histo").glob(pattern)):
            harm(file)
        done.update()
        assert rows(done) == before, pattern
        assert done.cli("sql", READ_ALL).exit_code == 0, pattern
        assert "up to date" in done.cli("status").stdout


def test_status_and_sql_say_so_and_only_that_slide_is_embedded_again(done):
    file, name = done.sql("SELECT file, result_id FROM slides NATURAL JOIN slide_provenance")[0]
    cut(done.root / f".histo/results/result={name}/embeddings.parquet")
    assert "`histo run` computes it again" in done.cli("sql", "FROM embeddings").output
    assert "stale" in done.cli("status").stdout
    assert "stored files damaged" in done.cli("run", "--dry-run").stdout
    assert done.update() == [file]


def test_predictions_are_computed_again(done):
    for line in (
        "clusters label 0 x",
        "clusters label 1 y",
        "classifier knn --train a:labels --k 3",
        "classifier predict",
    ):
        assert done.cli(*line.split()).exit_code == 0
    before = done.sql("FROM tile_predictions ORDER BY ALL")
    cut(next(done.root.glob(".histo/predictions/*/*/*.parquet")))
    assert done.cli("run").exit_code == 0
    assert done.sql("FROM tile_predictions ORDER BY ALL") == before


def test_imported_embeddings_are_named_since_they_cannot_be_computed_again(done, tmp_path):
    assert done.cli("export", "h5", "--out", tmp_path / "h5").exit_code == 0
    other = SmallStudy(tmp_path / "other")
    bring_in = ("import", "h5", tmp_path / "h5/a", "--cohort", "a")
    assert other.cli(*bring_in).exit_code == 0
    shutil.rmtree(next(other.root.glob(".histo/results/*")))
    lost = other.cli("run")
    assert lost.exit_code == 1 and "cannot be computed again. Import them again" in lost.output
    assert other.cli(*bring_in).exit_code == 0
    assert set(other.statuses().values()) == {"ok"}

    (record := next(other.root.glob(".histo/records/*"))).write_bytes(b"")
    lost = other.cli("run")
    assert lost.exit_code == 1 and f"{record} is damaged" in lost.output
    assert other.cli(*bring_in).exit_code == 0 and other.cli("run").exit_code == 0
    assert other.one("SELECT count(DISTINCT slide_id) FROM embeddings") == 6


def test_a_damaged_file_that_holds_a_users_choice_is_named(done):
    (file := done.root / ".histo/applied-classifiers.json").write_text("[{")
    refused = done.cli("run")
    assert refused.exit_code == 1 and f"{file} is damaged" in refused.output


@pytest.mark.parametrize("program", [sys.executable, "false"])
def test_a_large_study_is_checked_in_another_process_or_here_if_that_fails(
    done, monkeypatch, program
):
    monkeypatch.setattr("histo_platform.store.checking.LEAST_FOR_A_PROCESS", 1)
    monkeypatch.setattr(sys, "executable", program)
    assert not make_plan(done.open(), verify=True).damaged
    file = min(done.root.glob(".histo/assignments/*/*/tile_clusters.parquet"))
    file.write_bytes(file.read_bytes()[:-1])
    (place,) = make_plan(done.open(), verify=True).damaged
    assert done.root / ".histo" / place == file.parent
