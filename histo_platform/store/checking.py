"""Checking thousands of stored folders in another process, while this one reads the records."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from histo_platform.store.paths import is_intact

LEAST_FOR_A_PROCESS = 3000
"""Fewer folders are checked before a process has started."""


@contextmanager
def checking(storage: Path, places: Sequence[str]) -> Iterator[Callable[[], Sequence[str]]]:
    """Start checking. Yields a function that lists the places that may be damaged."""
    if len(places) < LEAST_FOR_A_PROCESS:
        yield lambda: places
        return
    with tempfile.TemporaryFile("w+") as listed:
        listed.write("\n".join(places))
        listed.seek(0)
        line = [sys.executable, "-P", "-m", __name__, str(storage)]
        with subprocess.Popen(
            line, stdin=listed, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as process:

            def suspects() -> Sequence[str]:
                found = process.communicate()[0].split()
                return places if process.returncode else found

            yield suspects


if __name__ == "__main__":
    os.chdir(sys.argv[1])  # Short paths open sooner.
    here = Path()
    print(*(place for place in sys.stdin.read().split() if not is_intact(here, place)))
