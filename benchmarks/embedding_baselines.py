"""The usual ways from a slide file to embeddings, rebuilt from OpenSlide, a DataLoader and timm.

Each is handed its tiles' coordinates and stores nothing, so its time flatters it.
"""

import copy
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from openslide import OpenSlide
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from histo_platform.embedding.job import EmbeddedSlide
from histo_platform.encoders.devices import has_native_bfloat16
from histo_platform.encoders.encoder import Encoder
from histo_platform.encoders.normalization import Normalization
from histo_platform.machine import cpu_count


@dataclass(frozen=True)
class Baseline:
    tiles_across: int
    """Side of the square of tiles that one `read_region` call fetches."""
    autocast: bool


BASELINES = {
    "plain": Baseline(1, autocast=False),
    "per_tile": Baseline(1, autocast=True),  # TRIDENT's design
    "blocks": Baseline(8, autocast=True),  # slide2vec's design
}


class Regions(Dataset):
    """An item is the normalised tiles of one read, float32 (n, 3, side, side)."""

    def __init__(self, slide: EmbeddedSlide, chosen: np.ndarray, tiles_across: int) -> None:
        self.path: Path = slide.job.path
        self.size, self.side = slide.size, slide.job.tiles.size
        self.normalization: Normalization = slide.normalization[-1]
        groups = defaultdict(list)
        for corner in np.stack([slide.x[chosen], slide.y[chosen]], axis=1):
            groups[tuple(corner // (tiles_across * self.size))].append(corner)
        self.groups = [np.array(corners) for corners in groups.values()]
        self.handle: OpenSlide | None = None

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: int) -> torch.Tensor:
        self.handle = self.handle or OpenSlide(self.path)
        corners = self.groups[index]
        origin, extent = corners.min(axis=0), np.ptp(corners, axis=0) + self.size
        region = self.handle.read_region(origin.tolist(), 0, extent.tolist()).convert("RGB")
        boxes = [(x, y, x + self.size, y + self.size) for x, y in (corners - origin).tolist()]
        shape = (self.side, self.side)
        tiles = [region.crop(box).resize(shape, Image.Resampling.BILINEAR) for box in boxes]
        mean, std = torch.tensor(self.normalization.mean), torch.tensor(self.normalization.std)
        return ((torch.from_numpy(np.stack(tiles)) / 255 - mean) / std).permute(0, 3, 1, 2)


def reference_embeddings(slide: EmbeddedSlide, chosen: np.ndarray, encoder: Encoder) -> np.ndarray:
    """OpenSlide, an antialiased resize and timm in float32."""
    regions = Regions(slide, chosen, tiles_across=1)
    return encoder.network(torch.cat([regions[i] for i in range(len(regions))])).numpy()


def tiles_per_second(
    baseline: Baseline, slides: list[EmbeddedSlide], encoder: Encoder, most_tiles: int
) -> float:
    """Over the first `most_tiles` tiles, after a batch to warm up."""
    device = torch.device(encoder.device)
    network = copy.deepcopy(encoder.network).to(device)
    batch_size = 16 if device.type == "cpu" else 512

    # Emulated bfloat16 is ten times slower than float32, and nobody would run that.
    autocast = baseline.autocast and (device.type != "cpu" or has_native_bfloat16())

    def embed(images: torch.Tensor) -> int:
        with torch.inference_mode(), torch.autocast(device.type, enabled=autocast):
            return len(network(images.to(device, non_blocking=True)).float().cpu())

    side = slides[0].job.tiles.size
    embed(torch.zeros(batch_size, 3, side, side))
    done, start = 0, time.perf_counter()
    for slide in slides:
        # A compact patch of the slide, so that block reads are as full as on a whole one.
        by_band = np.lexsort((slide.x, slide.y // (8 * slide.size)))
        loader = DataLoader(
            Regions(slide, np.sort(by_band[: most_tiles - done]), baseline.tiles_across),
            batch_size=max(1, batch_size // baseline.tiles_across**2),
            collate_fn=torch.cat,
            num_workers=cpu_count(),
            pin_memory=device.type == "cuda",
        )
        done += sum(embed(batch) for images in loader for batch in images.split(batch_size))
        if done >= most_tiles:
            break
    return done / (time.perf_counter() - start)
