"""Everything but a slide's bytes that decides its tiles and embeddings."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from histo_platform.encoders.built_in import default_normalize
from histo_platform.errors import EncoderError
from histo_platform.store.files import digest, hash_files, read_json, write_json
from histo_platform.store.study import Study

# Raise only when the same slide and settings would give other tiles or embeddings.
STEP_VERSION = 2


@dataclass(frozen=True)
class Recipe:
    space: dict[str, Any]
    """The tiling and encoder. Only embeddings of one space can be compared."""
    mpp: float | None = None
    fallback_mpp: float | None = None
    tma: bool = False
    core_diameter_mm: float | None = None

    @cached_property
    def as_json(self) -> str:
        own = ("mpp", "fallback_mpp", "tma", "core_diameter_mm")
        stated = {name: getattr(self, name) for name in own if getattr(self, name)}
        return json.dumps(self.space | stated, sort_keys=True)

    @cached_property
    def id(self) -> str:
        return digest(self.as_json)


def result_id(content_hash: str, recipe_id: str) -> str:
    return digest(content_hash, recipe_id)


def embedding_space(study: Study) -> dict[str, Any]:
    encoder = study.settings.encoder
    return {
        "step_version": STEP_VERSION,
        "tiles": study.settings.tiles.model_dump(),
        "encoder": {
            "name": encoder.name,
            "weights": _weights_file_hash(study, encoder.weights) if encoder.weights else None,
            "normalize": encoder.model_dump()["normalize"] or default_normalize(encoder.name),
        },
    }


def recipes_for(
    study: Study, space: dict[str, Any], cohort: str, mpp: float | None
) -> list[Recipe]:
    """The recipes under which a slide may be stored; the last is the one to attempt.

    A slide that states its own scale is stored without the cohort's fallback, so that setting
    one for its neighbours does not embed it again.
    """
    settings = study.settings.cohort(cohort)
    tma = (True, settings.tma.core_diameter_mm) if settings.tma else (False, None)
    fallbacks = [None] if mpp or not settings.mpp else [None, settings.mpp]
    return [Recipe(space, mpp, fallback, *tma) for fallback in fallbacks]


def _weights_file_hash(study: Study, weights: str) -> str:
    path = study.resolve(weights)
    if not path.is_file():
        raise EncoderError(
            f'[encoder] weights = "{weights}": there is no file {path}. Give its full path, or '
            "its path from the study's folder."
        )
    stat = path.stat()
    noted = study.storage / "encoders" / f"file-{digest(weights, stat.st_size, stat.st_mtime_ns)}"
    if (known := read_json(noted)) is None:
        known = hash_files([path])
        write_json(noted, known)
    return str(known)
