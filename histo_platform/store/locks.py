"""Work that only one process may do at a time. A lock is released when its process dies."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from histo_platform.errors import SettingsError


@contextmanager
def alone(lock_file: Path, refusal: str) -> Iterator[None]:
    """Refuses at once if another process holds the lock."""
    from filelock import FileLock, Timeout

    with ExitStack() as held:
        try:
            held.enter_context(FileLock(lock_file, blocking=False))
        except Timeout:
            raise SettingsError(refusal) from None
        yield
