"""An encoder made ready for one device and tile size: batches in, embeddings out."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tiles:
    """Tiles that share a normalisation. A batch is a sequence of these."""

    pixels: Any
    """uint8 (n, height, width, 3): an array, or a tensor on any device."""
    affine: np.ndarray
    """float32 (2, 3), from `Normalization.affine`."""


Model = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""uint8 pixels (n, height, width, 3) and each tile's affine (n, 2, 3) -> (n, dim)."""
Batch = Sequence[Tiles]
Forward = Callable[[Batch], np.ndarray]
"""Embeds a batch as float32 (n, dim). Safe to call from several threads at once."""


def scale_batch(tiles_of_224_px: int, height: int, width: int) -> int:
    """As many tiles of another size as hold the same number of pixels."""
    return max(1, tiles_of_224_px * 224 * 224 // (height * width))


def pack(batch: Batch, pixels: torch.Tensor, affine: np.ndarray) -> int:
    """Copy a batch to the start of (size, h, w, 3) and (size, 2, 3) buffers; returns its length."""
    count = 0
    for tiles in batch:
        rows, source = slice(count, count + len(tiles.pixels)), tiles.pixels
        if isinstance(source, np.ndarray):
            source = torch.from_numpy(np.require(source, requirements=["C", "W"]))
        pixels[rows], affine[rows] = source, tiles.affine
        count = rows.stop
    return count


def normalize(pixels: torch.Tensor, affine: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """uint8 (n, h, w, 3) and (n, 2, 3) -> the model's input (n, 3, h, w), channels last."""
    rows = affine.repeat(1, 1, pixels.shape[2])  # A CPU is slow on runs of three values.
    scaled = torch.addcmul(rows[:, None, 1], pixels.flatten(2), rows[:, None, 0])
    return scaled.to(dtype).view(pixels.shape).permute(0, 3, 1, 2)


def from_pixels(network: Any, dtype: torch.dtype) -> Model:
    """Wrap a network so that it takes uint8 pixels and normalises them itself."""
    return lambda pixels, affine: network(normalize(pixels, affine, dtype))


def eager_forward(model: Model, device: str, batch_size: int) -> Forward:
    """Run a model in the calling thread.

    Short batches are padded: kernels are chosen by shape, and a tile's embedding must not depend
    on how many others came with it.
    """

    def forward(batch: Batch) -> np.ndarray:
        pixels = torch.zeros((batch_size, *batch[0].pixels.shape[1:]), dtype=torch.uint8)
        affine = np.zeros((batch_size, 2, 3), np.float32)
        count = pack(batch, pixels, affine)
        with torch.inference_mode():
            embeddings = model(pixels.to(device), torch.from_numpy(affine).to(device))
            return embeddings[:count].float().cpu().numpy()

    return forward


def one_by_one(batch: Batch) -> list[Tiles]:
    """Split a batch into single tiles."""
    return [Tiles(tile[None], tiles.affine) for tiles in batch for tile in tiles.pixels]


@dataclass(eq=False)
class Engine:
    """Runs batches on `lanes` threads: a core each on a CPU, an upload buffer each on a GPU."""

    description: str
    forward: Forward
    batch_size: int
    exact: Forward
    """The plain network in float32, for one tile at a time."""
    threads: ThreadPoolExecutor
    lanes: int

    def submit(self, batch: Batch) -> Future[np.ndarray]:
        """Embed at most `batch_size` tiles as float32 (n, dim)."""
        return self.threads.submit(self._embed, batch)

    def _embed(self, batch: Batch) -> np.ndarray:
        embeddings = self.forward(batch)
        overflowed = np.flatnonzero(~np.isfinite(embeddings).all(axis=1))
        if len(overflowed):
            log.info("%d tiles overflowed, and are embedded again in float32", len(overflowed))
            tiles = one_by_one(batch)
            for row in overflowed:
                embeddings[row] = self.exact([tiles[row]])[0]
        return embeddings


def single_core_threads(count: int, device: str = "cpu") -> ThreadPoolExecutor:
    """Threads in each of which torch uses one core and `device`. The caller's settings stay."""
    callers_threads = torch.get_num_threads()
    all_started = threading.Barrier(count)

    def keep_to_one_core(_: int) -> None:
        torch.get_num_threads()  # A thread takes the process's default on its first call.
        torch.set_num_threads(1)
        all_started.wait()
        # A new thread would otherwise use GPU 0. After the barrier, since it may raise.
        if device.startswith("cuda"):
            torch.cuda.set_device(device)

    pool = ThreadPoolExecutor(count, thread_name_prefix="encoder")
    try:
        list(pool.map(keep_to_one_core, range(count)))
    finally:
        torch.set_num_threads(callers_threads)
    return pool
