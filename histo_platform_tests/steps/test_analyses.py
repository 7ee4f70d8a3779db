"""Several analyses of one study, side by side."""

import json

import duckdb
import numpy as np
import pytest

from histo_platform.ingest.plan import make_plans
from histo_platform_tests.defs.test_agreement import annotate
from histo_platform_tests.studies import TILE_PX, TILES_PER_SLIDE, SmallStudy

COLOURS = {"normalize": {"mean": [0.5, 0.4, 0.5], "std": [0.2, 0.3, 0.2]}}
EMBEDDINGS = "SELECT embedding FROM {}embeddings ORDER BY slide_id, tile_id"


def add(study, name, **settings):
    study.set(**{f"analyses.{name}": settings})


def rows(study, *command):
    result = study.cli(*command, "--format", "json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_another_k_has_its_own_schema_and_labels_and_shares_the_embeddings(done):
    stored = set(done.root.glob(".histo/results/*"))
    add(done, "coarse", clusters={"k": 2})
    assert done.update() == [] and set(done.root.glob(".histo/results/*")) == stored
    assert done.sql(EMBEDDINGS.format("coarse.")) == done.sql(EMBEDDINGS.format(""))
    assert len(rows(done, "sql", "FROM clusters", "--analysis", "coarse")) == 2
    assert len(rows(done, "clusters", "list")) == 4
    assert done.cli("clusters", "label", "1", "Stroma", "--analysis", "coarse").exit_code == 0
    assert done.sql("FROM coarse.tile_labels") and not done.sql("FROM tile_labels")

    add(done, "coarse", clusters={"k": 3})
    assert "`histo clusters refit --analysis coarse`" in done.cli("run").stderr
    assert done.cli("clusters", "refit", "--analysis", "coarse").exit_code == 0
    assert done.sql(
        "SELECT DISTINCT suggested_label FROM coarse.clusters WHERE suggested_share > 0"
    ) == [("Stroma",)]
    assert "The analyses are: main, coarse" in done.cli("status", "--analysis", "corse").stderr


def test_a_removed_analysis_takes_its_tables_and_reports_but_not_an_analysts(done):
    done.add_clinical(6)
    add(done, "gone", clusters={"k": 2}), add(done, "order", encoder=COLOURS)
    done.update()
    assert (report := done.root / "reports/a/analyses/gone/index.html").exists()
    with duckdb.connect(done.root / "histo.duckdb") as catalog:
        catalog.execute('CREATE TABLE "order".mine AS SELECT 7')
    del done.sections["analyses.gone"], done.sections["analyses.order"]
    done.set()
    done.update(), done.cli("gc")
    tables = "SELECT table_schema, table_name FROM information_schema.tables"
    assert done.sql(f"{tables} WHERE table_schema != 'main'") == [("order", "mine")]
    assert not report.exists() and len(list(done.root.glob(".histo/results/*"))) == 6
    assert "one of 3 that were tried" in (done.root / "reports/a/index.html").read_text()


def test_a_slide_is_decoded_once_for_all_encoders_that_share_its_tiling(
    study, tmp_path, monkeypatch
):
    from histo_platform.embedding import slide_work

    alone = SmallStudy(tmp_path / "alone", encoder=COLOURS)
    alone.add_slides(3), study.add_slides(3)
    alone.update()
    add(study, "fixed", encoder=COLOURS), add(study, "own", encoder={"normalize": "slide"})
    add(study, "small", tiles={"size": 32})
    opened, real = [], slide_work.open_slide
    monkeypatch.setattr(slide_work, "open_slide", lambda *a, **k: opened.append(a) or real(*a, **k))
    study.update()
    assert len(opened) == 3 * 2
    fixed, main, own = (np.array(study.sql(EMBEDDINGS.format(s))) for s in ("fixed.", "", "own."))
    assert np.allclose(fixed, alone.sql(EMBEDDINGS.format("")), atol=0.03)
    assert not np.allclose(fixed, main, atol=0.1) and not np.allclose(own, main, atol=0.1)
    assert study.one("SELECT count(*) FROM small.tile_clusters") == 4 * 3 * TILES_PER_SLIDE


def test_an_encoder_that_cannot_be_had_stops_only_its_analysis(done, monkeypatch):
    from histo_platform_tests.threaded_worker import start_threaded_workers

    monkeypatch.setattr("histo_platform.defs.update.start_workers", start_threaded_workers)
    (done.root / "bad.pth").write_bytes(b"no weights")
    add(done, "broken", encoder={"weights": "bad.pth"})
    done.add_slide("new.tiff", 50)
    result = done.cli("run")
    assert result.exit_code == 1 and "[analyses.broken]" in result.stderr
    assert done.one("SELECT count(DISTINCT patient_id) FROM cluster_fractions") == 7


def assert_uses_exactly(study, schema, wanted):
    tiles = "SELECT slide_id, tile_id FROM {} ORDER BY ALL"
    expected = study.sql(tiles.format(wanted))
    assert 0 < len(expected) < study.one("SELECT count(*) FROM tiles")
    assert study.sql(tiles.format(f"{schema}.tile_clusters")) == expected
    assert study.one(f"SELECT sum(n_tiles) FROM {schema}.cluster_fractions") == len(expected)


def test_only_tiles_by_annotation(done, tmp_path):
    left = [[[0, 0], [3 * TILE_PX, 0], [3 * TILE_PX, 900], [0, 900], [0, 0]]]
    annotate(done, "p000", ring=left), annotate(done, "p001"), annotate(done, "p002", label="Fat")
    add(done, "tumour", only_tiles={"annotations": ["tumour"]}, clusters={"k": 2})
    done.update()
    assert_uses_exactly(done, "tumour", "tile_annotations WHERE label = 'Tumour'")
    model = json.loads(done.one("SELECT model FROM tumour.cohort_provenance"))
    assert model["n_sampled"] == done.one("SELECT count(*) FROM tumour.tile_clusters")
    assert (
        "restricted to tiles annotated as tumour"
        in (done.root / "reports/a/analyses/tumour/index.html").read_text()
    )
    shown = rows(done, "show", "slide", "p000", "--analysis", "tumour")
    assert 0 < sum(row["n_tiles"] for row in shown) < TILES_PER_SLIDE
    assert rows(done, "show", "gallery", "0", "--analysis", "tumour")
    assert rows(done, "export", "qupath", "--out", tmp_path / "out", "--analysis", "tumour")

    add(done, "tumour", only_tiles={"annotations": ["Fat"]}, clusters={"k": 2})
    done.update()
    freed = {row["kind"]: row["items"] for row in rows(done, "gc")}
    assert freed["tile selections"] == 1 and not done.plan().needs_publishing()
    assert rows(done, "show", "slide", "p002", "--analysis", "tumour")

    add(done, "tumour", only_tiles={"annotations": ["Tumor"]})
    assert (
        "names 'Tumor', which no tile has. The annotations are: Fat, Tumour"
        in done.cli("run").stdout
    )
    assert not done.sql("FROM tumour.cluster_fractions") and done.sql("FROM cluster_fractions")


def test_only_tiles_by_label_and_by_classifier_follow_main(done):
    for cluster, label in enumerate(["benign", "cancer", "benign", "cancer"]):
        assert done.cli("clusters", "label", cluster, label).exit_code == 0
    assert (
        done.cli("classifier", "knn", "--train", "a:labels", "--k", 3, "--name", "found").exit_code
        == 0
    )
    add(done, "labelled", only_tiles={"labels": ["cancer"]}, clusters={"k": 2})
    add(done, "fine", only_tiles={"labels": ["cancer"]}, clusters={"k": 2}, tiles={"size": 32})
    add(done, "scored", only_tiles={"classifier": "found", "above": 0.6}, clusters={"k": 2})
    done.update()
    assert done.cli("classifier", "predict").exit_code == 0
    assert_uses_exactly(done, "scored", "tile_predictions WHERE score > 0.6")
    for _ in range(2):
        assert_uses_exactly(done, "labelled", "tile_labels WHERE label = 'cancer'")
        n_tiles = done.one("SELECT count(*) FROM labelled.tile_clusters")
        assert done.one("SELECT count(*) FROM fine.tile_clusters") == 4 * n_tiles
        assert done.cli("clusters", "label", 0, "cancer").exit_code == 0


def test_subgroups_are_compared_with_main_on_the_same_patients_and_splits(study):
    study.add_slides(32), study.add_clinical(32)
    add(study, "same"), add(study, "coarse", clusters={"k": 3})
    add(study, "low", only_patients={"grade_group": [1, 2, 3]})
    study.update()
    assert study.sql("SELECT DISTINCT grade_group FROM low.patients ORDER BY 1") == [
        (1,),
        (2,),
        (3,),
    ]
    assert study.one("SELECT count(DISTINCT patient_id) FROM low.cluster_fractions") == 24
    assert len(list(study.root.glob(".histo/tables/*/survival_splits.parquet"))) == 3
    found = {row["analysis"]: row for row in rows(study, "sql", "FROM analysis_comparisons")}
    assert {name: row["n"] for name, row in found.items()} == {"same": 32, "coarse": 32, "low": 24}
    assert found["same"]["difference_high"] == found["low"]["difference_low"] == 0
    for name, row in found.items():
        assert row["score"] == pytest.approx(
            study.one(f"SELECT c_augmented FROM {name}.survival_summary")
        )
    mean, sd = study.sql(
        "SELECT avg(gain), stddev(gain) FROM (SELECT c.c_augmented - m.c_augmented AS gain "
        "FROM coarse.survival_splits c JOIN survival_splits m USING (split))"
    )[0]
    assert found["coarse"]["difference_low"] == pytest.approx(
        mean - 2.093 * sd * (1 / 20 + 1 / 3) ** 0.5, abs=1e-4
    )
    pages = study.root / "reports/a/analyses"
    assert (
        "coarse is" in (pages / "index.html").read_text() and (pages / "comparisons.svg").exists()
    )
    assert 'outside this analysis",8' in (pages / "low/tables/flow.csv").read_text()
    page = (pages / "low/index.html").read_text()
    assert (
        "one of 4 that were tried" in page and "patients whose grade_group is 1 or 2 or 3" in page
    )

    assert study.cli("clusters", "reveal").exit_code == 0
    add(study, "late", only_patients={"grade_group": [2, 3, 4]})
    study.update()
    exploratory = {
        name: study.one(f"SELECT exploratory FROM {name}.survival_summary")
        for name in ("main", "coarse", "low", "late")
    }
    assert exploratory == {"main": False, "coarse": False, "low": False, "late": True}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"analyses.Main-2": {}}, "cannot name a SQL schema"),
        ({"analyses.x": {"clusters": {"kk": 2}}}, "Did you mean k?"),
        ({"analyses.x": {"only_tiles": {"labels": ["a"], "classifier": "b"}}}, "exactly one of"),
        (
            {"analyses.x": {"clusters": {"k": 2}}, "survival": {"clusters": ["1"]}},
            "mean other tissue",
        ),
        ({"analyses.x": {"only_patients": {"event": [1]}}}, "is the outcome"),
        ({"analyses.x": {"only_patients": {"grade": [1]}}}, "There is no column 'grade'"),
        ({"analyses.x": {"only_patients": {"grade_group": [5]}}}, "Its values are: 1, 2, 3, 4"),
    ],
)
def test_a_wrong_analysis_is_refused_with_its_cause(done, settings, message):
    done.add_clinical(6)
    done.set(**settings)
    result = done.cli("run")
    assert result.exit_code and message in result.output


