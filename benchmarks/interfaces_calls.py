"""What a user can call, in groups. Each group works on a study that `first_steps` has been over."""

import json
import os
import re
import subprocess
import sys
import time
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

import duckdb
import tomlkit

from benchmarks.interfaces_stopwatch import Stopwatch
from benchmarks.interfaces_study import ENCODER, write_imports, write_regions
from benchmarks.stored_study import COHORT, TILE_PX
from histo_platform.ingest.plan import make_plan
from histo_platform.store.catalog import open_catalog
from histo_platform.store.study import SETTINGS_FILE, open_study
from histo_platform_tests.processes import reserved_port
from histo_platform_tests.slide_files import section_on_glass, write_slide
from histo_platform_tests.studies import HISTO

PROJECT = Path(__file__).parent.parent
SLIDE, CLASSIFIER = "00000", "neighbours"
# Clusters are numbered from the largest down, so these two hold a few tiles in a hundred.
LABELS = {"20": "benign", "21": "cancer"}
_LEAST_FOR_MODELS = 100
_QUERY = re.compile(r'```sql\n(.*?)```|histo sql (?:--format \w+ )?"([^"]+)"', re.DOTALL)
_open = build_opener(ProxyHandler({})).open


def first_steps(watch: Stopwatch) -> None:
    watch.histo("run", case="from stored embeddings to the report")
    for cluster, label in LABELS.items():
        watch.histo("clusters label", cluster, label)
    watch.histo("classifier linear", "--train", f"{COHORT}:labels", "--name", "probe")
    watch.histo("classifier knn", "--train", f"{COHORT}:labels", "--name", CLASSIFIER)
    watch.histo("classifier predict", CLASSIFIER)


def idle(watch: Stopwatch) -> None:
    watch.histo("--help")
    watch.histo("encoders")
    watch.histo("init", "new-study")
    watch.histo("run", case="nothing to do")
    watch.histo("sql", "SELECT count(*) FROM slides")
    for command in ("run --dry-run", "status", "clusters list", "clusters history"):
        watch.histo(command)
    for command in ("clusters models", "classifier list", "pretrain --dry-run", "doctor"):
        watch.histo(command)


def regions(watch: Stopwatch) -> None:
    watch.histo("regions embed", write_regions(watch.scratch / "spots.csv", watch.n_slides))
    queries(watch, about="region_embeddings")
    watch.histo("regions remove", "spots")


def queries(watch: Stopwatch, about: str = "") -> None:
    """Each on a new connection, to its last row."""
    study = open_study(watch.root)
    for page in [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]:
        found = ("".join(groups) for groups in _QUERY.findall(page.read_text(encoding="utf-8")))
        for number, query in enumerate(found, 1):
            if about in query and (about or "region_embeddings" not in query):
                tables = ", ".join(dict.fromkeys(re.findall(r"(?:FROM|JOIN|PIVOT) (\w+)", query)))
                call = f"Query {number} of {page.name}: {tables}"
                try:
                    with watch.timing(call), open_catalog(study) as catalog:
                        catalog.execute(query).fetchall()
                except (duckdb.IOException, duckdb.CatalogException) as error:
                    print(f"{call} needs what this study lacks: {error}", file=sys.stderr)


def show(watch: Stopwatch) -> None:
    watch.histo("similar", SLIDE, 0, 0)
    watch.histo("show gallery", 3, "--out", "gallery.png")
    watch.histo("show slide", SLIDE, "--out", "slide.png")
    for by in ("label", "annotation", f"classifier:{CLASSIFIER}"):
        watch.histo("show slide", SLIDE, "--by", by, "--out", "slide.png", case=f"by {by}")


def python(watch: Stopwatch) -> None:
    """Each call is in a new process, so its time includes the imports that it needs."""
    slide_id = make_plan(open_study(watch.root)).slides[0].slide_id
    opened = f"import histo_platform as hp; study = hp.open_study({str(watch.root)!r})"
    watch.run("Python: `open_study`", sys.executable, "-c", opened)
    calls = {"run": "", "sql": "'FROM cluster_fractions'", "tile_image": f"{slide_id!r}, 0"}
    for name, arguments in (calls | {"to_anndata": ""}).items():
        code = f"{opened}; study.{name}({arguments})"
        watch.run(f"Python: `study.{name}`", sys.executable, "-c", code)


