"""Install the wheel, and then the git URL, as users do; run the demo and the servers from each.

Plain pip chooses every version but those of torch and what torch needs. These gigabytes are
linked from uv's cache, where `make install` left them. The second environment borrows the
first's libraries, once the wheel has been removed from it.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import requests

from histo_platform_tests.processes import reserved_port, started, wait_for

ROOT = Path(__file__).resolve().parents[1]
LIBRARIES = f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
WHOLE_DEMO, SHORT_DEMO = 160, 24
"""Patients."""
DEFINITIONS = """{ assetNodes { assetKey { path } }
    workspaceOrError { ... on Workspace { locationEntries { locationOrLoadError {
        ... on PythonError { message } } } } } }"""


def run(*command, status=0):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == status, f"{command} exited with {done.returncode}:\n{done.stdout}"
    return done.stdout


def new_environment(name):
    run(sys.executable, "-m", "venv", name)
    return Path(name).resolve()


def link_torch(uv, environment):
    locked = (ROOT / "requirements.lock").read_text().splitlines()
    pins = Path("torch.txt").resolve()
    pins.write_text("\n".join(line for line in locked if line.startswith("torch")))
    run(uv, "pip", "install", "--python", environment, "--requirement", pins)
    os.environ["PIP_CONSTRAINT"] = str(pins)


def pip(environment, *arguments):
    run(environment / "bin/pip", *arguments)


def check_files(environment):
    committed = run("git", "-C", ROOT, "ls-tree", "-r", "--name-only", "HEAD", "histo_platform")
    lacking = [name for name in committed.split() if not (environment / LIBRARIES / name).exists()]
    assert not lacking, f"not installed: {lacking}"


def check_demo(histo, study, patients):
    def count(rows):
        query = f"SELECT count(*) FROM ({rows})"
        return int(run(histo, "sql", "--study", study, "--format", "csv", query).split()[-1])

    run(histo, "--help")
    run(histo, "demo", study, "--patients", str(patients))
    assert count("SELECT DISTINCT patient_id FROM cluster_fractions") == patients
    if patients == WHOLE_DEMO:
        assert count("FROM survival_summary WHERE adds") == 3, "the planted signal was missed"
        assert count("FROM caveats") == 0
    assert Path(study, "reports/synthetic/index.html").exists()
    assert "needs the `train` extra" in run(histo, "pretrain", "--study", study, status=2)


def check_servers(histo, study):
    ports = reserved_port(), reserved_port()
    dagster, review = (f"http://127.0.0.1:{port}" for port in ports)
    command = [histo, "serve", "--study", study, "--port", ports[0], "--review-port", ports[1]]
    with started(command, stdout=None, stderr=None) as server:

        def loaded_assets():
            assert server.poll() is None, "`histo serve` stopped"
            time.sleep(0.5)
            with suppress(requests.ConnectionError):
                answer = requests.post(f"{dagster}/graphql", json={"query": DEFINITIONS})
                assert '"message"' not in answer.text, answer.text
                return {node["assetKey"]["path"][0] for node in answer.json()["data"]["assetNodes"]}

        assert {"slides", "embeddings", "survival_models"} <= wait_for(loaded_assets, "Dagster")
        requests.get(dagster).raise_for_status()
        for page in ("", "slides", "static/page.js", "leaflet/leaflet.js"):
            requests.get(f"{review}/{page}").raise_for_status()


def check(environment, patients):
    histo, study = environment / "bin/histo", f"demo-{environment.name}"
    pip(environment, "check")
    check_files(environment)
    check_demo(histo, study, patients)
    check_servers(histo, study)
    print(f"Installed from {environment.name}: the demo ran, and both servers answered.")


def main(uv):
    # Only what is imported gets compiled, and only once.
    for name in ("PYTHONDONTWRITEBYTECODE", "PYTHONPATH"):
        os.environ.pop(name, None)

    wheel = new_environment("wheel")
    link_torch(uv, wheel)
    pip(wheel, "wheel", "--no-deps", "--wheel-dir", "dist", ROOT)
    pip(wheel, "install", "--no-compile", *Path("dist").glob("*.whl"))
    check(wheel, WHOLE_DEMO)
    pip(wheel, "uninstall", "--yes", "histo-platform")

    git = new_environment("git")
    (git / LIBRARIES / "borrowed.pth").write_text(str(wheel / LIBRARIES))
    pip(git, "install", f"git+{ROOT.as_uri()}")
    check(git, SHORT_DEMO)


if __name__ == "__main__":
    uv = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(uv)
