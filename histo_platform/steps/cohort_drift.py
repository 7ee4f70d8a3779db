"""The step that compares a validation cohort's colours and embeddings with the model cohort's."""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from histo_platform.clustering.drift import MIN_PATIENTS, Profile, make_profile, measure_drift
from histo_platform.errors import SlideError
from histo_platform.slides.stains import stain_amounts
from histo_platform.steps.sites.patient_tiles import MOST_PATIENTS, Specimen, specimens_of
from histo_platform.steps.step import Context, Need, Skipped, step
from histo_platform.store.corrections import slide_corrections
from histo_platform.store.model_file import applied_model
from histo_platform.store.paths import result_folder
from histo_platform.store.results import read_squares
from histo_platform.store.step_results import Output
from histo_platform.store.study import Study
from histo_platform.store.tables import COHORT, Column, Table, real, text, whole

logger = logging.getLogger(__name__)

EMBEDDINGS = "embeddings"
CORRECTED = "corrected embeddings"
COLOURS = ("haematoxylin", "eosin", "haematoxylin to eosin")
MOST_P_VALUE = 0.01
LEAST_SIZE = 0.3
LEAST_RATIO = 1.1

_TILES_READ = 8
_TILE_PX = 64

COHORT_DRIFT = Table(
    "cohort_drift",
    "How a validation cohort's slides differ from those that its models were fitted on",
    (
        COHORT,
        text("measure", f"{EMBEDDINGS}, {CORRECTED}, {', '.join(COLOURS)} (their ratio)"),
        whole("n", f"Patients measured; NULL if either cohort has under {MIN_PATIENTS} to measure"),
        real("size", "Distance between the cohorts' means, in SDs between patients"),
        real("ratio", "For a colour: this cohort's geometric mean over the other's"),
        real("p_value", "Of no difference between the means"),
        Column("drifted", "BOOLEAN", "Whether the difference is both clear and large"),
    ),
)


@step(
    group="outcomes",
    needs=lambda study: [
        "clusters",
        Need("cohort_slides", every_cohort=True),
        *[Need("patients", every_cohort=True)] * bool(study.own_settings.only_patients),
    ],
    tables=[COHORT_DRIFT],
    kinds=["numpy", "duckdb"],
)
def cohort_drift(context: Context) -> Output:
    """How far a validation cohort's colours and embeddings lie from those of the cohort that its
    models were fitted on.
    """
    if name := context.settings.cohort(context.cohort.name).validate_with:
        theirs = cohort_profiles(context.of(cohort=name))
    elif file := applied_model(context.study):
        theirs = file.models.profiles
    else:
        raise Skipped
    ours = cohort_profiles(context)
    measures = EMBEDDINGS, *[CORRECTED] * context.plan.review.harmonized, *COLOURS
    rows = [_row(measure, theirs.get(measure), ours.get(measure)) for measure in measures]
    tables = context.frames(cohort_drift=rows)
    return Output(tables, metadata={"drift": tables[COHORT_DRIFT.name].to_dicts()})


def cohort_profiles(context: Context) -> dict[str, Profile]:
    """Summarise the analysis's patients by measure. One that too few of them have is absent."""
    context.require("clusters")
    context.require("cohort_slides")
    study, model_id = context.study, context.plan.review.model_id
    specimens = specimens_of([context])
    if study.own_settings.only_patients:
        kept = set(context.require("patients").table("patients")["patient_id"])
        specimens = [each for each in specimens if each.patient_id in kept]
    specimens = specimens[:MOST_PATIENTS]
    is_harmonized = context.plan.review.harmonized

    def compute() -> Output:
        corrections, means, corrected, amounts = slide_corrections(study, model_id), [], [], []
        for specimen in specimens:
            tile_ids, embeddings = specimen.draw(study)
            correction = corrections.get(specimen.entry.result.result_id)
            means.append(embeddings.mean(axis=0))
            used = correction.apply(embeddings) if correction else embeddings
            corrected.append(used.mean(axis=0))
            amounts += _log_amounts(study, specimen, tile_ids)
        haematoxylin, eosin = np.reshape(amounts, (-1, 2, 1)).swapaxes(0, 1)
        values = dict(zip(COLOURS, (haematoxylin, eosin, haematoxylin - eosin), strict=True))
        values[EMBEDDINGS] = np.array(means)
        if is_harmonized:
            values[CORRECTED] = np.array(corrected)
        enough = {name: each for name, each in values.items() if len(each) >= MIN_PATIENTS}
        return Output(facts={name: asdict(make_profile(each)) for name, each in enough.items()})

    stored = context.cached(["profiles", is_harmonized, [each.key for each in specimens]], compute)
    return {name: Profile(**fields) for name, fields in stored.facts.items()}


