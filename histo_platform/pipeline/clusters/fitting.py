"""The clusters step: when the study's one model is fitted, kept, refitted or frozen."""

from dataclasses import dataclass, replace

from histo_platform.errors import SettingsError
from histo_platform.pipeline.planning.plan import CohortPlan, Plan
from histo_platform.pipeline.planning.roster import make_roster, usable
from histo_platform.store.cluster_models import (
    ClusterModel,
    read_fitted,
    read_model,
    write_model,
    write_state,
)
from histo_platform.store.code_version import code_version
from histo_platform.store.files import digest
from histo_platform.store.records import SlideResult
from histo_platform.wording import counted

# Raise when the same embeddings would give other centroids.
STEP_VERSION = 1
REFIT_GROWTH = 1.5
REFIT_LOSS = 1 / 3


@dataclass(frozen=True)
class ModelUpdate:
    model: ClusterModel | None
    waiting_for: str | None = None
    """Why there is no model."""


def is_frozen(plan: Plan) -> bool:
    named = bool(plan.study.settings.survival.named_clusters)
    edited = bool(plan.review.standing_edits)
    return plan.models.in_use is not None and (plan.models.frozen or named or edited)


def check_frozen(plan: Plan) -> None:
    """Refuse settings that a frozen model does not fit, before anything is embedded for them."""
    model = read_model(plan.study, plan.models.in_use)
    if not model or not is_frozen(plan) or plan.models.refit_for == _slot(plan):
        return
    changes = [
        f"[{section}] {key} (was {was})"
        for section in ("tiles", "encoder")
        for key, was in model.space[section].items()
        if plan.space[section].get(key) != was
    ]
    if model.k != plan.study.settings.clusters.k:
        changes.append(f"[clusters] k (was {model.k})")
    if (fit_on := plan.study.settings.clusters.fit_on) and set(fit_on) != set(model.fit_on):
        changes.append(f"[clusters] fit_on (was {', '.join(model.fit_on)})")
    if changes or model.space != plan.space:
        raise SettingsError(
            f"The clusters are frozen, and these no longer match them: "
            f"{', '.join(changes) or 'the version of the slide step'}. Restore the settings, or "
            "run `histo clusters refit`, which renumbers the clusters."
        )


def update_model(plan: Plan) -> ModelUpdate:
    """The caller holds the writer's lock."""
    check_frozen(plan)
    study, slot, frozen = plan.study, _slot(plan), is_frozen(plan)
    is_requested = plan.models.refit_for == slot
    state = replace(plan.models, refit_for=slot if is_requested else None)
    state = replace(state, first_cohorts=_first_cohorts(plan))
    if frozen and not is_requested:
        write_state(study, replace(state, frozen=True))
        return ModelUpdate(read_model(study, state.in_use))
    cohorts = _cohorts_to_fit(plan, state.first_cohorts)
    model, results = read_model(study, state.latest.get(slot)), results_of(plan, cohorts)
    n_tiles = sum(result.n_tiles for result in results)
    waiting_for = _obstacle(plan, cohorts, n_tiles)
    if not waiting_for and (
        not model or is_requested or _is_outgrown(plan, model, cohorts, n_tiles)
    ):
        model = _fit(plan, cohorts, results)
        state = replace(
            state,
            latest=state.latest | {slot: model.model_id},
            first_cohorts=state.first_cohorts or cohorts,
            refit_for=None,
        )
    if model or not frozen:
        frozen = frozen or bool(model and study.settings.survival.named_clusters)
        write_state(study, replace(state, in_use=model.model_id if model else None, frozen=frozen))
    return ModelUpdate(model, None if model else waiting_for)


def freeze(plan: Plan) -> ClusterModel:
    model = read_model(plan.study, plan.models.in_use)
    if not model or (model.space, model.k) != (plan.space, plan.study.settings.clusters.k):
        raise SettingsError("There are no clusters for these settings yet. `histo run` fits them.")
    write_state(plan.study, replace(plan.models, frozen=True))
    return model


def request_refit(plan: Plan) -> None:
    """It stands until it can be met, so an interrupted refit is finished by the next run."""
    study, state = plan.study, plan.models
    if state.in_use and study.settings.survival.named_clusters:
        raise SettingsError(
            "[survival] clusters names clusters of the present model, and after a refit those "
            "names would mean other tissue. Give a number there first."
        )
    write_state(study, replace(state, refit_for=_slot(plan)))


