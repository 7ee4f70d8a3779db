"""Whether a short DINO run lifts a small XCiT's KNN score above its random initialisation's.

    python -m benchmarks.pretraining LABELS.csv [--steps N] [--seed N]

The table lists prostate tiles of 256 pixels at about 1 um/px, with the columns path, label,
slide_id and data_provider. Each slide's tiles become a folder in a new study, on which
`histo pretrain` runs without seeing a label.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import tomlkit
import torch
from torch.optim.swa_utils import update_bn

from benchmarks.results import report
from histo_platform.encoders.network import load_network
from histo_platform.settings.pretraining import PretrainingSettings
from histo_platform.store.files import read_json
from histo_platform.store.pretraining import RunFolder
from histo_platform.store.study import open_study
from histo_platform.training.classifiers.scores import auroc
from histo_platform.training.pretraining.network import starting_network
from histo_platform.training.pretraining.probe import Probe, read_probe

ENCODER = "xcit_nano_12_p16_224"
SMALL_RUN = {
    "encoder": ENCODER,
    "from_scratch": True,
    "size": 128,
    "mpp": [2.0],
    "overlap": 0.0,
    "batch_size": 32,
    "tiles_per_visit": 4,
    "learning_rate": 0.0007,
    "teacher_temperature": 0.02,
    "prototypes": 128,
    "head_width": 512,
    "global_size": 64,
    "global_area": [0.2, 0.5],
    "local_crops": 0,
    "colour_changes": 0.2,
    "probe_group": "slide_id",
    "probe_negative": "benign",
    "probe_size": 128,
}


def make_study(root: Path, labels: Path, changes: dict[str, Any]) -> None:
    for path, slide in pl.read_csv(labels).select("path", "slide_id").iter_rows():
        link = root / "cohorts/tiles/slides" / slide / Path(path).name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(labels.parent / path)
    settings = {
        "cohorts": {"tiles": {"tile_folders": True, "mpp": 1.0}},
        "pretraining": SMALL_RUN | {"probe": str(labels)} | changes,
    }
    (root / "histo.toml").write_text(tomlkit.dumps(settings))


def read_probes(labels: Path, settings: PretrainingSettings, scratch: Path) -> dict[str, Probe]:
    """Every Radboud tile is cancer, so that over both hospitals the stain alone scores well."""
    table = pl.read_csv(labels).with_columns(path=f"{labels.parent}/" + pl.col("path"))
    table.filter(data_provider="karolinska").write_csv(scratch / "karolinska.csv")
    sets = {"all": labels, "karolinska": scratch / "karolinska.csv"}
    return {name: read_probe(path, settings) for name, path in sets.items()}


def compare(root: Path, labels: Path) -> list[dict[str, Any]]:
    study = open_study(root)
    settings = study.settings.pretraining
    folder, probes = RunFolder(study, settings.name), read_probes(labels, settings, root)
    colours = read_json(folder.record)["normalize"]
    mean, std = torch.tensor([colours["mean"], colours["std"]])[..., None, None]

    def batches(pixels: np.ndarray) -> Any:
        for batch in torch.from_numpy(pixels).split(64):
            yield (batch.permute(0, 3, 1, 2) / 255 - mean) / std

    calibrated, pixels = starting_network(ENCODER, None, settings), probes["all"].pixels
    update_bn(batches(np.random.default_rng(0).permutation(pixels)), calibrated)
    networks = {
        "random": starting_network(ENCODER, None, settings),
        "random, batch norm calibrated": calibrated,
        "DINO": load_network(ENCODER, folder.weights),
    }
    rows = []
    for name, network in networks.items():
        row: dict[str, Any] = {"seed": settings.seed, "weights": name}
        for tiles, probe in probes.items():
            with torch.no_grad():
                features = torch.cat([network.eval()(batch) for batch in batches(probe.pixels)])
            row[f"auroc_{tiles}"] = round(auroc(probe.labels, probe.shares(features.numpy())), 3)
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    labels = arguments.labels.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        make_study(Path(scratch), labels, {"steps": arguments.steps, "seed": arguments.seed})
        command = [sys.executable, "-m", "histo_platform", "pretrain", "--study", scratch]
        subprocess.run(command, check=True)
        seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        rows = compare(Path(scratch), labels)
    rows[-1] |= {"steps": arguments.steps, "cpu_seconds": round(seconds)}
    report("pretraining", rows, merge_on=("seed", "weights"))


if __name__ == "__main__":
    main()