def drift_caveats(context: Context) -> Iterator[tuple[str, str]]:
    """Yield the kind and text of a caveat for each way in which a cohort has drifted."""
    stored = context.get("cohort_drift")
    rows = {row["measure"]: row for row in (stored.rows(COHORT_DRIFT.name) if stored else [])}
    colours = [row for name, row in rows.items() if name in COLOURS and row["drifted"]]
    if colours and not context.settings.tiles.stain:
        found = ", ".join(
            f"{row['measure']} \N{MULTIPLICATION SIGN} {row['ratio']:.2f}" for row in colours
        )
        yield (
            "colour_drift",
            "The colours differ from those of the cohort that the models were fitted on "
            f"({found}). Even a change of stain that is hard to see moves tiles to other "
            "clusters, and so changes risks. Consider [tiles] stain.",
        )
    settings = context.settings
    features = {settings.survival.features, *(each.features for each in settings.outcomes.values())}
    # These features are made from the stored embeddings, which no correction reaches.
    uses_stored = CORRECTED not in rows or features & {"mean", "attention"}
    seen = (rows.get(name) for name in ([EMBEDDINGS, CORRECTED] if uses_stored else [CORRECTED]))
    if row := next((each for each in seen if each and each["drifted"]), None):
        yield (
            "embedding_drift",
            f"The average patient's embedding lies {row['size']:.1f} standard deviations from that "
            "of the cohort that the models were fitted on. If stain or scanner is the cause, and "
            "not the patients, the risks are biased.",
        )


def _row(measure: str, theirs: Profile | None, ours: Profile | None) -> Mapping[str, Any]:
    if not (theirs and ours and len(theirs.mean) == len(ours.mean)):
        return {"measure": measure}
    drift = measure_drift(theirs, ours)
    ratio = math.exp(ours.mean[0] - theirs.mean[0]) if measure in COLOURS else None
    is_large = max(ratio, 1 / ratio) >= LEAST_RATIO if ratio else drift.size >= LEAST_SIZE
    drifted = is_large and drift.p_value < MOST_P_VALUE
    return {"measure": measure, "n": ours.n, **asdict(drift), "ratio": ratio, "drifted": drifted}


def _log_amounts(study: Study, specimen: Specimen, tile_ids: np.ndarray) -> list[np.ndarray]:
    """Measure both stains as scanned. The list is empty if the slide cannot be read."""
    from histo_platform.ingest.pixels import open_planned

    if not (slide := specimen.entry.slide).found:
        return []
    squares = read_squares(result_folder(study.storage, specimen.entry.result.result_id))
    chosen = squares[tile_ids[:: -(-len(tile_ids) // _TILES_READ)]].tolist()
    try:
        with open_planned(study, slide) as opened:
            pixels = np.stack([opened.read_square(x, y, size, _TILE_PX) for x, y, size in chosen])
    except (SlideError, OSError) as error:
        logger.warning("The colours of %s were not measured: %s", slide.file, error)
        return []
    return [np.log(stain_amounts(pixels))]
