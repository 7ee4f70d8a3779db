"""Finding stored files that were deleted or cut short, so that the next run computes them again."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from histo_platform.store.checking import checking
from histo_platform.store.files import read_cached_json, write_json
from histo_platform.store.paths import is_intact, result_path
from histo_platform.store.records import SlideRecord
from histo_platform.store.snapshots import published_paths
from histo_platform.store.study import Study

Findings = Callable[[Iterable[SlideRecord]], frozenset[str]]


@contextmanager
def finding_damage(study: Study, verify: bool) -> Iterator[Findings]:
    """Start looking for damage. Yields a function of the records, which returns the places of the
    stored folders that are in use and damaged.

    With `verify`, every folder in use is looked at, and the findings are noted. Without it, only
    the noted ones are looked at again, which costs nothing in a sound study.
    """
    noted = noted_damage(study)
    published = published_paths(study) if verify or noted else []

    def findings(records: Iterable[SlideRecord]) -> frozenset[str]:
        if not (verify or noted):
            return frozenset()
        in_use = {result_path(r.result.result_id) for r in records if r.result}.union(published)
        suspects = {place for place in noted if place in in_use or (study.storage / place).exists()}
        if verify:
            suspects |= in_use.difference(published).union(damaged_of_published())
        damaged = frozenset(place for place in suspects if not is_intact(study.storage, place))
        if verify and damaged != noted:
            with suppress(OSError):  # A read-only study is checked too.
                write_json(_note(study), sorted(damaged))
        return damaged

    with checking(study.storage, published if verify else []) as damaged_of_published:
        yield findings


def noted_damage(study: Study) -> frozenset[str]:
    """Return the places that were damaged at the last check."""
    return frozenset(read_cached_json(_note(study)) or [])


def _note(study: Study) -> Path:
    return study.storage / f"damaged-{study.records_folder.name}.json"
