"""What a tile costs the host when a GPU does the rest, beside bare JPEG decoding.

    python -m benchmarks.host_cost --image he.jpeg [--only NAME ...]

It needs no GPU. Synthetic slides are hashed, tiled, screened, normalised by slide, batched and
stored by the product's own code. The encoder does nothing. The GPU's other work is run on one tiny
tile of each block, so that torch's calls are counted, but not the arithmetic.
"""

import argparse
import ctypes
import math
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
import simplejpeg
import tifffile
import torch

from benchmarks.results import RESULTS, report
from benchmarks.slide_builder import TILE, build_slide
from histo_platform.embedding.device_pixels import SPARE_SHARE_OF_MEMORY, TorchTileReader
from histo_platform.embedding.job import EmbeddedSlide, SlideJob
from histo_platform.embedding.stream import embed_slides
from histo_platform.encoders.engine import Batch, Engine, pack
from histo_platform.encoders.normalization import IMAGENET
from histo_platform.settings.tiles import TileSettings
from histo_platform.slides.blocks import TileBlock
from histo_platform.slides.levels import Windows
from histo_platform.store.files import hash_files
from histo_platform.store.results import write_result

SETTINGS = TileSettings()
BATCH_SIZE, LANES, DIM = 512, 4, 384
GPU_BYTES = 80 * 10**9
TINY_PX = 32


@dataclass(frozen=True)
class Case:
    mpp: float
    tiles: int
    tissue_share: float = 1.0
    copies: int = 1


CASES = {
    "20x": Case(0.4862, 10_000),
    "20x-large": Case(0.4862, 25_000),
    "40x": Case(0.2527, 6_000),
    "biopsies": Case(0.4862, 300, tissue_share=0.08, copies=25),
}


class StandInReader(TorchTileReader):
    """Decodes as for a GPU, and makes the same torch calls, but on one tiny tile."""

    spare_bytes = int(GPU_BYTES * SPARE_SHARE_OF_MEMORY)

    def make_tiles(self, block: TileBlock, windows: Windows, with_sums: bool) -> list[torch.Tensor]:
        size = round(block.squares.size * TINY_PX / block.side_px)
        square = replace(block.squares[np.zeros(1, int)], size=size)
        first = replace(windows, table=windows.table[:1], boxes=windows.boxes[:1])
        tiny = replace(block, squares=square, side_px=TINY_PX)
        _, _, *sums = super().make_tiles(tiny, first, with_sums)
        count, side = len(block), block.side_px
        pixels = torch.empty((count, side, side, 3), dtype=torch.uint8, device="meta")
        return [pixels, torch.ones(count), *(values.expand(count, 3) for values in sums)]


def idle_encoder() -> Any:
    """An encoder that packs its batches on a device without memory, and computes nothing."""
    shape = BATCH_SIZE, SETTINGS.size, SETTINGS.size, 3
    pixels = torch.empty(shape, dtype=torch.uint8, device="meta")
    affine, embeddings = np.zeros((BATCH_SIZE, 2, 3), "f4"), np.ones((BATCH_SIZE, DIM), "f4")

    def forward(batch: Batch) -> np.ndarray:
        return embeddings[: pack(batch, pixels, affine)].copy()

    engine = Engine("nothing", forward, BATCH_SIZE, forward, ThreadPoolExecutor(LANES), LANES)
    return SimpleNamespace(
        dim=DIM, normalization=IMAGENET, per_slide=True, engine=lambda *_: engine
    )


class GilSampler:
    """Measures the share of CPU time in which the running thread holds the interpreter's lock.

    The system interrupts the process at even steps of its CPU time, and a compiled handler asks
    Python whether the interrupted thread holds the lock. Other load on the machine is not counted.
    """

    def __init__(self) -> None:
        self._counts = (ctypes.c_int64 * 2)()
        holds_lock = ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi))
        # labs() returns its argument, which turns an address into a pointer for compiled code.
        pointer = ctypes.POINTER(ctypes.c_int64)
        to_pointer = ctypes.CFUNCTYPE(pointer, ctypes.c_int64)(("labs", ctypes.CDLL(None)))
        address = ctypes.addressof(self._counts)

        def count(_: int) -> None:
            to_pointer(address)[holds_lock()] += 1

        self._handler = numba.cfunc("void(intc)")(count)

    @contextmanager
    def sampling(self) -> Iterator[None]:
        ctypes.CDLL(None).signal(signal.SIGPROF, ctypes.c_void_p(self._handler.address))
        signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    def take_share(self) -> float:
        """The share since the last call."""
        (free, held), self._counts[:] = list(self._counts), [0, 0]
        return held / (free + held)