def tile_map(watch: Stopwatch) -> None:
    watch.histo("show map", case="the first time")
    watch.histo("show map", "--out", "map.png")
    with _review_app(watch) as ask:
        ask("/map")
        assert json.loads(ask("/map/points"))["points"]


def exports(watch: Stopwatch) -> None:
    for kind in ("qupath", "h5", "tiles"):
        watch.histo(f"export {kind}", "--out", kind)


def pages(watch: Stopwatch) -> None:
    """Each is the server's first answer of its kind, so no cache of its own helps."""
    with _review_app(watch, "`histo serve --review-only`, to its first page") as ask:
        ask("/clusters/3", "/clusters/ID")
        tiles = json.loads(ask("/clusters/4/tiles", "/clusters/ID/tiles"))
        with watch.timing("Pictures of a gallery's tiles"):
            for address in tiles:
                ask(address, "")
        slide = re.findall(r'href="(/slides/[\w-]+)', ask("/slides").decode())[0]
        for part in ("", "/thumbnail", "/tile?tile_id=0", "/pixels/2/0/0", "/qupath"):
            ask(slide + part, f"/slides/ID{part}")
        for by in ("cluster", "label", "annotation", f"classifier:{CLASSIFIER}"):
            for part in (f"/overlay/2/0/0?by={by}", f"/legend?by={by}"):
                ask(slide + part, f"/slides/ID{part}")
        ask("/history")
        ask("/status")
        model = {"model_id": make_plan(open_study(watch.root)).review.model_id}
        ask("/edits/label", edit=model | {"cluster": "5", "label": "stroma"})
        ask("/edits/artefact", edit=model | {"cluster": "6"})
        ask("/edits/undo", edit=model)
        ask("/edits/reveal", edit=model)
        with watch.timing("The app's edits, until SQL shows them"):
            while (status := json.loads(ask("/status", "")))["state"] != "done":
                assert not status["error"], status
                time.sleep(0.1)
        ask("/outcomes")
        ask("/edits/split", edit=model | {"cluster": "7"})
    subprocess.run([*HISTO, "clusters", "undo"], env=watch.environment, capture_output=True)


def dagster(watch: Stopwatch) -> None:
    """Ticks run in a process that has loaded the definitions, and each job in one of its own."""
    import dagster as dg

    os.environ["HISTO_STUDY"] = str(watch.root)
    from histo_platform.definitions import defs
    from histo_platform.defs.instance import dagster_home, open_home

    plan = make_plan(open_study(watch.root))

    def launch(call: str, *arguments: object) -> None:
        line = (sys.executable, "-m", "dagster", *arguments, "-m", "histo_platform.definitions")
        watch.run(call, *line, DAGSTER_HOME=str(dagster_home(plan.study)))

    def materialize(assets: str, *arguments: object, case: str) -> None:
        launch(f"Assets `{assets}`, {case}", "asset", "materialize", "--select", assets, *arguments)

    load = "from histo_platform.definitions import defs; defs.get_repository_def().get_all_jobs()"
    watch.run("Loading the definitions", sys.executable, "-c", load)
    config = watch.scratch / "every-slide.json"
    chosen = {"slide_ids": [slide.slide_id for slide in plan.slides]}
    config.write_text(json.dumps({"ops": {"embed": {"config": chosen}}}))
    with open_home(dagster_home(plan.study)) as instance:
        call = "Assets `+embeddings`, every slide stored already"
        launch(call, "job", "execute", "--job", "embed_slides", "--config", config)
        materialize("clusters+", "--partition", COHORT, case="nothing stale")
        materialize("tile_predictions", case="nothing stale")
        for sensor in defs.sensors:
            with watch.timing(f"An idle tick of `{sensor.name}`"):
                tick = sensor.evaluate_tick(dg.build_sensor_context(instance=instance))
            assert not tick.run_requests, sensor.name