def _slot(plan: Plan) -> str:
    """There is a model for each combination of settings, so returning to one refits nothing."""
    clusters = plan.study.settings.clusters
    return digest(plan.space, clusters.k, sorted(clusters.fit_on or []))


def _is_outgrown(plan: Plan, model: ClusterModel, cohorts: list[str], n_tiles: int) -> bool:
    left_out = set(model.fit_on).difference(cohorts)
    if any(plan.study.settings.cohort(name).validate_with for name in left_out):
        return True
    kept = {name for cohort in plan.cohorts if cohort.name in cohorts for name in _stored(cohort)}
    lost = sum(n for name, n in read_fitted(plan.study, model.model_id).items() if name not in kept)
    return n_tiles >= REFIT_GROWTH * model.n_tiles or lost >= REFIT_LOSS * model.n_tiles


def _stored(cohort: CohortPlan) -> set[str]:
    """Refused slides too: a typing error in `slides.csv` is no reason to renumber the clusters."""
    records = (slide.current for slide in cohort.slides)
    return {record.result.result_id for record in records if record and record.result}


def _first_cohorts(plan: Plan) -> list[str]:
    """Under today's names: a renamed cohort is known by its slides."""
    first, in_use = set(plan.models.first_cohorts), plan.models.in_use
    present = {cohort.name for cohort in plan.cohorts if cohort.slides}
    if not in_use or first <= present:
        return sorted(first)
    fitted = read_fitted(plan.study, in_use).keys()
    renamed = {c.name for c in plan.cohorts if 2 * len(fitted & _stored(c)) > len(c.slides)}
    return sorted(first | renamed)


def _cohorts_to_fit(plan: Plan, first_cohorts: list[str]) -> list[str]:
    if stated := plan.study.settings.clusters.fit_on:
        return sorted(set(stated))
    present = [cohort.name for cohort in plan.cohorts if cohort.slides]
    # A cohort that is to validate a model must not have shaped its clusters.
    own = [name for name in present if not plan.study.settings.cohort(name).validate_with]
    present = own or present
    return [name for name in first_cohorts if name in present] or present


def results_of(plan: Plan, cohorts: list[str]) -> list[SlideResult]:
    """In an order that owes nothing to file names or to when the slides came."""
    results = {
        entry.result.result_id: entry.result
        for cohort in plan.cohorts
        if cohort.name in cohorts
        for entry in usable(make_roster(plan.study, cohort))
    }
    return [results[name] for name in sorted(results)]


def _obstacle(plan: Plan, cohorts: list[str], n_tiles: int) -> str | None:
    k = plan.study.settings.clusters.k
    if not plan.slides:
        return plan.waiting_for_slides
    if pending := sum(cohort.awaited for cohort in plan.cohorts if cohort.name in cohorts):
        return f"Waiting for {counted(pending, 'slide')} to be embedded before clusters are fitted."
    if n_tiles < k:
        return (
            f"Waiting for more tiles: {k} clusters need at least {k}, and {', '.join(cohorts)} "
            f"gave {n_tiles}. Add slides, or lower [clusters] k."
        )
    return None


def _fit(plan: Plan, cohorts: list[str], results: list[SlideResult]) -> ClusterModel:
    import numpy as np

    from histo_platform.clustering.kmeans import assign, fit_centroids
    from histo_platform.pipeline.clusters.fit_sample import draw_sample, in_chunks

    study, k = plan.study, plan.study.settings.clusters.k
    model_id = digest(STEP_VERSION, k, cohorts, [result.result_id for result in results])
    if fitted_before := read_model(study, model_id):
        return fitted_before
    sample = draw_sample(study, results, k)
    centroids = fit_centroids(sample, k)
    distances = np.concatenate([assign(chunk, centroids)[1] for chunk in in_chunks(sample)])
    model = ClusterModel(
        model_id=model_id,
        k=k,
        space=plan.space,
        fit_on=cohorts,
        n_slides=len(results),
        n_tiles=sum(result.n_tiles for result in results),
        n_sampled=len(sample),
        far_distance=float(np.quantile(distances, 0.95)),
        code_version=code_version(),
    )
    write_model(study, model, centroids, {result.result_id: result.n_tiles for result in results})
    return model
