"""Wall and CPU seconds of calls on one study, counting the processes that they start."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from histo_platform_tests.studies import HISTO


@dataclass
class Stopwatch:
    root: Path
    scratch: Path
    n_slides: int
    seconds: dict[str, tuple[float, float]] = field(default_factory=dict)
    """By call: wall, then CPU."""

    @contextmanager
    def timing(self, call: str) -> Iterator[None]:
        """A call without a name is not timed."""
        if not call:
            yield
            return
        of_children, own, start = _children_cpu(), time.process_time(), time.perf_counter()
        yield
        wall, own = time.perf_counter() - start, time.process_time() - own
        cpu = own + _children_cpu() - of_children
        self.seconds[call] = wall, cpu
        print(f"{self.n_slides:>6,} {wall:7.2f} s {cpu:7.2f} CPU s  {call}", file=sys.stderr)

    @property
    def environment(self) -> dict[str, str]:
        return os.environ | {"HISTO_STUDY": str(self.root), "HISTO_REVIEWER": "benchmark"}

    def run(self, call: str, *line: object, **variables: str) -> str:
        """From the process's start to its exit, in the scratch folder. Returns what it printed."""
        with self.timing(call):
            done = subprocess.run(
                list(map(str, line)),
                env=self.environment | variables,
                cwd=self.scratch,
                capture_output=True,
                text=True,
            )
        if done.returncode:
            raise RuntimeError(f"{call} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
        return done.stdout

    def histo(self, command: str, *arguments: object, case: str = "") -> str:
        call = f"`histo {command}`" + (case and f", {case}")
        return self.run(call, *HISTO, *command.split(), *arguments)


def _children_cpu() -> float:
    """Of those that have ended and of those that still run, such as a server."""
    own = psutil.Process()
    seconds = sum(own.cpu_times()[2:4])
    for child in own.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(child.cpu_times()[:4])
    return seconds
