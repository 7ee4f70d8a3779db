"""Dagster's UI never disagrees with SQL."""

import json
import os
import random
import shutil
from contextlib import nullcontext

import dagster as dg
import pytest

from histo_platform.defs import recording
from histo_platform.defs.history import prune_now
from histo_platform.defs.launch import Launcher
from histo_platform_tests.defs.served import Served
from histo_platform_tests.threaded_worker import start_threaded_workers

SQUARE = [[[0, 0], [900, 0], [900, 900], [0, 900], [0, 0]]]


def annotate(study, name, cohort="a", label="Tumour", ring=SQUARE):
    feature = {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": ring},
        "properties": {"classification": {"name": label}},
    }
    (folder := study.root / f"cohorts/{cohort}/annotations").mkdir(exist_ok=True)
    (file := folder / f"{name}.geojson").write_text(json.dumps([feature]))
    return file


def test_slides_that_arrive_in_two_cohorts_at_once_show_in_both(served):
    study = served.study
    for cohort, first in (("a", 0), ("b", 100)):
        study.add_slides(21, cohort, first)
        study.add_clinical(24, cohort, first)
    served.settle()
    study.add_slides(3, "a", 21), study.add_slides(3, "b", 121)
    _, first, second = served.settle()
    assert first.success and second.success
    assert study.sql("SELECT n FROM survival_summary") == [(24,), (24,)]
    served.assert_shows_the_tables()
    assert served.shown("reports", "b")["page"] == "/reports/b/index.html"


def test_a_misspelt_heading_turns_all_red_and_fixing_it_turns_all_green(served):
    study, sheet = served.study, served.study.root / "cohorts/a/slides.csv"
    study.add_clinical(6)
    annotate(study, "p000")
    served.settle()
    sheet.write_text("file,pateint\np000.tiff,x\n")
    (run,) = served.settle()
    assert not run.success and set(served.statuses("embeddings").values()) == {"FAILED"}
    assert served.statuses("reports") == served.statuses("cluster_fractions") == {"a": "FAILED"}
    served.assert_shows_the_tables()
    assert "p005.tiff: slides.csv" in served.shown("cohort_slides", "a", True)["failed slides"]
    sheet.unlink()
    (run,) = served.settle()
    assert run.success and served.done("cluster_purity") == served.done("reports") == {"a"}
    served.assert_shows_the_tables()
    # The UI shows a red banner for as long as the last run that planned a partition has failed.
    planned = served.instance.get_latest_planned_materialization_info(
        dg.AssetKey("slides"), min(served.done("slides"))
    )
    record = served.instance.get_run_record_by_id(planned.run_id)
    assert record.dagster_run.is_success and record.start_time and record.end_time


def test_a_removed_table_is_missing_and_a_failed_run_reddens_only_what_failed(served):
    table = served.study.add_clinical(6)
    served.settle()
    table.write_text("patient_id,time_years,event\np000,soon,1\n")
    (run,) = served.settle()
    assert (
        not run.success and "soon" in served.shown("patients", "a", observed=True)["failed because"]
    )
    assert served.statuses("cluster_purity") == {"a": None}
    assert served.statuses("survival_models") == {"a": "FAILED"}
    table.unlink()
    served.settle()
    assert served.statuses("patients") == served.statuses("reports") == {"a": None}
    assert served.settle() == []


def test_an_edit_outside_any_run_is_recorded_without_one(served):
    before = served.shown("cluster_fractions", "a")["clusters"].records
    assert served.study.cli("clusters", "artefact", "0").exit_code == 0
    assert served.settle() == []
    assert len(served.shown("cluster_fractions", "a")["clusters"].records) == len(before) - 1
    assert served.tick("changed_cohorts").skip_message == "The tables are up to date."
    assert served.unsynced() == []


