"""When an analysis's cluster model is fitted, kept, refitted or frozen."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from histo_platform.errors import DamagedFileError, SettingsError
from histo_platform.ingest.cohort_plan import CohortPlan
from histo_platform.ingest.manifest import Entry, usable
from histo_platform.ingest.plan import Plan
from histo_platform.steps.clusters.received import (
    check_received,
    install_received,
    refuse_replacing,
)
from histo_platform.store.cluster_models import (
    ClusterModel,
    ModelState,
    read_fitted,
    read_fitted_sites,
    read_model,
    require_model,
    stored_models,
    write_model,
    write_state,
)
from histo_platform.store.code_version import code_version
from histo_platform.store.files import digest
from histo_platform.store.label_log import editing, log_file, read_edits, read_split_centroids
from histo_platform.store.records import SlideResult
from histo_platform.store.reviewed_clusters import (
    cluster_choice,
    edits_in_force,
    first_reveal,
    is_chosen_after_reveal,
)
from histo_platform.store.selections import count_selected, tile_set_id
from histo_platform.store.snapshots import published_summary
from histo_platform.store.study import Study
from histo_platform.wording import counted

logger = logging.getLogger(__name__)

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
    """Whether the clusters were frozen, edited or named, so that only a refit changes them."""
    named = has_named_clusters(plan.study)
    edited = bool(edits_in_force(plan.edits, plan.models.in_use))
    return plan.models.in_use is not None and (plan.models.frozen or named or edited)


def check_frozen(plan: Plan) -> None:
    """Refuse to go on if a frozen model has lost a file, or does not fit the settings."""
    study, in_use = plan.study, plan.models.in_use
    if not log_file(study).exists() and _n_published_edits(study):
        raise DamagedFileError(
            log_file(study), "every label", "create an empty file there to go on without them"
        )
    if check_received(plan):
        return
    if not in_use or not is_frozen(plan) or plan.models.refit_for == _slot(plan):
        return
    model = require_model(study, in_use)
    for centroids_id in plan.review.splits.values():
        read_split_centroids(study, centroids_id)
    if changes := changed_settings(plan, model):
        message = (
            f"The clusters are frozen, and these no longer match them: {', '.join(changes)}. "
            f"Restore the settings, or run `histo clusters refit{study.option}`, which renumbers "
            "the clusters."
        )
        others = (read_model(study, name) for name in reversed(model_history(plan)))
        if fitting := next((m for m in others if m and not changed_settings(plan, m)), None):
            message += (
                f" `histo clusters restore {fitting.name}{study.option}` returns to the earlier "
                "clusters of these settings, with their labels."
            )
        raise SettingsError(message)


def changed_settings(plan: Plan, model: ClusterModel) -> list[str]:
    """The settings that differ from those of the model's fit, each with the value that it had."""
    clusters = plan.study.settings.clusters
    changes = [
        f"[{section}] {key} (was {model.space[section].get(key)})"
        for section in ("tiles", "encoder")
        for key in model.space[section] | plan.space[section]
        if plan.space[section].get(key) != model.space[section].get(key)
    ]
    if model.space != plan.space and not changes:
        changes.append("the version of the slide step")
    if model.only_tiles != _only_tiles(plan.study):
        changes.append(f"only_tiles (was {model.only_tiles})")
    if model.k != clusters.k:
        changes.append(f"[clusters] k (was {model.k})")
    if clusters.harmonize != (was_harmonized := model.reference_site is not None):
        changes.append(f"[clusters] harmonize (was {str(was_harmonized).lower()})")
    if clusters.fit_on and set(clusters.fit_on) != set(model.fit_on):
        changes.append(f"[clusters] fit_on (was {', '.join(model.fit_on)})")
    return changes


