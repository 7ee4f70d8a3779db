"""From slide files to stored embeddings, beside the usual designs and two real peers.

    python -m benchmarks.embedding --image he.jpeg [--only NAME ...]

Slides are synthetic, paved with the given H&E image. XCiT's weights are seeded noise, which costs
what trained weights cost. Rows measured earlier on the same hardware stay in the results.
"""

import argparse
import math
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tifffile

from benchmarks.embedding_baselines import BASELINES, reference_embeddings, tiles_per_second
from benchmarks.embedding_peers import TOOLS, time_tool
from benchmarks.results import RESULTS, report
from benchmarks.slide_builder import build_slide
from histo_platform.embedding.job import EmbeddedSlide, SlideJob
from histo_platform.embedding.stream import embed_slides
from histo_platform.encoders import load_encoder
from histo_platform.encoders.agreement import cosines
from histo_platform.encoders.devices import choose_device
from histo_platform.encoders.encoder import Encoder
from histo_platform.machine import cache_folder
from histo_platform.model_zoo.built_in import BUILT_IN
from histo_platform.settings.tiles import TileSettings
from histo_platform.store.results import write_result
from histo_platform_tests.slides.vendor_files import write_mirax
from histo_platform_tests.tiny_encoder import write_weights

SETTINGS = TileSettings()
CHECKED_TILES = 16
BIOPSY_TILES, BIOPSY_TISSUE_SHARE = 300, 0.08
LONG_JOB = 10**9


@dataclass(frozen=True)
class Case:
    mpp: float = 0.5
    layout: Literal["dense", "biopsies", "jpeg2000", "mirax"] = "dense"
    encoder: str = "prostate-s"
    precision: Literal["auto", "float32"] = "auto"
    baselines: tuple[str, ...] = ("per_tile", "blocks")


CASES = {
    "20x": Case(baselines=tuple(BASELINES)),
    "40x": Case(0.2527),
    "biopsies": Case(0.4862, "biopsies"),
    "jpeg2000": Case(layout="jpeg2000"),
    "mirax": Case(0.4862, "mirax"),
    "float32": Case(precision="float32", baselines=("plain",)),
    "dino-vit-s": Case(encoder="dino-vit-s", baselines=("per_tile",)),
    "prostate-m": Case(encoder="prostate-m", baselines=("per_tile",)),
}
MEMORY_CASES = {"100k-pyramid": True, "100k-flat": False}


@cache
def stand_in_weights(name: str, folder: Path) -> Path:
    return write_weights(folder / f"{name}.pth", name=BUILT_IN[name].network)