def changes(study, rng):
    cohort = rng.choice("ab")
    folder, number = study.root / "cohorts" / cohort, rng.randrange(8)
    first = {"a": 0, "b": 100}[cohort]
    name = f"p{first + number:03d}"
    slide, sheet = study.slide(f"{name}.tiff", cohort), folder / "slides.csv"
    some = sorted(slide.parent.iterdir())
    return {
        "arrive": lambda: study.add_slide(slide.name, rng.randrange(1000), cohort),
        "remove": lambda: some[2:] and rng.choice(some).unlink(),
        "damage": lambda: slide.write_bytes(rng.randbytes(99)),
        "copy": lambda: (
            shutil.copy(some[0], slide.with_name(f"copy{number}.tiff"))
            if some[0].name != f"copy{number}.tiff"
            else None
        ),
        "break sheet": lambda: sheet.write_text("file,pateint\nx,y\n"),
        "write sheet": lambda: sheet.write_text(
            "file,patient_id\n" + "".join(f"{s.name},q{rng.randrange(3)}\n" for s in some)
        ),
        "remove sheet": lambda: sheet.unlink(missing_ok=True),
        "write table": lambda: study.add_clinical(number + 1, cohort, first),
        "break table": lambda: (folder / "clinical.csv").write_text(
            "patient_id,time_years,event\np,x,1\n"
        ),
        "remove table": lambda: (folder / "clinical.csv").unlink(missing_ok=True),
        "annotate": lambda: annotate(study, some[-1].stem, cohort),
        "break annotation": lambda: annotate(study, some[-1].stem, cohort).write_text("{"),
        "remove annotations": lambda: shutil.rmtree(folder / "annotations", ignore_errors=True),
        "label": lambda: study.cli("clusters", "label", number % 3, f"x{number}"),
        "artefact": lambda: study.cli("clusters", "artefact", number % 3),
        "settings": lambda: study.set(**{"analyses.coarse": {"clusters": {"k": 2 + number % 2}}}),
    }


@pytest.mark.parametrize("seed", range(3))
def test_after_any_changes_each_partition_shows_what_the_tables_hold(
    done, instance, months_later, seed
):
    rng, history = random.Random(seed), []
    done.add_slides(3, "b", 100)
    done.set(**{"analyses.coarse": {"clusters": {"k": 2}}})
    served = Served(done, instance)
    for _ in range(6):
        for _ in range(3):
            history.append(name := rng.choice(sorted(possible := changes(done, rng))))
            possible[name]()
        print(history)
        served.settle()
        served.assert_shows_the_tables()
        served.assert_shows_the_tables("coarse")
        assert served.unsynced() == []
        prune_now(done.open())
        served.assert_shows_the_tables()
    assert served.settle() == []


@pytest.fixture
def run(done, monkeypatch):
    """`histo run`, which returns whether it read Dagster's record of the slides."""
    monkeypatch.setattr("histo_platform.defs.update.start_workers", start_threaded_workers)
    monkeypatch.setattr("histo_platform.defs.update.early_process", nullcontext)
    read, read_record = [], recording._read_record

    def noting(instance, location, key, expected):
        read.append(key.path[-1])
        return read_record(instance, location, key, expected)

    def run():
        read.clear()
        done.cli("run")
        return "embeddings" in read

    monkeypatch.setattr(recording, "_read_record", noting)
    return run


def test_a_run_reads_the_record_of_all_slides_only_if_more_than_new_ones_changed(served, run):
    study = served.study
    study.add_slide("first.tiff", 50)
    assert run()
    study.add_slide("second.tiff", 51)
    assert not run()
    served.settle()
    study.add_slide("after a tick.tiff", 53)
    assert not run()
    served.assert_shows_the_tables()
    served.instance.wipe_assets([dg.AssetKey("tiles")])
    study.add_slide("third.tiff", 52)
    assert run()
    served.assert_shows_the_tables()


def test_a_copy_that_is_read_again_beside_a_new_slide_still_shows_as_a_copy(served, run):
    study = served.study
    shutil.copy(study.slide("p000.tiff"), study.slide("p000_copy.tiff"))
    run()
    os.utime(study.slide("p000_copy.tiff"), (1e9, 1e9))
    study.add_slide("new.tiff", 51)
    run()
    served.assert_shows_the_tables()


def test_the_slides_of_a_deleted_run_are_recorded_again(served, run):
    served.study.add_slide("new.tiff", 50)
    run()
    served.settle()
    (embedding,) = served.instance.get_runs(dg.RunsFilter(job_name="embed_slides"))
    served.instance.delete_run(embedding.run_id)
    served.settle()
    served.assert_shows_the_tables()


def test_a_sensor_finds_an_asset_that_was_wiped_during_a_run(served, run, monkeypatch):
    def wipe_and_embed(launcher, work, embed=Launcher.embed):
        served.instance.wipe_assets([dg.AssetKey("tiles")])
        embed(launcher, work)

    served.study.add_slide("first.tiff", 50)
    run()
    monkeypatch.setattr(Launcher, "embed", wipe_and_embed)
    served.study.add_slide("second.tiff", 51)
    run()
    served.settle()
    served.assert_shows_the_tables()


def test_after_any_changes_and_runs_each_partition_shows_what_the_tables_hold(served, run):
    rng, study = random.Random(0), served.study
    study.add_slides(3, "b", 100)
    for name in ["arrive", "copy", "write sheet", "arrive", "damage", "break sheet", "arrive"]:
        changes(study, rng)[name]()
        run()
        served.assert_shows_the_tables()
