"""Embeddings of labelled images, kept by their content so that none is computed twice."""

import uuid
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from histo_platform.machine import cache_folder
from histo_platform.training.classifiers.labelled_set import IMAGE
from histo_platform.training.classifiers.vectors import VectorFile
from histo_platform.training.classifiers.windows import Windows
from histo_platform.training.prefetch import embed_prefetched

if TYPE_CHECKING:
    from histo_platform.encoders.encoder import Encoder

SHARD_WINDOWS = 4096
READ_AT_ONCE = 64


def embed_windows(
    windows: Windows,
    encoder: "Encoder",
    side_px: int,
    out: VectorFile,
    on_progress: Callable[[int, int], None],
) -> None:
    """Embed windows into `out`, using the cache. Progress counts only uncached ones."""
    network = encoder.name, encoder.weights_hash, encoder.pooling, encoder.arguments
    options = filter(None, [windows.detail_px, windows.labelled.stain])
    space = repr((network, encoder.normalization, side_px, *options))
    folder = cache_folder() / "embeddings" / xxhash.xxh3_64_hexdigest(space.encode())
    folder.mkdir(parents=True, exist_ok=True)
    images = windows.labelled.identities[IMAGE][windows.owners].tolist()
    keys = np.array(
        [xxhash.xxh3_64_intdigest(b, i) for b, i in zip(windows.boxes, images, strict=True)],
        np.uint64,
    )
    missing = _copy_known(folder, keys, out)
    if len(missing):
        encoder.engine(side_px, side_px, expected_tiles=len(missing))

    read = partial(windows.read, side_px=side_px)
    for first in range(0, len(missing), SHARD_WINDOWS):
        rows, found = missing[first : first + SHARD_WINDOWS], []
        parts = np.split(rows, range(READ_AT_ONCE, len(rows), READ_AT_ONCE))
        for embeddings in embed_prefetched(encoder, side_px, read, parts, len(rows)):
            found.append(embeddings.astype(np.float16))
            on_progress(first + sum(map(len, found)), len(missing))
        out[rows] = vectors = np.concatenate(found)
        np.savez(unfinished := folder / f".{uuid.uuid4().hex}.npz", keys=keys[rows], v=vectors)
        unfinished.rename(unfinished.with_name(unfinished.name[1:]))


def _copy_known(folder: Path, keys: np.ndarray, out: VectorFile) -> np.ndarray:
    """Returns the rows that no shard holds. A damaged shard holds nothing."""
    order = np.argsort(keys)
    ordered, is_known = keys[order], np.zeros(len(keys), bool)
    for path in sorted(folder.glob("[!.]*.npz")):
        with suppress(zipfile.BadZipFile, EOFError, ValueError), np.load(path) as shard:
            first, end = (np.searchsorted(ordered, shard["keys"], s) for s in ("left", "right"))
            if copies := (end - first).sum():
                sources = np.repeat(np.arange(len(first)), end - first)
                rows = order[first[sources] + np.arange(copies) - np.searchsorted(sources, sources)]
                out[rows], is_known[rows] = shard["v"][sources], True
    return np.flatnonzero(~is_known)
