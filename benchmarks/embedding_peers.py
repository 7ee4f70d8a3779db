"""Whole commands from start to exit: `histo run`, LazySlide, and HistoPrep with HistoEncoder.

All get the same slide, 224 px tiles and the same XCiT-S12 weights, and otherwise their defaults.
Each peer is installed, with uv, into an environment of its own. Model hubs are switched off.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pyarrow.parquet as pq

UV = shutil.which("uv") or Path(__file__).parents[1] / ".uv/bin/uv"
"""The machine's own uv, or the one that `make install` fetched."""
REQUIREMENTS = {
    "lazyslide": ["lazyslide==0.13.0"],
    "histoencoder": ["histoprep==2.0.5", "histoencoder==0.1.1", "numpy<2", "openslide-bin"],
}

# It stores nothing: `wsi.write()` fails with the anndata and pandas that it installs.
LAZYSLIDE_SCRIPT = """
import sys

import lazyslide
import timm
import torch
from torchvision import transforms
from wsidata import open_wsi

slide, weights = sys.argv[1:]
model = timm.create_model("xcit_small_12_p16_224", num_classes=0).eval()
model.load_state_dict(torch.load(weights))
normalize = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
wsi = open_wsi(slide)
lazyslide.pp.find_tissues(wsi)
lazyslide.pp.tile_tissues(wsi, 224, mpp=0.5)
lazyslide.tl.feature_extraction(
    wsi, model, transform=transforms.Compose([transforms.ToTensor(), normalize]), device="cpu"
)
print(len(wsi.shapes["tiles"]))
"""

Run = Callable[..., str]


def time_tool(tool: str, slide: Path, weights: Path, peers: Path) -> tuple[int, float]:
    """Tiles embedded and seconds taken, in a fresh folder."""
    programs = Path(sys.executable).parent if tool == "histo" else _install(tool, peers)
    seconds = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment = os.environ | {
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "TORCH_HOME": str(folder / "torch"),
            "PYTHONDONTWRITEBYTECODE": "",
        }
        stand_in = folder / "torch/hub/checkpoints/prostate_small.pth"
        stand_in.parent.mkdir(parents=True)
        shutil.copy(weights, stand_in)

        def run(program: str, *arguments: object, timed: bool = True) -> str:
            command = [str(programs / program), *map(str, arguments)]
            start = time.perf_counter()
            done = subprocess.run(
                command, cwd=folder, env=environment, capture_output=True, text=True
            )
            if done.returncode:
                raise SystemExit(f"{program} failed:\n{done.stdout}{done.stderr}")
            seconds.append(timed * (time.perf_counter() - start))
            return done.stdout

        return TOOLS[tool](run, folder, slide, stand_in), sum(seconds)


def _histo(run: Run, folder: Path, slide: Path, weights: Path) -> int:
    run("histo", "init", "study", timed=False)
    slides = folder / "study/cohorts/benchmark/slides"
    slides.mkdir(parents=True)
    shutil.copy(slide, slides)
    (folder / "study/histo.toml").write_text(f"[encoder]\nweights = {json.dumps(str(weights))}\n")
    run("histo", "run", "--study", "study")
    query = "SELECT count(*) AS n FROM embeddings"
    rows = run("histo", "sql", query, "--study", "study", "--format", "json", timed=False)
    return json.loads(rows)[0]["n"]


def _lazyslide(run: Run, folder: Path, slide: Path, weights: Path) -> int:
    output = run("python", "-c", LAZYSLIDE_SCRIPT, shutil.copy(slide, folder), weights)
    return int(output.split()[-1])


def _histoencoder(run: Run, folder: Path, slide: Path, weights: Path) -> int:
    shutil.copy(slide, folder)
    tiling = ("--width", 224, "--max-background", 0.5, "--backend", "OPENSLIDE")
    run("HistoPrep", "--input", slide.name, "--output", "tiles", *tiling)
    run("HistoEncoder", "extract", "--input_dir", "tiles", "--model-name", "prostate_small", "-c")
    return sum(pq.read_metadata(path).num_rows for path in folder.glob("tiles/*/features*.parquet"))


TOOLS = {"histo": _histo, "lazyslide": _lazyslide, "histoencoder": _histoencoder}


def _install(tool: str, peers: Path) -> Path:
    environment = peers / tool
    if not environment.exists():
        # 3.11, because HistoEncoder's torch has no later build.
        subprocess.run([UV, "venv", "-q", "--python", "3.11", environment], check=True)
    install = [UV, "pip", "install", "-q", "--python", environment / "bin/python"]
    subprocess.run([*install, *REQUIREMENTS[tool]], check=True)
    return environment / "bin"