def update_model(plan: Plan) -> ModelUpdate:
    """Keep, fit or refit the model, and record which is in use. Needs the writer's lock."""
    check_frozen(plan)
    if received := install_received(plan):
        return ModelUpdate(received)
    _warn_of_lost_edits(plan)
    if plan.study.option and plan.models == ModelState() and (labelled := _labelled_model(plan)):
        adopted = ModelState(first_cohorts=labelled.fit_on, in_use=labelled.model_id, frozen=True)
        plan = replace(plan, models=replace(adopted, history=[labelled.model_id]))
    study, slot, frozen = plan.study, _slot(plan), is_frozen(plan)
    is_requested = plan.models.refit_for == slot
    state = replace(
        complete_state(plan),
        refit_for=slot if is_requested else None,
        first_cohorts=_first_cohorts(plan),
    )
    if frozen and not is_requested:
        write_state(study, replace(state, frozen=True))
        return ModelUpdate(read_model(study, state.in_use))
    cohorts = _cohorts_to_fit(plan, state.first_cohorts)
    model, results = _whole_model(study, state.latest.get(slot)), results_of(plan, cohorts)
    before = model
    is_automatic = not is_requested and state.history[-1:] == [state.latest.get(slot)]
    n_tiles = sum(_tile_sets(study, results).values())
    waiting_for = _obstacle(plan, cohorts, n_tiles)
    if not waiting_for and (
        not model or is_requested or _is_outgrown(plan, model, cohorts, n_tiles)
    ):
        model = _fit(plan, cohorts, results)
        state = replace(state, first_cohorts=state.first_cohorts or cohorts, refit_for=None)
    if frozen and not model:
        return ModelUpdate(None, waiting_for)
    frozen = frozen or bool(model and study.settings.survival.named_clusters)
    with editing(study):
        # Reviewers do not wait for a fit, and a label that came meanwhile freezes its clusters.
        edits = read_edits(study)
        if is_automatic and before and edits_in_force(edits, before.model_id):
            model, frozen = before, True
        if model:
            state = replace(state, latest=state.latest | {slot: model.model_id})
        if model and state.history[-1:] != [model.model_id]:
            is_chosen = bool(state.history and not is_automatic and first_reveal(edits))
            state = replace(
                state,
                history=[*state.history, model.model_id],
                chosen_after_reveal=state.chosen_after_reveal or is_chosen,
            )
        write_state(study, replace(state, in_use=model.model_id if model else None, frozen=frozen))
    return ModelUpdate(model, None if model else waiting_for)


def complete_state(plan: Plan) -> ModelState:
    """The state, with what release 0.1.0 did not record filled in."""
    state, reveal = plan.models, first_reveal(plan.edits)
    if reveal and not reveal.settings and not state.blind_settings:
        state = replace(state, blind_settings=cluster_choice(plan.study))
    return replace(
        state,
        history=model_history(plan),
        chosen_after_reveal=is_chosen_after_reveal(state, plan.edits),
    )


def model_history(plan: Plan) -> list[str]:
    """The models that have been in use, oldest first. Without a record, in order of last edit."""
    if plan.models.history or not plan.models.in_use:
        return plan.models.history
    last_edit = {edit.model_id: edit.number for edit in plan.edits}
    others = [m.model_id for m in stored_models(plan.study) if m.model_id != plan.models.in_use]
    return [*sorted(others, key=lambda model_id: last_edit.get(model_id, 0)), plan.models.in_use]


def _whole_model(study: Study, model_id: str | None) -> ClusterModel | None:
    with suppress(DamagedFileError):
        return require_model(study, model_id) if model_id else None
    return None


def _n_published_edits(study: Study) -> int:
    return (published_summary(study.main) or {}).get("last_edit", 0)


def _warn_of_lost_edits(plan: Plan) -> None:
    if (n_lost := _n_published_edits(plan.study) - len(plan.edits)) > 0:
        logger.warning(
            "%s has lost %s since the tables were published. Unless you removed them, copy the "
            "file back from your backup.",
            log_file(plan.study),
            counted(n_lost, "edit"),
        )


def freeze(plan: Plan) -> ClusterModel:
    """Freeze the model in use, and return it."""
    model = read_model(plan.study, plan.models.in_use)
    if not model or (model.space, model.k) != (plan.space, plan.study.settings.clusters.k):
        raise SettingsError("There are no clusters for these settings yet. `histo run` fits them.")
    write_state(plan.study, replace(plan.models, frozen=True))
    return model


def has_named_clusters(study: Study) -> bool:
    """Whether any analysis that shares these clusters names some of them in its settings."""
    sharing = (a for a in study.analyses.values() if a.clusters_owner == study.clusters_owner)
    return any(each.settings.survival.named_clusters for each in sharing)


def _labelled_model(plan: Plan) -> ClusterModel | None:
    """Find the last edited model of these settings, as for an analysis that was just renamed."""
    names = dict.fromkeys(edit.model_id for edit in reversed(plan.edits))
    models = (_whole_model(plan.study, name) for name in names if edits_in_force(plan.edits, name))
    return next((model for model in models if model and not changed_settings(plan, model)), None)


def request_refit(plan: Plan) -> None:
    """Ask for a refit. The request is stored, so the next run finishes an interrupted one."""
    study, state = plan.study, plan.models
    refuse_replacing(study)
    if state.in_use and has_named_clusters(study):
        raise SettingsError(
            "[survival] clusters names clusters of the present model, and after a refit those "
            "names would mean other tissue. Give a number there first."
        )
    write_state(study, replace(state, refit_for=_slot(plan)))


def would_refit_alike(plan: Plan) -> bool:
    """Whether a refit would give the model in use again: the same slides and settings do."""
    cohorts = _cohorts_to_fit(plan, _first_cohorts(plan))
    is_complete = not any(cohort.awaited for cohort in plan.cohorts if cohort.name in cohorts)
    return is_complete and _model_id(plan, cohorts, results_of(plan, cohorts)) == plan.models.in_use


