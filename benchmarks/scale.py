"""What orchestration and storage cost as a study grows. Every slide and embedding is synthetic.

python -m benchmarks.scale slides 1000 10000      # small slide files and a tiny encoder
python -m benchmarks.scale tiles 1000000 10000000 # stored embeddings, 384 dimensions
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import duckdb

from benchmarks.results import report
from benchmarks.stored_study import write_stored_study
from histo_platform_tests.studies import HISTO, SmallStudy

TILES_PER_STORED_SLIDE = 1000
KINDS_OF_SLIDE = 20


def seconds(action: Callable[[], object], repeats: int = 1) -> float:
    def once() -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    return round(statistics.median(once() for _ in range(repeats)), 3)


def command(root: Path, *arguments: str) -> Callable[[], object]:
    environment = os.environ | {"HISTO_STUDY": str(root)}
    line = [*HISTO, *arguments]
    return lambda: subprocess.run(line, env=environment, check=True, capture_output=True)


def query_seconds(root: Path) -> dict[str, float]:
    """From a new connection each time, as a client's first query."""

    def ask(query: str) -> list:
        with duckdb.connect(root / "histo.duckdb", read_only=True) as catalog:
            rows = catalog.execute(query).fetchall()
        assert rows
        return rows

    slide, patient = ask("SELECT slide_id, patient_id FROM slides LIMIT 1 OFFSET 77")[0]
    queries = {
        "SQL: a patient's fractions": f"FROM cluster_fractions WHERE patient_id = '{patient}'",
        "SQL: one slide's tiles": f"FROM tiles WHERE slide_id = '{slide}'",
    }
    return {f"{name} (s)": seconds(lambda q=query: ask(q), 3) for name, query in queries.items()}


def idle_tick_seconds(study: SmallStudy) -> float:
    """Of the slowest sensor."""
    import dagster as dg

    os.environ["HISTO_STUDY"] = str(study.root)
    from histo_platform.definitions import defs
    from histo_platform.defs.instance import dagster_home, open_home

    def tick(sensor: dg.SensorDefinition) -> None:
        assert not sensor.evaluate_tick(dg.build_sensor_context(instance=instance)).run_requests

    with open_home(dagster_home(study.open())) as instance:
        return max(seconds(lambda s=sensor: tick(s), 3) for sensor in defs.sensors)


def measure_slides(root: Path, n_slides: int) -> dict[str, float]:
    study = SmallStudy(root, clusters={"k": 32})
    kinds = [path.read_bytes() for path in study.add_slides(KINDS_OF_SLIDE)]
    for number in range(KINDS_OF_SLIDE, n_slides):
        # Bytes after a TIFF's end change its hash, so every slide is read and embedded.
        study.slide(f"s{number}.tiff").write_bytes(kinds[number % len(kinds)] + b"%d" % number)
    first_run = seconds(command(root, "run"))
    measured = {
        "first run, all included (ms a slide)": round(1000 * first_run / n_slides, 1),
        "idle sensor tick (s)": idle_tick_seconds(study),
        "run with nothing to do (s)": seconds(command(root, "run"), 3),
        "histo status (s)": seconds(command(root, "status"), 3),
        "histo sql (s)": seconds(command(root, "sql", "SELECT count(*) FROM slides"), 3),
        "histo --help (s)": seconds(command(root, "--help"), 3),
    }
    arrivals = []
    for number in range(3):
        study.add_slide(f"new{number}.tiff", 999 + number)
        arrivals.append(seconds(command(root, "run")))
    measured["one new slide, to its fractions (s)"] = statistics.median(arrivals)
    assert study.one("SELECT count(DISTINCT patient_id) FROM cluster_fractions") == n_slides + 3
    return measured | query_seconds(root)


def measure_tiles(root: Path, n_tiles: int) -> dict[str, float]:
    # In a process of its own, since a child's peak memory starts from its parent's.
    build = [sys.executable, "-m", __spec__.name, "store", str(n_tiles), "--folder", str(root)]
    subprocess.run(build, check=True)
    with (root / "histo.toml").open("a") as settings:  # `benchmarks.similar` times the index.
        settings.write("\n[compute]\nsearch_index = false\n")
    start = time.perf_counter()
    run = subprocess.Popen([*HISTO, "run", "--study", root], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(run.pid, 0)
    measured = {
        "fit 32 clusters, assign, publish (s)": round(time.perf_counter() - start, 1),
        "its peak memory (GB)": round(usage.ru_maxrss / 1e6, 2),
    }
    with duckdb.connect(root / "histo.duckdb", read_only=True) as catalog:
        assert status == 0
        assert catalog.execute("SELECT count(*) FROM tile_clusters").fetchall() == [(n_tiles,)]
    return measured | query_seconds(root)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("unit", choices=["slides", "tiles", "store"])
    parser.add_argument("sizes", type=int, nargs="+")
    parser.add_argument("--folder", type=Path, help="keep the study there (one size only)")
    options = parser.parse_args()
    if options.unit == "store":
        n_slides = options.sizes[0] // TILES_PER_STORED_SLIDE
        write_stored_study(options.folder, n_slides, TILES_PER_STORED_SLIDE)
        return
    measure = measure_slides if options.unit == "slides" else measure_tiles
    rows = []
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            measured = measure(options.folder or Path(scratch), size)
        study = f"{size:,} {options.unit}"
        rows += [{"study": study, "measure": name, "value": v} for name, v in measured.items()]
    report("scale", rows, merge_on=["study", "measure"])


if __name__ == "__main__":
    main()
