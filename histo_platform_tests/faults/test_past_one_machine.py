"""A real Ray cluster and a real PostgreSQL server, both started here, on loopback."""

import itertools
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import Mock

import pytest

from histo_platform.defs.instance import dagster_home, open_home
from histo_platform_tests.agreement import all_tables
from histo_platform_tests.defs.served import Served
from histo_platform_tests.processes import (
    family,
    histo,
    kill_all,
    reserved_port,
    started,
    wait_for,
    with_startup_code,
    with_stuck_worker,
)

# `ray start` adds no second node to a cluster that is kept on loopback; Ray's test cluster does.
TWO_NODES = """
import os, sys, time
from ray.cluster_utils import Cluster

# The GPU is only counted: the actors find none, and use the CPU.
options = dict(node_ip_address="127.0.0.1", num_gpus=1, num_cpus=0, object_store_memory=10**8)
cluster = Cluster()
cluster.add_node(include_dashboard=False, **options)
os.environ["PYTHONPATH"] = sys.argv[1]
second = cluster.add_node(**options)
print("started", cluster.address, second.all_processes["raylet"][0].process.pid, flush=True)
time.sleep(3600)
"""


@pytest.fixture
def ray_cluster(tmp_path):
    """Two nodes. The second one's worker gets stuck at its second slide."""
    pytest.importorskip("ray", reason="needs the ray extra")
    # Short, because Ray keeps its sockets there.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        # Without this file, Ray's head asks cloud metadata services where it is running.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        environment = os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            # With statistics off, the head still reports that they are. Now it has no address to.
            "RAY_USAGE_STATS_REPORT_URL": "",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        command = [sys.executable, "-c", TWO_NODES, with_stuck_worker(tmp_path)["PYTHONPATH"]]
        with started(command, env=environment) as cluster:
            _, address, pid = next(n for n in cluster.stdout if n.startswith("started")).split()
            yield address, environment, int(pid)


def test_a_run_on_ray_that_loses_a_machine_gives_the_tables_of_a_local_run(
    ray_cluster, fresh, undisturbed, tmp_path
):
    address, environment, second_node = ray_cluster
    study = fresh()
    study.set(compute={"ray_address": address})
    with histo(study, "run", "--format=json", env=environment, stderr=subprocess.PIPE) as run:
        wait_for((tmp_path / "is stuck").exists, "the second node to be midway")
        kill_all(family(second_node))
        summary, log = run.communicate(timeout=180)
    assert "starting another" in log and "Traceback" not in log
    assert json.loads(summary)[0]["ok"] == 24
    assert all_tables(study) == undisturbed


def test_a_notice_that_is_printed_after_the_run_stays_out_of_the_summary(done, tmp_path):
    """Ray may report a lost machine only as the process exits."""
    code = "import atexit; atexit.register(print, 'A node has died.')"
    options = {"env": with_startup_code(tmp_path, code), "stderr": subprocess.PIPE}
    with histo(done, "run", "--format=json", **options) as run:
        summary, log = run.communicate(timeout=180)
    assert json.loads(summary)[0]["ok"] == 6
    assert "A node has died." in log


def test_an_address_where_nothing_listens_is_refused_quickly(done):
    pytest.importorskip("ray", reason="needs the ray extra")
    done.add_slide("new.tiff", 50)
    done.set(compute={"ray_address": f"127.0.0.1:{reserved_port()}"})
    result = done.cli("run")
    assert result.exit_code == 2 and "nothing answers there" in result.output


