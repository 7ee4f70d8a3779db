"""A worker as a child process, spoken to in pickles over its standard input and output."""

import contextlib
import gc
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import IO, Any

from histo_platform.encoders.quick_import import import_timm
from histo_platform.ingest.workers.messages import (
    Died,
    Message,
    Ready,
    Task,
    WorkerSetup,
)

_early: list[subprocess.Popen[bytes]] = []


@contextlib.contextmanager
def early_process() -> Iterator[None]:
    """Let the next worker import torch already, before it is known what it is to embed."""
    _early.append(_start_process("early"))
    try:
        yield
    finally:
        while _early:
            with _early.pop() as unused:
                unused.kill()


def _start_process(*arguments: str) -> subprocess.Popen[bytes]:
    # Not multiprocessing, whose children import the parent's main module: Dagster's is slow.
    command = [sys.executable, "-P", "-m", __name__, *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


class LocalWorker:
    """The supervisor's handle on a child process that runs an `Embedder`."""

    def __init__(self, setup: WorkerSetup) -> None:
        self._process = _early.pop() if _early else _start_process()
        # A hung worker stops reading, and a full pipe must not hang its supervisor too.
        self._outbox: queue.SimpleQueue[WorkerSetup | Task | None] = queue.SimpleQueue()
        self._outbox.put(setup)
        threading.Thread(target=self._deliver, args=(self._process.stdin,), daemon=True).start()

    def send(self, task: Task) -> None:
        self._outbox.put(task)

    def receive(self) -> Message:
        assert self._process.stdout
        try:
            return pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            self._process.stdout.close()
            return Died()

    def kill(self) -> None:
        self._outbox.put(None)
        self._process.kill()
        # Freeing its memory takes a while, and on a dead network share it never ends.
        threading.Thread(target=self._process.wait, daemon=True).start()

    def _deliver(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(BrokenPipeError), pipe:
            for item in iter(self._outbox.get, None):
                _write(pipe, item)


def _write(pipe: IO[bytes], item: Any) -> None:
    pipe.write(pickle.dumps(item))
    pipe.flush()


def _serve_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    gc.disable()  # Until the encoder is loaded: importing torch leaves nothing to collect.
    # Whatever a library prints goes to standard error, clear of the messages.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    if sys.argv[1:]:
        import_timm()
    setup = pickle.load(sys.stdin.buffer)
    tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                tasks.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)  # The parent has closed the pipe, or has been killed.

    def say(message: Message) -> None:
        if isinstance(message, Ready):
            gc.freeze()
            gc.enable()
        with contextlib.suppress(BrokenPipeError):
            _write(answers, message)

    threading.Thread(target=listen, daemon=True).start()
    from histo_platform.ingest.workers.embedder import Embedder, forward_log

    forward_log(say)
    Embedder(setup, say).serve(iter(tasks.get, None))


if __name__ == "__main__":
    try:
        _serve_parent()
    except EOFError:
        pass  # The parent was killed before it had said anything.
    except Exception:
        traceback.print_exc()
    os._exit(1)  # Without waiting for reader threads, which may be stuck.
