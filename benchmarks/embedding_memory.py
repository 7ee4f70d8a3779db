"""Peak memory from a slide file to stored embeddings. Meant to run in a process of its own."""

import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import torch

from histo_platform.embedding.job import EmbeddedSlide, SlideJob
from histo_platform.embedding.stream import embed_slides
from histo_platform.encoders import load_encoder
from histo_platform.encoders.engine import Batch
from histo_platform.settings.tiles import TileSettings
from histo_platform.store.results import write_result

REAL_BATCHES_ON_CPU = 100


def measure_memory(slide: Path, weights: Path) -> dict[str, int]:
    """A CPU would need an hour for such a slide, so there the model runs on the first batches only.

    Those fill every queue, as a slow model does. Later batches get constant embeddings, which take
    the same room as real ones.
    """
    settings = TileSettings()
    encoder = load_encoder("prostate-s", weights)
    engine = encoder.engine(settings.size, settings.size)
    encoder.embed(np.zeros((engine.lanes * engine.batch_size, *[settings.size] * 2, 3), np.uint8))
    if not torch.cuda.is_available():
        forward, real = engine.forward, iter(range(1, REAL_BATCHES_ON_CPU + 1))

        def shortened(batch: Batch) -> np.ndarray:
            count = sum(len(tiles.pixels) for tiles in batch)
            return forward(batch) if next(real, 0) else np.ones((count, encoder.dim), np.float32)

        engine.forward = shortened
    loaded = psutil.Process().memory_info().rss
    (result,) = embed_slides([SlideJob("slide", slide, settings)], encoder)
    if not isinstance(result, EmbeddedSlide):
        raise RuntimeError(result.reason)
    with tempfile.TemporaryDirectory() as folder:
        write_result(Path(folder) / "result", result)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    return {
        "tiles": len(result.x),
        "loaded_mb": round(loaded / 1e6),
        "peak_above_loaded_mb": round((peak - loaded) / 1e6),
    }
