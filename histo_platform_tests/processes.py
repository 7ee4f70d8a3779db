"""Real processes for tests: started in groups of their own, and never left behind."""

import atexit
import contextlib
import os
import socket
import subprocess
import time

import psutil

from histo_platform_tests.studies import HISTO


def reserved_port():
    """A port where nothing listens, and which the system gives to nobody until this process ends.

    A server can take it by its number. A port that is only free now could go to another program
    while the server starts.
    """
    holder = socket.socket()
    atexit.register(holder.close)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", 0))
    return holder.getsockname()[1]


def wait_for(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return found


def family(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return []


def kill_all(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def are_gone(processes):
    def is_gone(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(is_gone, processes))


@contextlib.contextmanager
def started(command, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    with subprocess.Popen(list(map(str, command)), start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            kill_all(family(process.pid))


def histo(study, *arguments, **options):
    return started([*HISTO, *arguments, "--study", study.root], **options)


def serving(study):
    """`histo serve`, with its output in the test's own."""
    ports = "--port", reserved_port(), "--review-port", 0
    return histo(study, "serve", *ports, stdout=None, stderr=None)


def with_startup_code(folder, code):
    """An environment in which every Python process runs `code` first."""
    (folder / "sitecustomize.py").write_text(code)
    paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


_STUCK = """
import itertools, pathlib, sys, time

if any(word.endswith(("workers.local", "default_worker.py")) for word in sys.orig_argv):
    from histo_platform.store import results

    write, calls = results.write_tiles, itertools.count(1)

    def stuck(*arguments):
        write(*arguments)
        if next(calls) == 2:
            pathlib.Path(__file__).with_name("is stuck").touch()
            time.sleep(600)

    results.write_tiles = stuck
"""


def with_stuck_worker(folder):
    """An environment in which a worker hangs halfway through writing its second result.

    It then makes the file `is stuck` in `folder`.
    """
    return with_startup_code(folder, _STUCK)