def build_slides(case: Case, tiles: int, image: Path, folder: Path) -> list[Path]:
    """About `tiles` tiles in all, less those that fall in a gland's lumen."""
    tile_px = round(SETTINGS.size * SETTINGS.mpp / case.mpp)
    if case.layout == "biopsies":
        side = round(tile_px * math.sqrt(BIOPSY_TILES / BIOPSY_TISSUE_SHARE))
        path = folder / "biopsy.tiff"
        build_slide(path, image, side, side, case.mpp, tissue_share=BIOPSY_TISSUE_SHARE)
        return [path] * max(2, tiles // BIOPSY_TILES)
    # MIRAX is converted from pixels in memory, so there one smaller slide is read many times.
    copies = math.ceil(tiles / 5000) if case.layout == "mirax" else 1
    side = -(-tile_px * math.isqrt(tiles // copies) // 1024) * 1024
    if case.layout == "jpeg2000":
        return [build_slide(folder / "slide.svs", image, side, side, case.mpp, "jpeg2000")]
    path = build_slide(folder / "slide.tiff", image, side, side, case.mpp)
    if case.layout == "mirax":
        path = write_mirax(folder / "slide.mrxs", tifffile.imread(path), case.mpp)
    return [path] * copies


def least_cosine(slide: EmbeddedSlide, encoder: Encoder) -> float:
    """Stops the benchmark if the embeddings that were timed are wrong."""
    chosen = np.unique(np.linspace(0, len(slide.x) - 1, CHECKED_TILES).astype(int))
    found, expected = slide.embeddings[chosen], reference_embeddings(slide, chosen, encoder)
    own = cosines(found, expected)
    least = 0.999 if slide.size == SETTINGS.size else 0.99
    # Random weights make all tiles look alike, so each must also be nearer its own than another's.
    if not (own.min() >= least and (own > cosines(found, np.roll(expected, 1, axis=0))).all()):
        raise SystemExit(f"Wrong embeddings for {slide.job.path.name}: cosines {own}")
    return float(own.min())


def time_stream(paths: list[Path], encoder: Encoder) -> tuple[list[EmbeddedSlide], float]:
    """Embed and store the slides. Returns them, and the seconds that it took."""
    slides = []
    jobs = [SlideJob(str(number), path, SETTINGS) for number, path in enumerate(paths)]
    start = time.perf_counter()
    for slide in embed_slides(jobs, encoder, expected_tiles=LONG_JOB):
        if not isinstance(slide, EmbeddedSlide):
            raise SystemExit(f"{slide.job.path.name} failed: {slide.reason}")
        write_result(paths[0].parent / "results" / slide.job.key, slide)
        slides.append(slide)
    return slides, time.perf_counter() - start


def measure_stream(
    case: Case, paths: list[Path], baseline_tiles: int, work: Path
) -> dict[str, Any]:
    trained = case.encoder == "dino-vit-s"
    weights = None if trained else stand_in_weights(case.encoder, work)
    start = time.perf_counter()
    encoder = load_encoder(case.encoder, weights, precision=case.precision)
    engine = encoder.engine(SETTINGS.size, SETTINGS.size, LONG_JOB)
    set_up_seconds = time.perf_counter() - start

    shape = (8 * engine.lanes * engine.batch_size, SETTINGS.size, SETTINGS.size, 3)
    noise = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    encoder.embed(noise[: len(noise) // 4])
    start = time.perf_counter()
    model_rate = len(encoder.embed(noise)) / (time.perf_counter() - start)

    slides, seconds = time_stream(paths, encoder)
    tiles = sum(len(slide.x) for slide in slides)
    return {
        "runs_as": f"{encoder.device}: {engine.description}",
        "tiles": tiles,
        "tiles_per_s": round(tiles / seconds, 1),
        "model_alone": round(model_rate, 1),
        **{
            name: round(tiles_per_second(BASELINES[name], slides, encoder, baseline_tiles), 1)
            for name in case.baselines
        },
        "least_cosine": round(least_cosine(slides[-1], encoder), 6),
        "set_up_s": round(set_up_seconds, 1),
    }


def measure(name: str, options: argparse.Namespace, work: Path) -> tuple[str, dict[str, Any]]:
    """The table that the row belongs to, and the row."""
    folder = Path(tempfile.mkdtemp(dir=work))
    if name in CASES:
        paths = build_slides(CASES[name], options.tiles, options.image, folder)
        return "embedding", measure_stream(CASES[name], paths, options.baseline_tiles, work)
    weights = stand_in_weights("prostate-s", work)
    if name in MEMORY_CASES:
        from benchmarks.embedding_memory import measure_memory

        path, pyramid = folder / "slide.tiff", MEMORY_CASES[name]
        build_slide(path, options.image, 100_000, 100_000, 0.5, "jpeg", 0.5, pyramid)
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            return "embedding_memory", process.submit(measure_memory, path, weights).result()
    return "embedding_whole_run", measure_whole_run(name, weights, folder, options)


def measure_whole_run(
    tool: str, weights: Path, folder: Path, options: argparse.Namespace
) -> dict[str, Any]:
    def run(tiles: int) -> tuple[int, float]:
        side = math.ceil(math.sqrt(tiles)) * SETTINGS.size
        path = build_slide(folder / "slide.tiff", options.image, 2 * side, side, tissue_share=0.5)
        return time_tool(tool, path, weights, options.peers)

    run(16)  # A tool's first run compiles code and fills caches.
    # The tiny slide's time is nearly all start-up. Without it, the rate is that of an endless job.
    (few, start_up), (tiles, seconds) = run(16), run(options.run_tiles)
    return {
        "tiles": tiles,
        "seconds": round(seconds, 1),
        "tiles_per_s": round(tiles / seconds, 1),
        "tiny_slide_s": round(start_up, 1),
        "tiles_per_s_after_start_up": round((tiles - few) / (seconds - start_up), 1),
    }


def main() -> None:
    on_cpu = choose_device(None) == "cpu"
    names = [*CASES, *MEMORY_CASES, *TOOLS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--image", type=Path, required=True, help="an H&E image, at about 20x")
    # The peers are measured on a CPU only.
    add("--only", nargs="+", choices=names, default=names if on_cpu else names[:-2])
    add("--tiles", type=int, default=400 if on_cpu else 90_000, help="for each row of the stream")
    add("--baseline-tiles", type=int, default=96 if on_cpu else 20_000)
    add("--run-tiles", type=int, default=5600, help="area of tissue for the whole commands")
    add("--peers", type=Path, default=cache_folder() / "peers", help="their installs")
    add("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    tables: dict[str, list[dict[str, Any]]] = {}
    try:
        with tempfile.TemporaryDirectory() as work:
            for name in options.only:
                table, row = measure(name, options, Path(work))
                print(name, row, file=sys.stderr)
                tables.setdefault(table, []).append({"case": name, **row})
    finally:  # An hour's rows are not lost to a failure in the last.
        for table, rows in tables.items():
            report(table, rows, ["case"], options.results)


if __name__ == "__main__":
    main()