def build(case: Case, image: Path, folder: Path) -> Path:
    tile_px = round(SETTINGS.size * SETTINGS.mpp / case.mpp)
    side = round(tile_px * math.sqrt(case.tiles / case.tissue_share))
    return build_slide(
        folder / "slide.tiff", image, side, side, case.mpp, "jpeg", case.tissue_share
    )


def run_stream(path: Path, copies: int, reader: StandInReader) -> EmbeddedSlide:
    """From the file to stored results, as a worker does it. Returns the last."""

    def jobs() -> Iterator[SlideJob]:
        for number in range(copies):
            yield SlideJob(f"{hash_files([path])}-{number}", path, SETTINGS)

    with tempfile.TemporaryDirectory() as folder:
        for slide in embed_slides(jobs(), idle_encoder(), reader=reader):
            if not isinstance(slide, EmbeddedSlide):
                raise SystemExit(f"{path.name} failed: {slide.reason}")
            write_result(Path(folder, "results", slide.job.key), slide)
    assert isinstance(slide, EmbeddedSlide)
    return slide


def bare_decoding_seconds(path: Path, slide: EmbeddedSlide) -> float:
    """Decode each stored tile under the slide's tiles once, from memory into one buffer."""
    with tifffile.TiffFile(path) as tiff:
        page: Any = tiff.pages.first
        touched = np.zeros(page.chunked[:2], bool)
        for x, y in zip(slide.x, slide.y, strict=True):
            rows, columns = (slice(n // TILE, (n + slide.size - 1) // TILE + 1) for n in (y, x))
            touched[rows, columns] = True
        spans = np.column_stack([page.dataoffsets, page.databytecounts])[touched.ravel()]
    data = memoryview(path.read_bytes())
    streams = [data[offset : offset + count] for offset, count in spans.tolist()]
    side = TILE // round(slide.size / SETTINGS.size)  # A 40x scan is decoded at half size.
    buffer = np.empty((side, side, 3), np.uint8)
    start = time.process_time()
    for stream in streams:
        simplejpeg.decode_jpeg(stream, min_height=side, min_width=side, buffer=buffer)
    return time.process_time() - start


def measure(case: Case, path: Path, sampler: GilSampler, rounds: int) -> dict[str, Any]:
    """Medians of several rounds, in each of which the stream and bare decoding take turns."""
    host, bare, reader = [], [], StandInReader("cpu")
    for _ in range(rounds):
        start = time.process_time()
        slide = run_stream(path, case.copies, reader)
        host.append((time.process_time() - start) / case.copies / len(slide.x) * 1e6)
        bare.append(bare_decoding_seconds(path, slide) / len(slide.x) * 1e6)
    with sampler.sampling():  # In rounds of their own, since the interruptions cost time too.
        for _ in range(3):
            run_stream(path, case.copies, reader)
    gil_us = np.median(host) * sampler.take_share()
    return {
        "tiles_a_slide": len(slide.x),
        "host_us": round(np.median(host)),
        "bare_decoding_us": round(np.median(bare)),
        "ratio": round(float(np.median(np.divide(host, bare))), 2),
        "gil_us": round(float(gil_us), 1),
        "tiles_per_s_that_the_gil_allows": round(float(1e6 / gil_us), -3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--image", type=Path, required=True, help="an H&E image, at about 20x")
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    sampler, rows = GilSampler(), []
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            path = build(CASES[name], options.image, Path(folder))
            rows.append({"case": name, **measure(CASES[name], path, sampler, options.rounds)})
        print(rows[-1], file=sys.stderr)
    report("host_cost", rows, ["case"], options.results)


if __name__ == "__main__":
    main()
