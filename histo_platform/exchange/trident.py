"""Embeddings in TRIDENT's layout, which CLAM and the slide encoders read too."""

from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from histo_platform.exchange.file_status import FileStatus
from histo_platform.exchange.published import Published, PublishedSlide, check_destination
from histo_platform.slides.scale import MPP_AT_1X
from histo_platform.store.files import replacing
from histo_platform.store.results import read_embeddings, read_squares


def export_h5(published: Published, out: Path, overwrite: bool = False) -> Iterator[FileStatus]:
    targets = [out / f"{slide.name}.h5" for slide in published.slides]
    check_destination(published.study, targets, overwrite)
    for slide, target in zip(published.slides, targets, strict=True):
        with replacing(target) as unfinished, h5py.File(unfinished, "w", locking=False) as file:
            _write(file, published, slide)
        yield FileStatus(slide.name, "exported", slide.result.n_tiles)


def _write(file: h5py.File, published: Published, slide: PublishedSlide) -> None:
    settings, result, folder = published.study.settings, slide.result, published.folder_of(slide)
    x, y, size = read_squares(folder).T
    features = file.create_dataset("features", (result.n_tiles, result.dim), np.float32)
    done = 0
    for rows in read_embeddings(folder):
        features[done : done + len(rows)] = rows
        done += len(rows)
    coords = file.create_dataset("coords", data=np.column_stack([x, y]).astype(np.int64))
    # `savetodir` is relative, so that a shared file does not tell of this machine's folders.
    parent, _, name = slide.name.rpartition("/")
    common = {"name": name, "savetodir": parent}
    features.attrs.update(common, encoder=settings.encoder.name, weights_hash=result.weights_hash)
    target = MPP_AT_1X / settings.tiles.mpp
    is_imported = slide.planned.record and slide.planned.record.imported
    stated = {
        "patch_size": settings.tiles.size,
        "patch_size_level0": int(size[0]),
        "target_magnification": target,
        "level0_magnification": target * int(size[0]) / settings.tiles.size,
        "overlap": None if is_imported else round(settings.tiles.size * settings.tiles.overlap),
        "level0_width": result.width,
        "level0_height": result.height,
        "level0_mpp": result.mpp,
    }
    coords.attrs.update(common | {key: value for key, value in stated.items() if value is not None})
