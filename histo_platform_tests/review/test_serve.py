"""`histo serve` as a process of its own."""

import socket
from contextlib import suppress

import requests

from histo_platform.steps.clusters.labelling import read_review
from histo_platform_tests.processes import are_gone, family, histo, reserved_port, wait_for
from histo_platform_tests.review.conftest import Client


def review_client(server):
    address = next(line for line in server.stdout if "Review app" in line).split()[-1]
    return Client(address, "Ann")


def label(client, study):
    edit = {"cluster": "0", "label": "Stroma", "model_id": read_review(study.open()).model_id}
    assert client.post("/edits/label", json=edit).ok


def test_dagster_is_guarded_too_and_a_kill_ends_everything_but_the_label(done):
    port = reserved_port()
    with histo(done, "serve", "--port", port, "--review-port", 0) as server:
        app, dagster = review_client(server), Client(f"http://127.0.0.1:{port}", "Ann")

        def dagster_is_up():
            with suppress(requests.ConnectionError):
                return dagster.get("/server_info").ok

        wait_for(dagster_is_up, "Dagster")
        with (log := done.root / ".histo/dagster/serve.log").open("a") as file:
            file.write("months of warnings\n" * 300_000)
        wait_for(lambda: log.stat().st_size < 1e6, "a long log to be moved aside")
        assert log.with_suffix(".log.1").stat().st_size > 5e6

        query = {"query": "{ version }"}
        for headers, status in [
            ({"Origin": dagster.address}, 200),
            ({"Origin": "http://other.example"}, 403),
            ({"Host": f"other.example:{port}"}, 403),
        ]:
            assert dagster.post("/graphql", json=query, headers=headers).status_code == status

        (done.root / "reports/mine.html").write_text("p = 0.03")
        report = dagster.get("/reports/mine.html")
        assert report.text == "p = 0.03"
        assert report.headers["content-security-policy"] == "script-src 'none'"
        assert app.get("/reports/mine.html").status_code == 404  # Reviewers stay blind.

        with done.open().writing():
            label(app, done)
            wait_for(lambda: app.get("/status").json()["state"] == "waiting", "the publisher")
            everything = family(server.pid)
            server.kill()
        # Only now, since a run that a sensor had begun waits for the lock, and then finishes.
        wait_for(lambda: are_gone(everything), "every process to end")
    assert read_review(done.open()).nodes["0"].label == "Stroma"


def test_stopping_publishes_the_last_label(done):
    with histo(done, "serve", "--review-only", "--review-port", 0) as server:
        label(review_client(server), done)
        server.terminate()
        assert server.wait() == 0
    assert done.one("SELECT label FROM clusters WHERE cluster = '0'") == "Stroma"


def test_the_app_takes_the_port_after_dagsters_and_says_when_that_is_taken(done):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = done.command("serve", "--port", port - 1)
    assert result.returncode == 2
    assert f"port {port}" in result.stderr and "--review-port" in result.stderr