def _model_id(plan: Plan, cohorts: list[str], results: list[SlideResult]) -> str:
    k, tile_sets = plan.study.settings.clusters.k, list(_tile_sets(plan.study, results))
    options = filter(None, [_only_tiles(plan.study), _sites(plan, cohorts)])
    return digest(STEP_VERSION, k, cohorts, tile_sets, *options)


def _slot(plan: Plan) -> str:
    """Name the settings. Each combination has a model, so returning to one refits nothing."""
    clusters = plan.study.settings.clusters
    options = filter(None, [_only_tiles(plan.study), clusters.harmonize])
    return digest(plan.space, clusters.k, sorted(clusters.fit_on or []), *options)


def _only_tiles(study: Study) -> dict[str, Any] | None:
    rule = study.own_settings.only_tiles
    return rule.model_dump(exclude_defaults=True) if rule else None


def _sites(plan: Plan, cohorts: list[str]) -> dict[str, str]:
    """Give each result its site, if the clusters depend on sites."""
    entries = _entries_of(plan, cohorts) if plan.study.settings.clusters.harmonize else []
    return {entry.result.result_id: entry.site or "" for entry in entries}


def _tile_sets(study: Study, results: list[SlideResult]) -> dict[str, int]:
    """Count the tiles that the analysis uses of each slide."""
    return {tile_set_id(study, each.result_id): count_selected(study, each) for each in results}


def _is_outgrown(plan: Plan, model: ClusterModel, cohorts: list[str], n_tiles: int) -> bool:
    left_out = set(model.fit_on).difference(cohorts)
    if any(plan.study.settings.cohort(name).validate_with for name in left_out):
        return True
    sites, earlier = _sites(plan, cohorts), read_fitted_sites(plan.study, model.model_id)
    if any(sites.get(name, site) != site for name, site in earlier.items()):
        return True
    kept = {name for c in plan.cohorts if c.name in cohorts for name in _stored(plan.study, c)}
    lost = sum(n for name, n in read_fitted(plan.study, model.model_id).items() if name not in kept)
    return n_tiles >= REFIT_GROWTH * model.n_tiles or lost >= REFIT_LOSS * model.n_tiles


def _stored(study: Study, cohort: CohortPlan) -> set[str]:
    """List its tile sets. A typing error in `slides.csv` hides none, and so causes no refit."""
    records = (slide.current for slide in cohort.slides)
    return {tile_set_id(study, each.result.result_id) for each in records if each and each.result}


def _first_cohorts(plan: Plan) -> list[str]:
    """List the cohorts of the first fit under today's names. A renamed one has the same slides."""
    first, in_use = set(plan.models.first_cohorts), plan.models.in_use
    present = {cohort.name for cohort in plan.cohorts if cohort.slides}
    if not in_use or first <= present:
        return sorted(first)
    fitted = read_fitted(plan.study, in_use).keys()
    renamed = {
        c.name for c in plan.cohorts if 2 * len(fitted & _stored(plan.study, c)) > len(c.slides)
    }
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
    """List the cohorts' usable results, in an order that does not depend on names or arrival."""
    return [entry.result for entry in _entries_of(plan, cohorts)]


def _entries_of(plan: Plan, cohorts: list[str]) -> list[Entry]:
    entries = {
        entry.result.result_id: entry
        for cohort in plan.cohorts
        if cohort.name in cohorts
        for entry in usable(cohort.manifest)
    }
    return [entries[name] for name in sorted(entries)]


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
    from histo_platform.steps.clusters.fit_sample import draw_sample, in_chunks
    from histo_platform.steps.clusters.harmonizing import fit_sites

    study, k = plan.study, plan.study.settings.clusters.k
    model_id = _model_id(plan, cohorts, results)
    if fitted_before := _whole_model(study, model_id):
        return fitted_before
    reference, anchors, corrections = None, None, None
    if study.settings.clusters.harmonize:
        reference, anchors, corrections = fit_sites(study, _entries_of(plan, cohorts))
    sample = draw_sample(study, results, k, corrections)
    centroids = fit_centroids(sample, k)
    distances = np.concatenate([assign(chunk, centroids)[1] for chunk in in_chunks(sample)])
    model = ClusterModel(
        model_id=model_id,
        k=k,
        space=plan.space,
        fit_on=cohorts,
        n_slides=len(results),
        n_tiles=sum(_tile_sets(study, results).values()),
        n_sampled=len(sample),
        far_distance=float(np.quantile(distances, 0.95)),
        code_version=code_version(),
        only_tiles=_only_tiles(study),
        reference_site=reference,
    )
    write_model(study, model, centroids, _tile_sets(study, results), anchors, _sites(plan, cohorts))
    return model
