import json
import shutil

import duckdb
import pytest

from histo_platform.store.snapshots import snapshots
from histo_platform_tests.agreement import all_tables


def freed(study, *options):
    rows = json.loads(study.cli("gc", "--format", "json", *options).stdout)
    return {row["kind"]: row["items"] for row in rows}


def test_gc_frees_what_is_superseded_and_no_table_changes(done):
    done.set(tiles={"overlap": 0.5})
    done.update()
    storage, before = done.open().storage, all_tables(done)
    (storage / "results/.unfinished-left-by-a-kill").mkdir()
    assert freed(done, "--dry-run")["tiles and embeddings"] == 6
    assert freed(done) == {
        "tiles and embeddings": 6,
        "cluster assignments": 6,
        "tile predictions": 0,
        "cohort tables": 5,  # Slides, clusters, their tiles, fractions and provenance.
        "tile selections": 0,
        "search index": 0,
        "unfinished writes": 1,
    }
    assert len(list(storage.glob("results/*"))) == 6
    assert len(list(storage.glob("models/*/centroids.npy"))) == 2
    assert all_tables(done) == before
    assert done.update() == [] and not any(freed(done).values())


def test_gc_before_a_run_keeps_what_the_tables_still_show(done):
    before = all_tables(done)
    done.set(tiles={"overlap": 0.5})
    done.slide("p000.tiff").unlink()
    assert not any(freed(done).values())
    assert all_tables(done) == before


def stored(study, folder="tables"):
    return {path.name for path in (study.root / ".histo" / folder).iterdir()}


def relabel(study, times=4):
    """Publish several times, as a reviewer's edits do."""
    for number in range(times):
        assert study.cli("clusters", "label", "0", f"label {number}").exit_code == 0


def test_superseded_tables_go_by_themselves_and_embeddings_and_clusters_do_not(done):
    first = stored(done)
    done.set(tiles={"overlap": 0.5})
    done.update()
    relabel(done)
    settled = stored(done)
    relabel(done)
    assert len(stored(done)) == len(settled) and len(first - settled) == 5
    assert len(stored(done, "catalogs")) == 3
    assert (len(stored(done, "results")), len(stored(done, "assignments"))) == (12, 2)
    assert not done.plan().needs_publishing() and all_tables(done)["tile_clusters"]


def test_a_reader_of_the_spare_copy_keeps_its_snapshot_and_tables(done):
    snapshot = snapshots(done.open())[-1]
    used = [done.open().storage / path for path in json.loads(snapshot.uses_file.read_text())]
    with duckdb.connect(snapshot.spare, read_only=True):
        relabel(done)
        assert snapshot.folder.exists() and all(path.exists() for path in used)
    relabel(done, 1)
    assert not snapshot.folder.exists() and not all(path.exists() for path in used)


@pytest.fixture
def fits(monkeypatch):
    """Counts how often survival models are fitted, which is a cached part of their step."""
    from histo_platform.steps.survival import outcomes

    calls, fit = [], outcomes.model_outcomes
    monkeypatch.setattr(outcomes, "model_outcomes", lambda *a: calls.append(1) or fit(*a))
    return calls


def test_a_cached_part_outlasts_a_time_in_which_its_step_cannot_run(done, fits):
    table = done.add_clinical(6)
    done.update()
    table.write_text("patient_id,time_years,event\np000,soon,1\n")
    relabel(done)
    done.cli("gc")
    assert done.sql("FROM patients") == []
    done.add_clinical(6)
    done.update()
    assert done.sql("FROM patients") and len(fits) == 1


@pytest.mark.parametrize(("costly_after_seconds", "n_fits"), [(0, 2), (3600, 3)])
def test_a_superseded_part_waits_for_gc_if_it_was_slow(
    done, fits, monkeypatch, costly_after_seconds, n_fits
):
    monkeypatch.setattr("histo_platform.store.step_results._COSTLY_SECONDS", costly_after_seconds)
    for patients in (6, 5, 6):
        done.add_clinical(patients)
        relabel(done, 3 if patients == 5 else 1)
    assert len(fits) == n_fits


def test_a_deletion_that_was_cut_short_is_finished_by_the_next_publish(done, monkeypatch):
    relabel(done, 2)
    with monkeypatch.context() as killed:
        killed.setattr(shutil, "rmtree", lambda *_, **__: None)
        relabel(done, 2)
    for folder in ("tables", "catalogs"):
        assert any(name.startswith(".unfinished") for name in stored(done, folder))
    relabel(done, 1)
    assert not list(done.open().storage.glob("*/.unfinished*"))