@pytest.mark.parametrize(
    ("device", "workers"), [("auto", [("auto", "GPU")] * 4), ("cpu", [("cpu", "node:127.0.0.1")])]
)
def test_a_clusters_gpus_are_left_alone_when_the_cpu_is_asked_for(
    done, monkeypatch, device, workers
):
    ray = pytest.importorskip("ray", reason="needs the ray extra")
    from histo_platform.ingest import embed

    resources = {"CPU": 8, "GPU": 4}
    node = {"Alive": True, "Resources": resources, "NodeManagerAddress": "127.0.0.1"}
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "cluster_resources", lambda: resources)
    monkeypatch.setattr(ray, "nodes", lambda: [node])
    monkeypatch.setattr(embed, "Supervisor", lambda launchers, timeout: launchers)
    done.set(compute={"ray_address": "127.0.0.1:1", "device": device})
    launchers = embed.start_workers(embed.Workload([done.plan()], {}))
    assert [(launch.args[0].device, launch.args[1]) for launch in launchers] == workers


def test_a_run_stops_and_fails_no_slide_when_the_clusters_last_gpu_is_lost(done, monkeypatch):
    ray = pytest.importorskip("ray", reason="needs the ray extra")
    from histo_platform.ingest.workers import on_ray

    stand_in = Mock(exceptions=ray.exceptions, **{"nodes.return_value": []})
    stand_in.cluster_resources.side_effect = itertools.chain([{"GPU": 1}], itertools.repeat({}))
    # The actor never starts, and so answers only once it is killed.
    stand_in.wait.side_effect = [([], []), ray.exceptions.RayError]
    monkeypatch.setattr(on_ray, "ray", stand_in)
    done.add_slide("new.tiff", 50)
    done.set(compute={"ray_address": "127.0.0.1:1"})
    result = done.cli("run")
    assert result.exit_code == 2 and "no GPU left" in result.output
    assert [slide.stale for slide in done.plan().cohorts[0].pending] == ["new"]


@pytest.fixture
def postgres_url():
    pytest.importorskip("dagster_postgres", reason="needs the postgres extra")
    installed = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))]
    if not (initdb := next(filter(None, installed), None)):
        pytest.skip("needs PostgreSQL's server programs")
    as_user = {"user": "nobody"} if os.geteuid() == 0 else {}  # The server refuses root.
    with tempfile.TemporaryDirectory() as folder:
        if as_user:
            shutil.chown(folder, "nobody")
        options = {"cwd": folder, **as_user}
        create = [initdb, "--no-sync", "--auth=trust", "--username=histo", "-EUTF8", "data"]
        subprocess.run(create, check=True, capture_output=True, **options)
        port = reserved_port()
        serve = [
            Path(initdb).with_name("postgres"),
            "-Ddata",
            "-h127.0.0.1",
            f"-p{port}",
            f"-k{folder}",
        ]
        with started(serve, **options) as server:
            assert any("ready to accept connections" in line for line in server.stdout)
            yield f"postgresql://histo@127.0.0.1:{port}/postgres"
            server.terminate()
            server.wait()


def test_dagsters_history_can_live_in_postgresql(done, postgres_url, months_later):
    import sqlalchemy

    done.set(dagster={"postgres_url": postgres_url})
    done.add_slide("new.tiff", 50)
    assert done.command("run").returncode == 0
    with open_home(dagster_home(done.open())) as instance:
        assert type(instance.run_storage).__name__ == "PostgresRunStorage"
        with instance.run_storage.connect() as database:
            runs = database.execute(sqlalchemy.text("SELECT pipeline_name, status FROM runs")).all()
    assert sorted(runs) == [("analyse_cohorts", "SUCCESS"), ("embed_slides", "SUCCESS")]
    assert len(done.statuses()) == 7

    for patients in (5, 6):
        done.add_clinical(patients)
        assert done.cli("run").exit_code == 0
    assert "Deleted 1 old run " in done.cli("gc").output
    with open_home(dagster_home(done.open())) as instance:
        Served(done, instance).assert_shows_the_tables()


def test_a_database_that_is_down_is_named_without_its_password(done):
    pytest.importorskip("dagster_postgres", reason="needs the postgres extra")
    done.set(
        dagster={"postgres_url": f"postgresql://histo:secret@127.0.0.1:{reserved_port()}/runs"}
    )
    done.add_clinical(6)
    result = done.cli("run")
    assert result.exit_code == 2 and "cannot connect" in result.output
    assert "secret" not in result.output
