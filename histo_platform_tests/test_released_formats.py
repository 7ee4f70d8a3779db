"""A study that a release stored opens whole. Each release's own code writes it, from git."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import histo_platform
from histo_platform.review.server import serving
from histo_platform.store.study import FORMAT_VERSION
from histo_platform_tests.review.conftest import Client
from histo_platform_tests.studies import SmallStudy

ROOT = Path(__file__).parents[1]
RELEASES = re.findall(r"format (\d+), commit `(\w+)`", (ROOT / "CHANGELOG.md").read_text("utf-8"))
KEPT = [
    *("slides", "tiles", "embeddings", "clusters", "tile_clusters", "tile_labels"),
    *("label_history", "cluster_fractions", "patients", "classifier_scores", "tile_predictions"),
    "mine",
]
WRITE_STUDY = """
import os, sys
import duckdb, histo_platform
from histo_platform_tests.studies import SmallStudy

assert histo_platform.__file__.startswith(os.getcwd())
study = SmallStudy(sys.argv[1])
study.add_slides(6)
study.add_clinical(6)
study.update()
for line in (
    "clusters split 0 --into 2", "clusters label 0.1 x", "clusters label 1 y", "clusters label 2 x",
    "clusters label 3 y", "classifier knn --train a:labels --k 3", "export h5 --out h5",
    "import h5 h5/a --cohort imported", "classifier predict",
):
    assert study.cli(*line.split()).exit_code == 0, line
assert study.cli("clusters", "reveal").exit_code == 0
with duckdb.connect(study.root / "histo.duckdb") as catalog:
    catalog.execute("CREATE TABLE mine AS SELECT file FROM slides")
"""
# Dies as under `kill -9`, just before its Nth file or folder would appear.
KILLED_UPDATE = """
import itertools, os, sys
from pathlib import Path
from histo_platform.steps.publishing.refresh import refresh
from histo_platform.store.study import open_study

renames = itertools.count(1)
last = int(sys.argv[2])
sys.addaudithook(lambda event, _: event == "os.rename" and next(renames) == last and os._exit(9))
refresh(open_study(Path(sys.argv[1])))
"""


def test_the_changelog_names_a_commit_for_every_released_format():
    newest = FORMAT_VERSION - ("dev" in histo_platform.__version__)
    assert {int(number) for number, _ in RELEASES} == set(range(1, newest + 1))


def assert_the_app_shows_it_as_it_is(study):
    """No tile is assigned again for that, so it is quick, and a read-only study can be shown."""
    stored = set(study.root.glob(".histo/assignments/*/*"))
    slide = "/slides/" + study.one("SELECT slide_id FROM slides WHERE cohort = 'a'")
    pages = ["/slides", "/outcomes", "/history", slide, f"{slide}/legend", f"{slide}/qupath"]
    with serving(study.open(), "127.0.0.1", 0, None) as (address, _):
        ann = Client(address, "Ann")
        assert [page for page in pages if not ann.get(page).ok] == []
        n_tiles = study.one("SELECT n_tiles FROM clusters WHERE cluster = '0.1'")
        assert f"{n_tiles} tiles ·" in ann.get("/clusters/0.1").text
    assert set(study.root.glob(".histo/assignments/*/*")) == stored


@pytest.mark.parametrize("commit", [commit for _, commit in RELEASES])
def test_a_released_study_opens_whole_even_if_its_first_updates_are_killed(commit, tmp_path):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy lacks the git history that holds {commit}")
    subprocess.run(["tar", "-x"], cwd=tmp_path, input=archive.stdout, check=True)
    (tmp_path / "histo_platform/other_release.py").write_text("# Even if it is today's code.")
    subprocess.run([sys.executable, "-c", WRITE_STUDY, "study"], cwd=tmp_path, check=True)

    encoder = tomllib.loads((tmp_path / "study/histo.toml").read_text())["encoder"]
    study = SmallStudy(tmp_path / "study")
    study.set(encoder=encoder)  # As the release's own tests named it.
    queries = [
        f"SELECT {', '.join(columns)} FROM {table} ORDER BY ALL"
        for table in KEPT
        for columns in [[f'"{row[0]}"' for row in study.sql(f"DESCRIBE {table}")]]
    ]
    before = [study.sql(query) for query in queries]
    assert_the_app_shows_it_as_it_is(study)
    for rename in (2, 12, 24):
        killed = subprocess.run(
            [sys.executable, "-c", KILLED_UPDATE, study.root, str(rename)], cwd=ROOT
        )
        assert killed.returncode == 9 and [study.sql(query) for query in queries] == before
    assert study.update() == []
    assert study.sql("FROM caveats LIMIT 0") == []  # So the tables were made again.
    assert all(before) and [study.sql(query) for query in queries] == before
