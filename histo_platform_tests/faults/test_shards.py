"""`histo run --shard`: processes that share only a disk, and may be stopped at any time."""

import os
import shutil
import signal
from contextlib import ExitStack

import dagster as dg
import pytest

from histo_platform.cli import sharding
from histo_platform.defs.instance import dagster_home, open_home
from histo_platform.machine import cpu_count
from histo_platform.store.records import every_record, read_records
from histo_platform_tests.agreement import all_tables
from histo_platform_tests.processes import (
    are_gone,
    family,
    histo,
    reserved_port,
    wait_for,
    with_stuck_worker,
)
from histo_platform_tests.threaded_worker import start_threaded_workers


@pytest.fixture(autouse=True)
def quick_workers(monkeypatch):
    """Shards in this process have their worker in a thread."""
    monkeypatch.setattr(sharding, "start_local_workers", start_threaded_workers)


def run_shard(study, shard, *options):
    """Run a shard in this process, and return the records that it added or changed."""
    before = dict(every_record(study.open()))
    result = study.cli("run", "--shard", shard, *options)
    assert result.exit_code == ("Failed: " in result.output), result.output
    return [record for file, record in every_record(study.open()) if before.get(file) != record]


def count_embedded(study):
    return sum(bool(record.result) for record in read_records(study.open()).values())


def test_stopped_shards_keep_what_they_finished_and_a_plain_run_does_the_rest(
    fresh, undisturbed, tmp_path
):
    study, stopped = fresh(), {}
    study.set(compute={"ray_address": f"127.0.0.1:{reserved_port()}"})  # Which shards leave alone.
    storage = study.open().storage
    with ExitStack() as stack:
        for number, stop in ((1, signal.SIGKILL), (2, signal.SIGTERM)):
            (folder := tmp_path / stop.name).mkdir()
            shard = histo(study, "run", "--shard", f"{number}/3", env=with_stuck_worker(folder))
            stopped[stop] = stack.enter_context(shard)
        wait_for(lambda: len(list(tmp_path.glob("*/is stuck"))) == 2, "two shards to be midway")
        wait_for(lambda: count_embedded(study) == 2, "the first slide of each")
        with study.open().writing(on_wait=lambda: pytest.fail("a shard is the writer")):
            assert len(run_shard(study, "3/3")) in (8, 9)
        assert not [p for p in storage.iterdir() if p.name in ("dagster", "catalogs", "running")]

        for command in (["gc"], ["forget", "p000", "--cohort", "a", "--yes"]):
            refused = study.cli(*command)
            assert refused.exit_code == 2 and "Wait for the shards" in refused.output
        assert len(list(storage.glob("results/.unfinished-*"))) == 2
        for stop, shard in stopped.items():
            processes = family(shard.pid)
            shard.send_signal(stop)
            log = shard.communicate()[0]
            assert " runs on " in log and "Traceback" not in log and shard.returncode == -stop
            wait_for(lambda: are_gone(processes), "the worker to follow")  # noqa: B023

    assert len(run_shard(study, "2/3")) in (6, 7, 8)
    assert study.cli("gc").exit_code == 0 and not list(storage.glob("results/.unfinished-*"))
    left = 25 - len(read_records(study.open()))
    study.set(compute={"ray_address": None})
    finish = study.cli("run")
    assert left in (6, 7, 8) and f"{left} slides to process" in finish.output
    assert all_tables(study) == undisturbed
    with open_home(dagster_home(study.open())) as instance:
        slides = dict(study.sql("SELECT slide_id, status = 'ok' FROM slides"))
        partitions = dg.DynamicPartitionsDefinition(name="slide")
        shown = instance.get_status_by_partition(dg.AssetKey("embeddings"), [*slides], partitions)
    assert {key: status.value for key, status in shown.items()} == {
        key: "MATERIALIZED" if is_ok else "FAILED" for key, is_ok in slides.items()
    }