def test_a_renamed_analysis_keeps_its_labels_and_an_analysts_namesake_is_kept(done):
    with duckdb.connect(done.root / "histo.duckdb") as catalog:
        catalog.execute("CREATE SCHEMA k3; CREATE TABLE k3.patients AS SELECT 7")
        catalog.execute("COMMENT ON TABLE k3.patients IS 'mine'")
    add(done, "k3", clusters={"k": 3})
    done.update()
    assert done.sql("FROM k3.patients_2") == [(7,)]
    assert done.cli("clusters", "label", "1", "Stroma", "--analysis", "k3").exit_code == 0
    done.add_slide("new.tiff", 50)
    done.sections["analyses.three"] = done.sections.pop("analyses.k3")
    done.set()
    done.update()
    assert done.sql("SELECT cluster FROM three.clusters WHERE label = 'Stroma'") == [("1",)]


def test_mains_clusters_are_guarded_for_the_analyses_that_rest_on_them(done):
    assert done.cli("clusters", "label", "0", "Tumour").exit_code == 0
    add(done, "t", only_tiles={"labels": ["Tumour"]}, clusters={"k": 2})
    add(done, "named", survival={"clusters": ["0", "1"]})
    assert "would mean other tissue" in done.cli("clusters", "refit").stderr
    assert done.cli("clusters", "reveal").exit_code == 0
    assert not make_plans(done.open())["t"].review.exploratory
    assert done.cli("clusters", "label", "1", "Tumour").exit_code == 0
    assert make_plans(done.open())["t"].review.exploratory


def test_an_analysis_keeps_its_imports_when_other_settings_change(done, tmp_path):
    add(done, "small", tiles={"size": 32})
    done.update()
    export = "export", "h5", "--file-names", "--out", tmp_path, "--analysis", "small"
    assert done.cli(*export).exit_code == 0
    assert (
        done.cli("import", "h5", tmp_path / "a", "--cohort", "b", "--analysis", "small").exit_code
        == 0
    )
    done.set(tiles={"min_tissue": 0.6})
    done.update()
    assert done.one("SELECT count(*) FROM small.slides WHERE cohort = 'b'") == 6
    assert done.cli("forget", "p000", "--cohort", "b", "--yes").exit_code == 0
    assert len(list(done.root.glob(".histo/records*/b_*"))) == 5


def test_a_step_of_the_whole_analysis_is_tried_again_after_a_failure(done, monkeypatch):
    done.set(clusters={"k": 3})
    with monkeypatch.context() as failing:
        failing.delattr("histo_platform.clustering.kmeans.fit_centroids")
        done.update()
    assert not done.sql("FROM cluster_fractions")
    assert done.cli("run").exit_code == 0 and done.one("SELECT count(*) FROM clusters") == 3
