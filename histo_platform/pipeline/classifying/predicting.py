"""Scoring the tiles of every slide that an applied classifier has not seen."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from histo_platform.encoders.devices import choose_device
from histo_platform.errors import SettingsError, SlideError, storage_error
from histo_platform.machine import cpu_count
from histo_platform.pipeline.classifying.applied import Scoring, unscored
from histo_platform.pipeline.pixels import open_planned
from histo_platform.pipeline.plan import Plan
from histo_platform.pipeline.planned_slide import PlannedSlide
from histo_platform.settings.tiles import TileSettings
from histo_platform.slides.blocks import TileBlock, tile_blocks
from histo_platform.slides.grid import Squares
from histo_platform.store.places import result_folder
from histo_platform.store.predictions import write_predictions
from histo_platform.store.results import read_embeddings, read_tiles
from histo_platform.training.ahead import map_ahead
from histo_platform.training.classifiers.saved import Classifier, load_classifier

if TYPE_CHECKING:
    from histo_platform.encoders.encoder import Encoder


@dataclass(frozen=True)
class Scored:
    classifier: str
    file: str
    n_tiles: int = 0
    failure: str | None = None


def score_slides(
    plan: Plan, on_progress: Callable[[str, int, int], None] = lambda what, done, total: None
) -> Iterator[Scored]:
    """Each slide is stored as it finishes. The caller holds the writer's lock."""
    for scoring, slides in unscored(plan):
        try:
            yield from _score_with(plan, scoring, slides, on_progress)
        except SettingsError as error:  # The classifier's own fault: the others go on.
            yield Scored(scoring.name, "every slide left", failure=str(error))


def _score_with(
    plan: Plan,
    scoring: Scoring,
    slides: list[PlannedSlide],
    on_progress: Callable[[str, int, int], None],
) -> Iterator[Scored]:
    study, card = plan.study, scoring.card
    wanted = study.settings.compute.device
    classifier = load_classifier(
        scoring.folder, choose_device(None if wanted == "auto" else wanted)
    )
    total, done = sum(slide.result.n_tiles for slide in slides if slide.result), 0

    @cache
    def encoder() -> "Encoder":
        loaded = classifier.load_encoder()
        loaded.engine(card.side_px, card.side_px, expected_tiles=total)
        return loaded

    for slide in slides:
        result = slide.result
        assert result
        file, folder = (
            f"{slide.cohort}/{slide.file}",
            result_folder(study.storage, result.result_id),
        )
        probabilities = np.empty((result.n_tiles, len(card.classes)), np.float32)
        if scoring.shares_encoder and result.weights_hash in ("", card.weights_hash):
            parts = _from_stored(classifier, read_embeddings(folder))
        else:
            parts = _from_pixels(plan, scoring, slide, classifier, encoder)
        try:
            for rows, found in parts:
                probabilities[rows] = found
                on_progress(f"Scoring with {scoring.name}", done := done + len(rows), total)
        except SlideError as error:
            yield Scored(scoring.name, file, failure=str(error))
            continue
        with storage_error(study.root):
            place = study.storage / scoring.place(result.result_id)
            write_predictions(place, scoring.name, card.classes, probabilities)
        yield Scored(scoring.name, file, result.n_tiles)


Parts = Iterator[tuple[np.ndarray, np.ndarray]]
"""Some tiles' numbers, and their probabilities."""


def _from_stored(classifier: Classifier, groups: Iterator[np.ndarray]) -> Parts:
    start = 0
    for embeddings in groups:
        yield (
            np.arange(start, start := start + len(embeddings)),
            classifier.from_embeddings(embeddings),
        )


def _from_pixels(
    plan: Plan,
    scoring: Scoring,
    slide: PlannedSlide,
    classifier: Classifier,
    load_encoder: Callable[[], "Encoder"],
) -> Parts:
    if scoring.card.normalize == "slide":
        raise SettingsError(
            f"{scoring.name} was fitted with other weights than this study's. Fit it again."
        )
    assert slide.result
    tiles = read_tiles(
        result_folder(plan.study.storage, slide.result.result_id), ["x", "y", "size"]
    )
    x, y, sizes = (column.to_numpy() for column in tiles.columns)
    with open_planned(plan, slide) as opened, ThreadPoolExecutor(min(8, cpu_count())) as threads:
        size = int(sizes[0])
        side = round(scoring.surroundings_um / opened.mpp) if scoring.surroundings_um else size
        if opened.ready_cut and side > size:
            raise SlideError(
                f"Its ready-cut tiles have no surroundings. Set [tiles] to {scoring.name}'s scale."
            )
        margin, encoder = (side - size) // 2, load_encoder()

        def score(block: TileBlock) -> tuple[np.ndarray, np.ndarray]:
            return block.indices, classifier.from_embeddings(encoder.embed(block.read().pixels))

        squares = Squares(x - margin, y - margin, side)
        blocks = tile_blocks(opened, squares, TileSettings(size=scoring.card.side_px))
        try:
            yield from map_ahead(threads, score, blocks, min(8, cpu_count()))
        except OSError as error:
            raise SlideError(f"It could not be read to the end ({error}). Try again.") from None
