"""Which files in a folder are slides, and which files make up each one."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from stat import S_ISDIR

from histo_platform.slides.zarr_stores import is_store, store_stats

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png"})
TILE_SUFFIXES = IMAGE_SUFFIXES | {".tif", ".tiff"}
SLIDE_SUFFIXES = TILE_SUFFIXES | frozenset(
    ".avs .bif .btf .czi .dcm .mrxs .ndpi .qptiff .scn .svs .svslide .tf2 .tf8 .vms .vmu".split()  # noqa: SIM905
)
UNSUPPORTED = {
    ".vsi": "Olympus VSI",
    ".isyntax": "Philips iSyntax",
    ".i2syntax": "Philips iSyntax",
    ".kfb": "KFBIO",
    ".sdpc": "Sqray SDPC",
    ".mds": "Motic MDS",
    ".mdsx": "Motic MDS",
    ".lif": "Leica LIF",
    ".nd2": "Nikon ND2",
    ".tmap": "UNIC TMAP",
    ".jp2": "Plain JPEG 2000",
    ".bmp": "BMP",
    ".webp": "WebP",
}
SYSTEM_NAMES = frozenset(
    {"$recycle.bin", "system volume information", "lost+found", "__macosx", "@eadir", "#recycle"}
)
LARGE_FILE_BYTES = 10**6
# Archives often name a DICOM file with a bare word or number, or with its dotted identifier.
MAYBE_DICOM_NAME = re.compile(r"(?i)(?!dicomdir$)[^.]*|.*\.(\d+|dicom|ima)")
# The series' identifier follows the study's, which tells it from references to other series.
DICOM_SERIES = re.compile(rb"(?s) \0\x0d\0UI..[\d.]+[\0 ]? \0\x0e\0UI..([\d.]+)")


Stamp = tuple[int, int]
"""The total size of a slide's files, and their newest time in nanoseconds."""


@dataclass(frozen=True)
class SlideFile:
    file: str
    """What to open: a file or a folder, relative to the slides folder, with forward slashes."""
    stem: str
    members: tuple[str, ...]
    """Every file that holds the slide's bytes, relative to the slides folder and sorted.

    For a Zarr store, which may have millions, only its folder.
    """
    size: int
    mtime_ns: int
    unsupported: str | None = None
    """Why the slide cannot be read, and what to do."""

    @property
    def stamp(self) -> Stamp:
        return self.size, self.mtime_ns


@dataclass(frozen=True)
class Listing:
    """What a slides folder holds at any depth, apart from hidden and system files."""

    folder: Path
    slides: list[SlideFile]
    other_files: list[str]
    """Files that belong to no slide, relative to the folder. Both lists are sorted."""

    def passed_over(self) -> list[str]:
        """The other files that are large enough to be slides. Their sizes are only read now."""
        large = []
        for file in self.other_files:
            with suppress(OSError):
                if (self.folder / file).stat().st_size >= LARGE_FILE_BYTES:
                    large.append(file)
        return large


def list_folder(folder: Path, tile_folders: bool = False) -> Listing:
    """Find the slides in a folder. The only files that are opened are those that may be DICOM."""
    found = list(_walk(os.fspath(folder), "", tile_folders, ()))
    slides = sorted((f for f in found if isinstance(f, SlideFile)), key=lambda slide: slide.file)
    return Listing(folder, slides, sorted(f for f in found if isinstance(f, str)))


def find_slides(folder: Path, tile_folders: bool = False) -> list[SlideFile]:
    """The slides at any depth, sorted."""
    return list_folder(folder, tile_folders).slides


def is_hidden(name: str) -> bool:
    """Whether a file is hidden, temporary or the operating system's own."""
    return name.startswith((".", "~$")) or name.lower() in SYSTEM_NAMES


def suffix_of(name: str) -> str:
    """Return a file name's ending in lower case, with its dot."""
    return name[name.rfind(".") :].lower() if "." in name else ""


def stem_of(name: str) -> str:
    """Return a file name without its ending, and without `.ome`."""
    stem, dot, ending = name.rpartition(".")
    if not dot or ending.isdigit():  # DICOM without an ending
        return name
    return stem[:-4] if stem.lower().endswith(".ome") else stem


def tile_images(folder: Path) -> list[os.DirEntry[str]]:
    """The ready-cut tiles of one slide. HistoPrep keeps them in `tiles/`, beside thumbnails."""
    inner = folder / "tiles"
    files = _files(inner if inner.is_dir() else folder)
    return [entry for entry in files if suffix_of(entry.name) in TILE_SUFFIXES]


def dicom_files(folder: Path) -> list[os.DirEntry[str]]:
    """List the DICOM files that lie directly in a folder."""
    return [entry for entry in _files(folder) if is_dicom(entry)]


def is_dicom(file: Path | os.DirEntry[str]) -> bool:
    """Whether the file ends in .dcm, or has no format's ending and DICOM's signature."""
    if (suffix := suffix_of(file.name)) in SLIDE_SUFFIXES:
        return suffix == ".dcm"
    with suppress(OSError):
        if MAYBE_DICOM_NAME.fullmatch(file.name) and file.is_file():
            return _dicom_header(os.fspath(file), *stamp_of([file]))[0]
    return False


def is_zarr(folder: Path) -> bool:
    """Whether a folder is a Zarr store."""
    return is_store(os.fspath(folder), (entry.name for entry in _entries(folder)))


def slide_members(path: Path) -> list[Path]:
    """The files of the MIRAX or DICOM slide that `path` belongs to; else just `path`."""
    if suffix_of(path.name) == ".mrxs" and (data := path.with_suffix("")).is_dir():
        return [path, *(Path(entry.path) for entry in _files(data))]
    if is_dicom(path):
        for series in _dicom_series(dicom_files(path.parent)):
            if any(entry.name == path.name for entry in series):
                return [Path(entry.path) for entry in series]
    return [path]


