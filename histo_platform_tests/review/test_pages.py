import html
import re
import shutil

import pytest

from histo_platform.review.progress import measure_progress, next_cluster, number_labels
from histo_platform.steps.clusters.fitting import request_refit
from histo_platform.steps.clusters.labelling import label_cluster, read_review
from histo_platform.steps.clusters.splitting import split_cluster
from histo_platform_tests.exchange.other_tools import features, write_trident
from histo_platform_tests.processes import wait_for

PAGES = ("/", "/clusters/0", "/slides", "/outcomes", "/history")


def wait_for_state(app, state):
    wait_for(lambda: app.get("/status").json()["state"] == state, f"publishing to be {state}")
    return app.get("/status").json()


def test_an_empty_study_says_what_it_waits_for(serve, study):
    app = serve(study)
    assert all(app.get(path).ok for path in PAGES)
    assert "No clusters yet" in app.get("/").text
    assert "No map yet" in app.get("/map").text


def test_slides_can_be_searched_before_there_are_clusters(serve, study):
    study.set(clusters={"k": 32})
    study.add_slides(1)
    study.update()
    app = serve(study)
    assert "Waiting for more tiles" in app.get("/").text
    assert app.get(f"{app.slide()}/tile?tile_id=0").text.count('<a class="tile"') == 11
    assert "has a cluster yet" in app.get(f"{app.slide()}/legend").text


def test_the_slide_list_names_patients_and_says_why_a_slide_is_missing(serve, done):
    done.slide("p077.tiff").write_bytes(b"not a slide")
    done.update()
    app, reason = serve(done), done.one("SELECT reason FROM slides WHERE status = 'failed'")
    assert reason in html.unescape(app.get("/slides?find=p077").text)
    assert "p077" not in app.get("/slides?find=p001").text
    assert "Patient p005" in app.get("/slides?page=9").text


def test_missing_files_are_explained_and_the_rest_works(app, done):
    shutil.rmtree(done.slide(""))
    assert "not in their slides folder" in app.get("/clusters/0").text
    assert "There is no file p000.tiff" in app.get(app.slide()).text
    assert app.get(f"{app.slide()}/overlay/0/0/0").ok
    assert app.get(f"{app.slide()}/qupath").json()["features"]
    assert "Most similar" in app.get(f"{app.slide()}/tile?tile_id=0").text


def test_embeddings_imported_without_slides_can_be_reviewed(serve, study, tmp_path):
    study.set(tiles={"size": None}, encoder={"name": None, "weights": None})
    for seed in range(3):
        write_trident(tmp_path / f"theirs/p{seed}.h5", features(seed))
    assert study.cli("import", "h5", tmp_path / "theirs", "--cohort", "a").exit_code == 0
    app = serve(study)
    slide = app.slide("p0")
    assert "embeddings were imported" in app.get("/").text
    assert "embeddings were imported" in app.get(slide).text
    for path in ("thumbnail", "tile?tile_id=0", "overlay/0/0/0", "legend"):
        assert app.get(f"{slide}/{path}").ok, path
    assert app.edit("label", "0", label="Stroma").ok


def test_a_run_delays_sql_but_not_labels_or_splits(app, done):
    with done.open().writing():
        assert app.edit("label", "0", label="Stroma").json()["next"] == "/clusters/1"
        wait_for_state(app, "waiting")
        assert app.edit("split", "1", into=2).json()["next"] == "/clusters/1.1"
        assert "Typical" in app.get("/clusters/1.1").text
        assert done.one("SELECT count(*) FROM tile_labels") == 0
    wait_for_state(app, "done")
    assert done.sql("SELECT cluster FROM clusters WHERE label = 'Stroma' OR parent = '1'") == [
        *(("0",), ("1.1",), ("1.2",))
    ]

    (done.root / "histo.toml").write_text("[clusters]\nk = 'four'")
    assert app.edit("label", "2", label="Benign").ok
    assert "clusters.k" in wait_for_state(app, "failed")["error"]


def test_an_edit_that_was_never_published_is_published_on_the_next_visit(serve, done):
    label_cluster(done.open(), "0", "Stroma", "Ann")
    wait_for_state(serve(done), "done")
    assert done.one("SELECT label FROM clusters WHERE cluster = '0'") == "Stroma"


