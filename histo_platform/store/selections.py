"""Which tiles of each slide an analysis with `only_tiles` uses.

A tile set is a slide's result and a mask of its tiles. Without `only_tiles` there is no mask, and
the tile set's ID is the result's.
"""

from __future__ import annotations

from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from histo_platform.store.files import digest, read_cached_json, write_bytes, write_json
from histo_platform.store.records import SlideResult
from histo_platform.store.study import Study

if TYPE_CHECKING:
    import numpy as np

Selection = dict[str, tuple[str, str]]
"""By result: a hash of what its mask was made from, and the mask's ID."""

_NO_TILES = "0x"


def tile_set_id(study: Study, result_id: str) -> str:
    """Name the tiles that the analysis uses of a slide: its result, then any mask."""
    if not study.own_settings.only_tiles or "-" in result_id:
        return result_id
    return f"{result_id}-{read_selection(study).get(result_id, ('', _NO_TILES))[1]}"


def count_selected(study: Study, result: SlideResult) -> int:
    """Count the tiles that the analysis uses of a slide."""
    mask_id = tile_set_id(study, result.result_id).partition("-")[2]
    return int(mask_id.partition("x")[0]) if mask_id else result.n_tiles


def read_mask(study: Study, result_id: str, n_tiles: int) -> np.ndarray:
    """Return bool (n_tiles,): which of a slide's tiles the analysis uses."""
    import numpy as np

    mask_id = tile_set_id(study, result_id).partition("-")[2]
    if mask_id in ("", _NO_TILES):
        return np.full(n_tiles, not mask_id)
    return np.unpackbits(np.fromfile(_mask_file(study, mask_id), np.uint8), count=n_tiles) > 0


def has_mask(study: Study, mask_id: str, n_tiles: int) -> bool:
    """Whether a mask is stored whole."""
    file = _mask_file(study, mask_id)
    return file.exists() and file.stat().st_size == (n_tiles + 7) // 8


def write_mask(study: Study, mask: np.ndarray) -> str:
    """Store a bool mask, and return its ID, which starts with the number of tiles that it keeps."""
    import numpy as np

    packed = np.packbits(mask).tobytes()
    mask_id = f"{mask.sum()}x{digest(packed.hex())}"
    write_bytes(_mask_file(study, mask_id), packed)
    return mask_id


def read_selection(study: Study) -> Selection:
    """Read which mask each slide has under `only_tiles`."""
    file = _selection_file(study)
    return _read_selection(file, file.stat().st_mtime_ns) if file.exists() else {}


def write_selection(study: Study, selection: Selection) -> None:
    """Store which mask each slide has under `only_tiles`."""
    write_json(_selection_file(study), selection)
    _read_selection.cache_clear()


def unused_masks(study: Study) -> list[Path]:
    """List the masks that no analysis's selection names."""
    selections = map(read_cached_json, study.storage.glob("selections/*.json"))
    used = {mask_id for selection in selections for _, mask_id in (selection or {}).values()}
    return [file for file in study.storage.glob("selections/masks/*") if file.name not in used]


@lru_cache(16)
def _read_selection(file: Path, mtime_ns: int) -> Selection:
    return {name: tuple(pair) for name, pair in (read_cached_json(file) or {}).items()}


def _selection_file(study: Study) -> Path:
    return study.storage / "selections" / f"{study.clusters_owner}.json"


def _mask_file(study: Study, mask_id: str) -> Path:
    return study.storage / "selections" / "masks" / mask_id