def test_shares_are_even_in_bytes_and_stay_so_when_shards_start_late(done):
    for number, rows in enumerate([24, 12, 12, *[3] * 8]):
        done.add_slide(f"new{number}.tiff", 50, rows=rows, nuclei=0.2 + number / 1000)
    shares = [run_shard(done, "3/3")]
    done.add_slide("late.tiff", 70, rows=30)
    shares += [run_shard(done, "1/3"), run_shard(done, "2/3")]
    files = [record.file for share in shares for record in share]
    assert len(files) == len(set(files)) == 12 and not done.plan().cohorts[0].pending
    sizes = [sum(r.size for r in share if r.file != "late.tiff") for share in shares]
    assert max(sizes) - min(sizes) <= max(
        r.size for s in shares for r in s if r.file == "new3.tiff"
    )
    assert run_shard(done, "1/3") == []


def test_shards_embed_every_cohort_for_every_analysis_and_store_copies_once(study):
    (slide,) = study.add_slides(1)
    study.slide("copy.tiff", "b").parent.mkdir(parents=True)
    shutil.copy(slide, study.slide("copy.tiff", "b"))
    study.set(
        **{"analyses.mean": {"encoder": {"pooling": "mean"}}, "analyses.k": {"clusters": {"k": 3}}}
    )
    first, second = (run_shard(study, f"{number}/2") for number in (1, 2))
    assert sorted([r.cohort for r in share] for share in (first, second)) == [["a"] * 2, ["b"] * 2]
    assert len(list(study.open().storage.glob("results/*"))) == 2
    assert study.update() == [] and study.one("SELECT count(*) FROM mean.slides") == 2


def test_a_shard_keeps_what_a_run_beside_it_has_committed(done, monkeypatch):
    def start_after_a_run(work):
        done.set(tiles={"sample": 5})
        done.update()
        return start_threaded_workers(work)

    done.add_slide("new.tiff", 50)
    monkeypatch.setattr(sharding, "start_local_workers", start_after_a_run)
    assert {record.result.sample for record in run_shard(done, "1/1")} == {5}
    assert not done.plan().cohorts[0].pending


def test_a_shard_names_a_failed_slide_and_tries_it_again_only_on_request(done):
    done.add_slide("unscaled.tiff", 99, mpp=None)
    results = [done.cli("run", "--shard", "1/1", *more) for more in ([], [], ["--retry"])]
    assert [result.exit_code for result in results] == [1, 0, 1]
    assert "Failed: a/unscaled.tiff" in results[0].output


def test_a_shard_does_not_bring_back_a_forgotten_patient(done, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    done.add_slide("new.tiff", 50)
    assert len(run_shard(done, "1/1")) == 1
    assert done.cli("forget", "new", "--cohort", "a", "--yes").exit_code == 0
    assert not (done.open().storage / "shards").exists()
    assert run_shard(done, "1/1") == []
    assert len(list(done.open().storage.glob("results/*"))) == 6


@pytest.mark.parametrize("shard", ["0/16", "17/16", "1/0", "3", "/16", "-1/4", "a/b", "1/999999"])
def test_a_wrong_shard_is_refused(study, shard):
    result = study.cli("run", "--shard", shard)
    assert result.exit_code == 2 and "counts from 1" in result.output


def test_a_shard_is_not_a_dry_run(study):
    result = study.cli("run", "--shard", "1/2", "--dry-run")
    assert result.exit_code == 2 and not study.open().storage.exists()


def test_fetching_weights_checks_each_encoder_and_embeds_nothing(study):
    study.add_slides(1)
    shutil.copy(study.root / "tiny.pth", study.root / "other.pth")
    study.set(**{"analyses.other": {"encoder": {"weights": "other.pth"}}})
    result = study.cli("run", "--fetch-weights")
    assert result.exit_code == 0 and "tiny.pth" in result.output and "other.pth" in result.output
    assert not read_records(study.open())
    (study.root / "other.pth").write_bytes(b"cut short")
    assert study.cli("run", "--fetch-weights").exit_code == 2


@pytest.mark.parametrize("name", ["SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"])
def test_a_job_uses_no_more_cores_than_it_was_given(monkeypatch, name):
    monkeypatch.setattr("joblib.cpu_count", lambda: 64)
    monkeypatch.setattr(os, "environ", {name: "3"})
    assert cpu_count.__wrapped__() == 3
    os.environ[name] = "128"
    assert cpu_count.__wrapped__() == 64