def stamp_of(members: Iterable[Path | os.DirEntry[str]]) -> Stamp:
    """Return the total size and the latest modification time of a slide's files."""
    size, times = 0, []
    for member in members:
        own = member.stat()
        for stat in store_stats(member) if S_ISDIR(own.st_mode) else [own]:
            size += stat.st_size
            times.append(stat.st_mtime_ns)
    return size, max(times, default=0)


def has_changed(path: Path, stamp: Stamp) -> bool:
    """Whether the slide at `path` is no longer as `find_slides` stamped it."""
    is_loose_files = path.is_dir() and not is_zarr(path)
    now = stamp_of(
        dicom_files(path) or tile_images(path) if is_loose_files else slide_members(path)
    )
    if suffix_of(path.name) in (".vms", ".vmu"):  # Its stamp counts side files too.
        return now[1] > stamp[1]
    return now != stamp


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted(entries, key=lambda entry: entry.name)


def _files(folder: str | Path) -> list[os.DirEntry[str]]:
    return [entry for entry in _entries(folder) if not is_hidden(entry.name) and entry.is_file()]


def _walk(
    folder: str, prefix: str, tiled: bool, parents: tuple[str, ...]
) -> Iterator[SlideFile | str]:
    """Yield the slides, and the path of each other file."""
    real = os.path.realpath(folder)
    if real in parents:  # a link that leads back up
        return
    entries = _entries(folder)
    if prefix and is_store(folder, (entry.name for entry in entries)):
        file = prefix[:-1]
        name = file.rpartition("/")[2]
        stem = stem_of(name) if suffix_of(name) == ".zarr" else name
        yield SlideFile(file, stem, (file,), *stamp_of([Path(folder)]))
        return
    entries = [entry for entry in entries if not is_hidden(entry.name)]
    folders = {entry.name: entry for entry in entries if entry.is_dir()}
    files = {entry.name: entry for entry in entries if entry.name not in folders}
    cut = len(folder.rstrip(os.sep)) + 1

    def slide(name: str, members: list[os.DirEntry[str]], reason: str | None = None) -> SlideFile:
        """Without a `name`, the slide is this folder."""
        file = prefix + name if name else prefix[:-1]
        stem = stem_of(name) if name else file.rpartition("/")[2]
        paths = sorted(prefix + member.path[cut:].replace(os.sep, "/") for member in members)
        try:
            stamp = stamp_of(members)
        except FileNotFoundError:
            return SlideFile(file, stem, (), 0, 0, "The file, or its link's target, is gone.")
        return SlideFile(file, stem, tuple(paths), *stamp, reason)

    if tiled and prefix and (images := tile_images(Path(folder))):
        yield slide("", images)
        if "tiles" in folders:
            return
        files = {name: e for name, e in files.items() if suffix_of(name) not in TILE_SUFFIXES}

    for name in [name for name in files if suffix_of(name) in (".vms", ".vmu")]:
        own = re.compile(re.escape(stem_of(name)) + r"(?i:(\(.*\)|_map\d*|_macro)?\.(jpg|opt|ngr))")
        parts = [files.pop(other) for other in list(files) if own.fullmatch(other)]
        yield slide(name, [files.pop(name), *parts])

    all_series = _dicom_series(
        [files.pop(n) for n, entry in list(files.items()) if is_dicom(entry)]
    )
    for series in all_series:
        whole_folder = prefix and len(all_series) == 1 and len(series) > 1
        yield slide("" if whole_folder else series[0].name, series)

    for name, entry in files.items():
        suffix = suffix_of(name)
        if suffix == ".mrxs":
            data = folders.pop(stem_of(name), None)
            yield slide(name, [entry, *(_files(data.path) if data else [])])
        elif suffix in SLIDE_SUFFIXES:
            yield slide(name, [entry])
        elif suffix in UNSUPPORTED:
            folders.pop(f"_{stem_of(name)}_", None)  # where a VSI keeps its pixels
            yield slide(name, [entry], _unsupported(suffix))
        else:
            yield prefix + name

    for name, entry in folders.items():
        try:
            yield from list(_walk(entry.path, f"{prefix}{name}/", tiled, (*parents, real)))
        except PermissionError:
            yield SlideFile(prefix + name, name, (), 0, 0, "No permission to list this folder.")


def _unsupported(suffix: str) -> str:
    return (
        f"{UNSUPPORTED[suffix]} files ({suffix}) are not supported. "
        "Export the slide as a tiled OME-TIFF, SVS or DICOM."
    )


def _dicom_series(files: list[os.DirEntry[str]]) -> list[list[os.DirEntry[str]]]:
    if len(files) < 2:
        return [files] if files else []
    by_series = defaultdict(list)
    for entry in files:
        try:
            _, series = _dicom_header(entry.path, *stamp_of([entry]))
        except OSError:
            series = None
        by_series[series].append(entry)
    # A file without a readable header is most likely a level that is still being copied.
    unknown = by_series.pop(None, [])
    if len(by_series) == 1:
        return [files]
    return [*by_series.values(), *([entry] for entry in unknown)]


@lru_cache(maxsize=2**17)
def _dicom_header(path: str, _size: int, _mtime_ns: int) -> tuple[bool, bytes | None]:
    """Whether the file has DICOM's signature, and the identifier of its series."""
    with Path(path).open("rb") as file:
        header = file.read(2**16)
    match = DICOM_SERIES.search(header)
    return header[128:132] == b"DICM", match[1] if match else None
