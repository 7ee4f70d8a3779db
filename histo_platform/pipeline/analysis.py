"""Bringing every cohort level with the stored slides, then publishing them all at once.

Tables are published from here alone, which is why they always agree with one another.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from histo_platform.errors import HistoError, storage_error
from histo_platform.pipeline import cohort_steps
from histo_platform.pipeline.annotating import annotate_cohort, purity_step
from histo_platform.pipeline.assigning import assign_slides
from histo_platform.pipeline.cluster_model import ModelUpdate, update_model
from histo_platform.pipeline.cohort_state import CohortState, Step
from histo_platform.pipeline.plan import CohortPlan, Plan, make_plan
from histo_platform.pipeline.publication import publish_study
from histo_platform.pipeline.regions import attach_regions
from histo_platform.pipeline.review import Review, play
from histo_platform.pipeline.roster import make_roster, usable
from histo_platform.store.cohort_tables import Stored
from histo_platform.store.models import ClusterModel, read_state
from histo_platform.store.records import remove_record
from histo_platform.store.snapshots import Summary
from histo_platform.store.study import Study
from histo_platform.wording import unexpected

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Analysis:
    clusters: ModelUpdate
    cohorts: dict[str, CohortState]
    summary: Summary
    """As published beside the catalog."""


def refresh(study: Study, on_wait: Callable[[], None] = lambda: None) -> None:
    """Make the tables show what has been committed and labelled, embedding nothing."""
    with study.writing(on_wait):
        if (plan := make_plan(study)).needs_publishing():
            analyse(plan)


def analyse(plan: Plan) -> Analysis:
    """The caller holds the writer's lock. A step whose inputs are unchanged is only looked up."""
    study = plan.study
    with storage_error(study.root):
        clusters = update_model(plan)
        for cohort in plan.cohorts:
            for slide_id in cohort.removed:
                remove_record(study, slide_id)
        listed = study.cohorts()
        kept = [cohort for cohort in plan.cohorts if cohort.slides or cohort.name in listed]
        plan, model = replace(plan, cohorts=kept, models=read_state(study)), clusters.model
        review = plan.review if model else play(None, plan.edits)
        cohorts = {cohort.name: _analyse_cohort(study, cohort, model, review) for cohort in kept}
        if model:
            for state in cohorts.values():
                _validate_and_report(study, state, cohorts, model, review)
        summary = publish_study(plan, clusters, review, list(cohorts.values()))
    return Analysis(clusters, cohorts, summary)


def _analyse_cohort(
    study: Study, plan: CohortPlan, model: ClusterModel | None, review: Review
) -> CohortState:
    cohort = CohortState(plan, make_roster(study, plan), list(plan.notes))
    if tma := study.settings.cohort(plan.name).tma:
        from histo_platform.pipeline.microarrays import credit_microarrays

        credit_microarrays(study, cohort, tma)
    attach_regions(study, cohort)
    if plan.annotations:
        _attempt(cohort, "tile_annotations", lambda: annotate_cohort(study, cohort))
    if plan.clinical_hash:
        _attempt(cohort, "patients", lambda: cohort_steps.patients_step(study, cohort))
    if not model or not usable(cohort.roster):
        return cohort
    result_ids = [entry.result.result_id for entry in usable(cohort.roster)]
    cohort.counts = assign_slides(study, model, review, result_ids)
    cohort.steps["cluster_fractions"] = cohort_steps.fractions_step(study, cohort, review, False)
    if any(node.label for node in review.nodes.values()):
        cohort.steps["label_fractions"] = cohort_steps.fractions_step(study, cohort, review, True)
    _attempt(cohort, "purity", lambda: purity_step(study, cohort, review.tree_id))
    if "patients" in cohort.steps:
        _attempt(
            cohort, "survival_models", lambda: cohort_steps.survival_step(study, cohort, review)
        )
        if plan.awaited and "survival_models" not in cohort.steps:
            cohort.notes.append("Survival models wait until every slide is embedded.")
    elif not plan.clinical_hash:
        last = "cluster fractions" + " and purity" * ("purity" in cohort.steps)
        cohort.notes.append(
            f"No clinical table in cohorts/{cohort.name}/, so this cohort stops at {last}."
        )
    return cohort


def _validate_and_report(
    study: Study,
    cohort: CohortState,
    cohorts: dict[str, CohortState],
    model: ClusterModel,
    review: Review,
) -> None:
    is_modelled = "survival_models" in cohort.steps
    if not is_modelled and "purity" not in cohort.steps:
        return
    source = cohorts.get(study.settings.cohort(cohort.name).validate_with or "")
    if source and is_modelled:
        _attempt(
            cohort,
            "validation",
            lambda: cohort_steps.validation_step(study, cohort, source, model, review),
        )
    _attempt(cohort, "reports", lambda: cohort_steps.report_step(study, cohort, model, review))


def _attempt(cohort: CohortState, step: Step, run: Callable[[], Stored | None]) -> None:
    """One cohort's fault must not keep the others' tables from being published."""
    try:
        stored = run()
    except HistoError as error:
        cohort.faults[step] = str(error)
    except OSError:
        raise
    except Exception as error:
        logger.exception("%s failed for %s", step, cohort.name)
        cohort.faults[step] = unexpected(error)
    else:
        if stored:
            cohort.steps[step] = stored
            cohort.notes += stored.facts.get("notes", [])