def serve(watch: Stopwatch) -> None:
    port = reserved_port()
    with _server(watch, "--port", str(port)), watch.timing("`histo serve`, until Dagster answers"):
        for _ in range(3000):
            with suppress(URLError), _open(f"http://127.0.0.1:{port}/server_info"):
                return
            time.sleep(0.1)
        raise TimeoutError


def arrival(watch: Stopwatch) -> None:
    folder = open_study(watch.root).slides_folder(COHORT)
    write_slide(folder / "new.tiff", section_on_glass(3, 4, TILE_PX))
    watch.histo("run", case="one new slide")


def imports(watch: Stopwatch) -> None:
    write_imports(watch.scratch / "imports", watch.n_slides)
    stated = ("--cohort", "imported", "--encoder", ENCODER)
    watch.histo("import h5", "imports/h5", *stated, "--tile-size", TILE_PX)
    watch.histo("import histoencoder", "imports/histoencoder", *stated)
    watch.histo("import remove", "--cohort", "imported")


def edits(watch: Stopwatch) -> None:
    watch.histo("clusters rename", LABELS["20"], "normal")
    watch.histo("clusters artefact", 8)
    watch.histo("clusters split", 9)
    watch.histo("clusters undo")
    watch.histo("clusters reveal")
    watch.histo("show hazards")
    watch.histo("classifier drop", CLASSIFIER)


def models(watch: Stopwatch) -> None:
    """Each setting is taken back afterwards. A small study has no model to draw or to export."""
    with _changed_settings(watch, outcomes={"margin": {"features": "mean"}}):
        watch.histo("run", case="a new outcome, from the mean embedding")
        if watch.n_slides >= _LEAST_FOR_MODELS:
            watch.run("", *HISTO, "clusters", "reveal")
            watch.histo("show slide", SLIDE, "--by", "outcome:margin", case="by outcome")
            watch.histo("export model", "--cohort", COHORT, "--out", "model.json")
            watch.histo("init", "receiver", "--model", "model.json", case="from a model file")
    with _changed_settings(watch, analyses={"coarse": {"clusters": {"k": 8}}}):
        watch.histo("run", case="a new analysis, of 8 clusters")


def refit(watch: Stopwatch) -> None:
    with _changed_settings(watch, clusters={"k": 30}):
        watch.histo("clusters refit")
    watch.histo("clusters restore")
    watch.histo("clusters freeze")


def erasing(watch: Stopwatch) -> None:
    watch.histo("gc")
    watch.histo("forget", "00001", "--cohort", COHORT, "--yes")


GROUPS = {
    group.__name__: group
    for group in (
        *(idle, queries, show, python, tile_map, regions, dagster, serve),
        *(exports, arrival, imports, pages, edits, models, refit, erasing),
    )
}


@contextmanager
def _changed_settings(watch: Stopwatch, **sections: dict[str, Any]) -> Iterator[None]:
    path = watch.root / SETTINGS_FILE
    before = path.read_text(encoding="utf-8")
    path.write_text(tomlkit.dumps(tomllib.loads(before) | sections), encoding="utf-8")
    yield
    path.write_text(before, encoding="utf-8")


@contextmanager
def _server(watch: Stopwatch, *options: str) -> Iterator[subprocess.Popen[str]]:
    line = [*HISTO, "serve", "--review-port", "0", *options]
    with subprocess.Popen(line, env=watch.environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield server
        finally:
            server.terminate()


@contextmanager
def _review_app(watch: Stopwatch, start: str = "") -> Iterator[Callable[..., bytes]]:
    def ask(path: str, name: str | None = None, edit: dict[str, Any] | None = None) -> bytes:
        """Timed under `name`, by default the path; not timed if the name is empty."""
        name = path if name is None else name
        body = edit and json.dumps(edit).encode()
        request = Request(address + path, body, {"cookie": "histo-reviewer=benchmark"})
        with watch.timing(name and f"App: `{name}`"), _open(request) as answer:
            return answer.read()

    with _server(watch, "--review-only") as server:
        with watch.timing(start):
            address = next(line for line in server.stderr if "Review app" in line).split()[-1]
            ask("/", "")
        yield ask
