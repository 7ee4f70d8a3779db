"""Inside a worker: hash each slide, embed it unless its result is stored, and write the result."""

from __future__ import annotations

import itertools
import logging
import queue
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from histo_platform.embedding.job import EmbeddedSlide, FailedSlide, Progress, SlideJob
from histo_platform.errors import EncoderError, HistoError, storage_error
from histo_platform.ingest.recipe import result_id
from histo_platform.ingest.study_encoder import check_pinned
from histo_platform.ingest.workers.messages import (
    DevicesFound,
    Fatal,
    Finished,
    Log,
    Message,
    Ready,
    RecipeIds,
    Started,
    Task,
    WorkerSetup,
)
from histo_platform.model_zoo.registry import restore_registration
from histo_platform.slides.formats import stamp_of
from histo_platform.store.files import hash_files, write_json
from histo_platform.store.paths import result_folder
from histo_platform.store.records import SlideResult
from histo_platform.store.results import read_known_tiles, read_result, write_result

if TYPE_CHECKING:
    from histo_platform.encoders.encoder import Encoder

# Hashing reads a slide into the page cache; further ahead, large slides would evict each other.
_HASHED_AHEAD = 2


class Embedder:
    def __init__(self, setup: WorkerSetup, say: Callable[[Message], None]) -> None:
        self._setup = setup
        self._say = say
        self._jobs: queue.Queue[SlideJob | None] = queue.Queue(_HASHED_AHEAD)
        self._lock = threading.Lock()
        # Each job's tasks: the first is being embedded, and any others are copies of it.
        self._waiting: dict[str, list[Task]] = {}

    def serve(self, tasks: Iterable[Task]) -> None:
        """Returns when the tasks end, or after a fatal error."""
        self._say(Started())
        threading.Thread(target=self._feed, args=(tasks,), daemon=True).start()
        try:
            encoders = self._load_encoders()
        except HistoError as error:
            self._jobs.get()  # Renamed and already stored slides need no encoder.
            self._say(Fatal(error))
            return
        try:
            if isinstance(encoders, EncoderError):
                self._fail_slides(encoders)
            else:
                self._embed(encoders)
        except HistoError as error:
            self._say(Fatal(error))

    def _load_encoders(self) -> list[Encoder] | EncoderError:
        """Load the encoders. In a study with imported embeddings, an error is only returned."""
        from histo_platform.encoders import load_encoder
        from histo_platform.encoders.devices import choose_devices

        size, encoders = self._setup.tile_size, []
        devices = choose_devices(self._setup.device)
        gpus = [device for device in devices if device.startswith("cuda")]
        device, *others = devices + gpus * (self._setup.workers_per_gpu - 1)
        for setup in self._setup.encoders:
            settings, pin = setup.settings, setup.weights_pin
            try:
                restore_registration(settings.name, setup.registration)
                encoder = load_encoder(
                    settings.name,
                    settings.weights,
                    settings.normalize,
                    device,
                    **settings.network_options,
                )
            except EncoderError as error:
                if self._setup.has_imports:
                    return error
                raise
            check_pinned(encoder, pin)
            if not pin.exists():
                with storage_error(pin.parent):
                    write_json(pin, encoder.weights_hash)
            encoders.append(encoder)
        # Now the weights are downloaded for all workers, and a bad device cannot hide the others.
        self._say(DevicesFound(device, others))
        for encoder in encoders:  # Compiling may take longer than a ready worker may stay silent.
            encoder.engine(size, size, self._setup.expected_tiles)
        self._say(Ready(encoders[0].device))
        return encoders

    def _fail_slides(self, cause: EncoderError) -> None:
        """Fail each slide that would need the encoder, so that the run goes on without it."""
        reason = (
            "No features were imported for this slide. Import them with `histo import`, or take "
            f"the slide out of its folder. It cannot be embedded here: {cause}"
        )
        for job in iter(self._jobs.get, None):
            with self._lock:
                tasks = self._waiting.pop(job.key)
            for task in tasks:
                failure = Finished(task.job.key, task.content_hash, reason=reason, transient=True)
                self._finish(task, failure)

    def _feed(self, tasks: Iterable[Task]) -> None:
        self._admit_all(tasks)
        self._jobs.put(None)

    def _admit_all(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            try:
                self._admit(task)
            except OSError as error:
                reason = f"Could not be read ({error.strerror}). Check its share and permissions."
                self._finish(task, Finished(task.job.key, reason=reason, transient=True))

    def _admit(self, task: Task) -> None:
        key, chunks = task.job.key, itertools.count(1)

        def still_hashing() -> None:
            if next(chunks) % 512 == 0:
                self._say(Progress(key))

        members = (task.folder / member for member in task.found.members)
        content_hash = task.content_hash or hash_files(members, still_hashing)
        task = replace(task, content_hash=content_hash)
        name = result_id(content_hash, task.recipes[0].current[-1])
        with self._lock:
            stored = [self._find_stored(content_hash, recipes) for recipes in task.recipes]
            if all(stored):
                results = [result for result in stored if result]
                self._finish(task, Finished(key, content_hash, results, reused=True))
                return
            if name in self._waiting:
                self._waiting[name].append(task)
                return
            self._waiting[name] = [task]
        self._waiting[name][0] = task = self._with_known_tiles(task, content_hash)
        self._jobs.put(replace(task.job, key=name))

    def _with_known_tiles(self, task: Task, content_hash: str) -> Task:
        """Add the tiles that every encoder has embedded for another sample, if there are any."""
        folders, recipes = [], []
        for ids in task.recipes:
            for stored, new in ids.other_samples.items():
                folder = result_folder(self._setup.storage, result_id(content_hash, stored))
                if (result := read_result(folder)) and result.n_tiles:
                    folders.append(folder)
                    recipes.append(RecipeIds([new]))
                    break
            else:
                return task
        try:
            known = read_known_tiles(folders)
        except (OSError, ValueError):  # The files are damaged, so all is embedded again.
            return task
        return replace(task, job=replace(task.job, known=known), recipes=recipes)

    def _find_stored(self, content_hash: str, recipes: RecipeIds) -> SlideResult | None:
        for recipe_id in (*recipes.current, *recipes.earlier):
            folder = result_folder(self._setup.storage, result_id(content_hash, recipe_id))
            if (result := read_result(folder)) and (result.n_tiles or recipe_id in recipes.current):
                return result
        return None

    def _embed(self, encoders: list[Encoder]) -> None:
        from histo_platform.embedding.stream import embed_slides
        from histo_platform.encoders.group import EncoderGroup

        def on_progress(name: str, done: int, planned: int) -> None:
            if tasks := self._waiting.get(name):
                self._say(Progress(tasks[0].job.key, done, planned))

        jobs = iter(self._jobs.get, None)
        encoder = EncoderGroup(encoders) if encoders[1:] else encoders[0]
        for slide in embed_slides(jobs, encoder, on_progress, self._setup.expected_tiles):
            task = self._waiting[slide.job.key][0]
            finished = self._store(task, slide, encoders)
            with self._lock:
                copies = self._waiting.pop(slide.job.key)[1:]
            self._finish(task, finished)
            if copies:
                threading.Thread(target=self._admit_all, args=(copies,), daemon=True).start()

    def _store(
        self, task: Task, slide: EmbeddedSlide | FailedSlide, encoders: list[Encoder]
    ) -> Finished:
        key, content_hash = task.job.key, task.content_hash
        if isinstance(slide, FailedSlide):
            return Finished(key, content_hash, reason=slide.reason, transient=slide.transient)
        if not content_hash or _has_changed(task):
            return Finished(key)
        results, column = [], 0
        for encoder, recipes in zip(encoders, task.recipes, strict=True):
            recipe_id = recipes.current[-1 if slide.mpp == task.job.fallback_mpp else 0]
            folder = result_folder(self._setup.storage, result_id(content_hash, recipe_id))
            own = replace(slide, embeddings=slide.embeddings[:, column : column + encoder.dim])
            column += encoder.dim
            with storage_error(folder.parent):
                results.append(write_result(folder, own, recipe_id, encoder.weights_hash))
        return Finished(key, content_hash, results)

    def _finish(self, task: Task, finished: Finished) -> None:
        self._say(Finished(task.job.key) if _has_changed(task) else finished)


def _has_changed(task: Task) -> bool:
    try:
        return stamp_of(task.folder / member for member in task.found.members) != task.found.stamp
    except OSError:
        return True


def forward_log(say: Callable[[Message], None]) -> None:
    """Send this process's log to the supervisor, which shows it to the user."""
    logger = logging.getLogger("histo_platform")
    logger.addHandler(_Forward(say))
    logger.setLevel(logging.INFO)
    logger.propagate = False


class _Forward(logging.Handler):
    def __init__(self, say: Callable[[Message], None]) -> None:
        super().__init__()
        self._say = say

    def emit(self, record: logging.LogRecord) -> None:
        self._say(Log(record.levelno, self.format(record)))
