"""Synthetic labelled tiles: `cancer` has more nuclei than `benign`."""

import json

import simplejpeg
from click.testing import CliRunner

from histo_platform.cli.main import main
from histo_platform_tests.slide_files import tissue_pixels

NUCLEI = {"benign": 0.05, "cancer": 0.5, "stroma": 0.25}


def write_image(path, seed, label="benign", height=64, width=64):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(simplejpeg.encode_jpeg(tissue_pixels(height, width, seed, NUCLEI[label])))


def write_set(folder, slides=range(10), labels=("benign", "cancer"), tiles=5, side=64, mpp=None):
    """A folder for each class, and `labels.csv`, whose path is returned."""
    lines = ["path,label,slide_id,site" + ",mpp" * bool(mpp)]
    for slide in slides:
        label = labels[slide % len(labels)]
        for tile in range(tiles):
            file = f"{label}/scan{slide}x_{tile}.jpg"
            write_image(folder / file, 100 * slide + tile, label, side, side)
            lines.append(f"{file},{label},s{slide},site{slide // 2 % 2}" + f",{mpp}" * bool(mpp))
    (folder / "labels.csv").write_text("\n".join(lines) + "\n")
    return folder / "labels.csv"


def classify(*arguments):
    """`histo classifier ...` outside any study: the result, and its rows if it printed any."""
    line = ["classifier", *map(str, arguments), "--format", "json"]
    result = CliRunner().invoke(main, line, catch_exceptions=False)
    return result, json.loads(result.stdout or "[]")
