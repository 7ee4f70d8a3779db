"""One small record per slide. Replacing it is the commit: records say what is done."""

import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path

from histo_platform.store.files import read_cached_json, write_json
from histo_platform.store.study import Study


@dataclass  # Never changed. Frozen ones take four times as long to make, by the ten thousand.
class SlideResult:
    """What was found in one slide's content under one recipe."""

    result_id: str
    recipe_id: str
    mpp: float | None
    """None, like the size, for imported embeddings whose file and slide do not tell."""
    width: int | None
    height: int | None
    origin: list[int]
    scanner: str
    n_tiles: int
    dim: int
    dropped: dict[str, int]
    empty_reason: str | None
    weights_hash: str
    code_version: str
    seconds: float
    focus_plane: int | None = None
    """The plane of a focus stack that was read, counted from 0; None for a single plane."""
    sample: int | None = None
    """The `[tiles] sample` that it was embedded with."""
    tile_weights: dict[str, float] = field(default_factory=dict)
    """By core, or "-1" outside any: how many tiles each stored one stands for, if more than 1."""
    n_unsampled: int = 0
    """Estimate of the tiles that passed quality control but are not in the sample."""

    @property
    def n_tissue_tiles(self) -> int:
        """How many tiles it would have without a sample; an estimate if it has one."""
        return self.n_tiles + self.n_unsampled

    def weight_of(self, core: int) -> float:
        """How many tiles a stored tile of this core stands for."""
        return self.tile_weights.get(str(core), 1.0)


@dataclass
class SlideRecord:
    """The last attempt at a slide: a result, or the reason why there is none."""

    slide_id: str
    cohort: str
    file: str
    stem: str
    size: int
    mtime_ns: int
    recipe_id: str
    content_hash: str | None = None
    result: SlideResult | None = None
    reason: str | None = None
    transient_failures: int = 0
    """Attempts in a row that failed for a cause that may go away; 0 when the file is at fault."""
    imported: bool = False
    """The embeddings came from another tool, so there is no file to miss."""

    @property
    def stamp(self) -> tuple[int, int]:
        return self.size, self.mtime_ns


def read_records(study: Study) -> dict[str, SlideRecord]:
    """Read an analysis's records, by slide ID."""
    records = map(_read, _files(study).values())
    return {record.slide_id: record for record in records if record}


def every_record(study: Study) -> Iterator[tuple[Path, SlideRecord]]:
    """Yield each record and its file, for the embeddings of every analysis, removed ones too."""
    for file in study.storage.glob("records*/[!.]*.json"):
        if record := _read(str(file)):
            yield file, record


def stored_samples(study: Study, slide_ids: Iterable[str]) -> set[int | None]:
    """Find the sample sizes that these slides were last stored with, in any analysis."""
    folders = list(study.storage.glob("records*"))
    records = (_read(f"{folder}/{slide_id}.json") for slide_id in slide_ids for folder in folders)
    return {record.result.sample for record in records if record and record.result}


def damaged_records(study: Study, readable: Collection[str]) -> list[Path]:
    """List the record files whose slide ID is not among those that could be read."""
    unread = sorted(file for name, file in _files(study).items() if name not in readable)
    return [Path(file) for file in unread if not _read(file)]


def read_record(study: Study, slide_id: str) -> SlideRecord | None:
    """Read a slide's record. Returns None if it is missing or damaged."""
    return _read(_file(study, slide_id))


def _files(study: Study) -> dict[str, str]:
    """List the record files, by slide ID."""
    folders = {study.records_folder, study.imports_folder}
    return {
        entry.name[:-5]: entry.path
        for folder in filter(Path.exists, folders)
        for entry in os.scandir(folder)
        if entry.name.endswith(".json")
        and (len(folders) == 1 or _folder(study, entry.name[:-5]) == folder)
    }


def _folder(study: Study, slide_id: str) -> Path:
    is_import = slide_id.rpartition("-")[0].endswith("_imported")
    return study.imports_folder if is_import else study.records_folder


def _file(study: Study, slide_id: str) -> str:
    return f"{_folder(study, slide_id)}/{slide_id}.json"


def _read(path: str) -> SlideRecord | None:
    try:
        stat = os.stat(path)  # noqa: PTH116 (read by the ten thousand)
    except FileNotFoundError:
        return None
    return _parse(path, stat.st_ino, stat.st_ctime_ns, stat.st_size)


@lru_cache(maxsize=2**18)
def _parse(path: str, *_stamp: int) -> SlideRecord | None:
    if not (fields := read_cached_json(path)):
        return None
    if "passing_failures" in fields:  # Its name in format 1.
        fields["transient_failures"] = fields.pop("passing_failures")
    result = fields.pop("result")
    return SlideRecord(**fields, result=SlideResult(**result) if result else None)


def commit_record(study: Study, record: SlideRecord) -> None:
    """Store a slide's record, which makes its result count."""
    write_json(Path(_file(study, record.slide_id)), asdict(record))


def remove_record(study: Study, slide_id: str) -> None:
    """Remove a slide's record. Its stored result stays until `histo gc`."""
    Path(_file(study, slide_id)).unlink(missing_ok=True)
