"""Delete every stored file that nothing uses, including those that were costly to compute."""

from dataclasses import dataclass
from pathlib import Path

from histo_platform.errors import StorageError
from histo_platform.ingest.recipe import embedding_space
from histo_platform.ingest.scorings import current_scorings
from histo_platform.store import paths
from histo_platform.store.classifiers import read_applied
from histo_platform.store.cluster_models import read_coverage
from histo_platform.store.files import UNFINISHED
from histo_platform.store.garbage import paths_in_use, prune_snapshots, remove, unused
from histo_platform.store.label_log import read_edits
from histo_platform.store.records import every_record
from histo_platform.store.search_index import unused_parts
from histo_platform.store.selections import unused_masks
from histo_platform.store.snapshots import snapshots
from histo_platform.store.study import Study


@dataclass(frozen=True)
class Freed:
    """The number and size of the unused files of one kind."""

    kind: str
    items: int
    megabytes: float


def collect_garbage(study: Study, dry_run: bool = False) -> list[Freed]:
    """Delete unused files that could be computed again, and report them by kind.

    The caller holds the writer's lock.
    """
    if not dry_run:
        prune_snapshots(study, keep=1)
    used = paths_in_use(study, snapshots(study)[-1:] if dry_run else snapshots(study))
    scorings = current_scorings(study, embedding_space(study))[0] if read_applied(study) else []
    records = dict(every_record(study))
    folders = {
        f for each in study.analyses.values() for f in (each.records_folder, each.imports_folder)
    }
    if damaged := [
        file for folder in folders for file in folder.glob("[!.]*.json") if file not in records
    ]:
        raise StorageError(
            f"{damaged[0]} is damaged, so it is not known which embeddings are in use. Run "
            "`histo run` first. No embeddings were deleted."
        )
    for file, record in records.items():
        if not (record.imported or file.parent in folders):  # Of a removed analysis.
            if not dry_run:
                file.unlink()
        elif record.result:
            used.add(paths.result_path(record.result.result_id))
            used.update(scoring.place(record.result.result_id) for scoring in scorings)
    for model_id in {edit.model_id for edit in read_edits(study)}:
        if labelled := read_coverage(study, model_id):
            used.update(labelled.paths)

    superseded = {
        # First, since they link to the others.
        "cohort tables": unused(study, f"{paths.TABLES}/[!.]*", used),
        "tiles and embeddings": unused(study, f"{paths.RESULTS}/result=*", used),
        "cluster assignments": unused(study, f"{paths.ASSIGNMENTS}/*/result=*", used),
        "tile predictions": unused(study, f"{paths.PREDICTIONS}/*/result=*", used),
        "tile selections": unused_masks(study),
        "search index": unused_parts(study, used),
        "unfinished writes": [
            path
            for parent in ("", "*/", f"{paths.ASSIGNMENTS}/[!.]*/", f"{paths.PREDICTIONS}/[!.]*/")
            for path in study.storage.glob(f"{parent}{UNFINISHED}*")
        ],
    }
    freed = [
        Freed(kind, len(found), round(sum(map(_bytes_in, found)) / 1e6, 1))
        for kind, found in superseded.items()
    ]
    if not dry_run:
        remove(path for found in superseded.values() for path in found)
    return freed


def _bytes_in(path: Path) -> int:
    return sum(file.lstat().st_size for file in [path, *path.rglob("*")] if file.is_file())