def test_outcomes_stay_hidden_until_revealed(serve, study):
    study.set(survival={"histology_alone": True})
    study.add_slides(24)
    study.add_clinical(24)
    study.update()
    [(cluster, ratio), *_] = study.sql(
        "SELECT cluster, hazard_ratio FROM survival_coefficients "
        "WHERE model = 'selected' AND cluster IS NOT NULL"
    )
    app, shown = serve(study), f"{ratio:.2f} ("
    assert not any(shown in app.get(path).text for path in (*PAGES, f"/clusters/{cluster}"))
    assert study.cli("show", "hazards").exit_code == 2

    assert app.edit("reveal").ok
    assert shown in app.get("/outcomes").text
    assert "Exploratory" not in app.get("/outcomes").text
    [(slide_id,), *_] = study.sql("SELECT slide_id FROM slides")
    for baseline in ("grade group", "no clinical baseline"):
        assert f"adjusted for {baseline}" in app.get("/outcomes").text
        assert f"Survival ({baseline})" in app.get(f"/slides/{slide_id}").text
    assert str(ratio) in study.cli("show", "hazards", "--format", "csv").stdout
    assert app.edit("artefact", "3").ok
    study.update()
    assert "Exploratory" in app.get("/outcomes").text


def test_after_a_refit_old_labels_are_suggested_and_old_pages_refused(app, done):
    for cluster in "0123":
        label_cluster(done.open(), cluster, "Stroma", "Ann")
    done.update()
    old = {"cluster": "0", "label": "Benign", "model_id": read_review(done.open()).model_id}
    done.set(clusters={"k": 3})
    request_refit(done.plan())
    done.update()
    assert "Was Stroma (100%" in app.get("/clusters/0").text
    assert app.post("/edits/label", json=old).status_code == 409


def shown_edit(app, cluster):
    """What a cluster's page sends with an edit, to say what it showed."""
    return int(re.search(r'data-seen="(\d+)"', app.get(f"/clusters/{cluster}").text)[1])


def test_an_edit_of_a_part_is_refused_once_its_parent_has_changed(app, done):
    assert app.edit("split", "0", into=2).ok
    seen = shown_edit(app, "0.1")
    assert app.edit("label", "1", label="Fat").ok
    assert app.edit("label", "0.1", seen, label="Stroma").ok
    assert "Nothing was undone" in app.edit("undo", "0.1", seen).json()["message"]

    for commands, change in [
        (["artefact 0"], "marked it as an artefact"),
        (["undo", "undo", "undo", "undo", "split 0 --into 3"], "split it into 3"),
    ]:
        seen = shown_edit(app, "0.2")
        for command in commands:
            assert done.cli("clusters", *command.split(), "--reviewer", "Ann").exit_code == 0
        refused = app.edit("label", "0.2", seen, label="Tumour")
        assert refused.status_code == 409 and change in refused.json()["message"]
    assert not done.sql("FROM tile_labels")


def test_a_label_is_renamed_or_merged_everywhere_and_gives_up_its_key(serve, done):
    study = done.open()
    for cluster, label in enumerate(["Stoma", "Fat", "Stoma", "Adipose"]):
        label_cluster(study, str(cluster), label, "Ann")
    app = serve(done)
    assert app.edit("rename", "0", seen=2, label="Stroma").status_code == 409
    assert "in 2 clusters" in app.edit("rename", "0", seen=4, label="Stroma").json()["message"]
    assert "artefact mark" in app.edit("rename", "1", seen=6, label="(Artefact)").json()["message"]
    assert "in use: Adipose, Fat, Stroma" in done.cli("clusters", "rename", "Stoma", "x").stderr
    assert done.cli("clusters", "rename", "adipose", "fat").exit_code == 0
    labels = done.sql("SELECT label FROM clusters ORDER BY cluster")
    assert labels == [("Stroma",), ("Fat",), ("Stroma",), ("Fat",)]
    assert number_labels(read_review(study)) == {2: "Fat", 4: "Stroma"}
    assert number_labels(label_cluster(study, "0", "Nerve", "Ann"))[1] == "Nerve"


def test_the_next_cluster_is_one_that_still_needs_a_look(done):
    study = done.open()
    label_cluster(study, "0", "Stroma", "Ann")
    label_cluster(study, "2", "Benign", "Ann")
    review = split_cluster(study, "0", 2, "Ann")
    assert next_cluster(review) == "1"
    assert next_cluster(review, "0.1") == "0.2"  # Its label is only inherited.
    assert next_cluster(review, "1") == "3"
    assert next_cluster(review, "3") == "1"

    progress = measure_progress(review, {"0.1": 10, "0.2": 10, "1": 40, "2": 30, "3": 10})
    assert progress.share_of_label == pytest.approx({"Stroma": 0.2, "Benign": 0.3})
    assert progress.clusters_left == 2
