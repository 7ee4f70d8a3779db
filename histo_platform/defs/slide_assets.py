"""The assets that are partitioned by slide. One step makes them all, reading each file once."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing

import dagster as dg

from histo_platform.defs.location import Location
from histo_platform.defs.outputs import RunOutputs, Yielded
from histo_platform.defs.recording import register_partitions
from histo_platform.defs.runs import Context, chosen_partitions, is_automatic, writing_run
from histo_platform.defs.session import Session
from histo_platform.defs.states import ENOUGH_TISSUE, READABLE, slide_assets_of, slide_states
from histo_platform.embedding.job import Progress
from histo_platform.ingest.arrivals import settled_plans
from histo_platform.ingest.embed import Ingested, Workload, embed, start_workers, workloads
from histo_platform.ingest.manifest import lone_entry
from histo_platform.ingest.plan import Plan, make_plans
from histo_platform.ingest.planned_slide import PlannedSlide
from histo_platform.ingest.throughput import Stopwatch
from histo_platform.steps.clusters.fitting import check_frozen
from histo_platform.steps.evaluation import Target, targets_of
from histo_platform.steps.publishing.refresh import update_steps
from histo_platform.store.forgotten import read_forgotten

SLIDES_PER_RUN = 500

# By asset: its description, what it is made from, and its kind.
_ASSETS = {
    "slides": (
        "A slide file, with its patient, size, scanner and scale. The asset `cohort_slides` lists "
        "a cohort's failed slides, each with its reason.",
        [],
        "python",
    ),
    "tiles": (
        "A grid over the slide's tissue at the true scale, less pen marks and blur. Only "
        "coordinates are stored.",
        ["slides"],
        "parquet",
    ),
    "embeddings": ("The encoder's output for each tile.", ["tiles"], "pytorch"),
}
_CHECKS = {
    "slides": (READABLE, "The file can be read, and has a believable scale."),
    "tiles": (ENOUGH_TISSUE, "The slide has enough tissue, and lost little of it to a filter."),
}


class SlideChoice(dg.Config):
    """Nothing needs to be filled in: by default a run takes the partitions and assets chosen."""

    slide_ids: list[str] = []  # noqa: RUF012
    analyses: list[str] = []  # noqa: RUF012


def slide_assets(location: Location) -> dg.AssetsDefinition:
    """Build the assets `slides`, `tiles` and `embeddings`, and the last two for other encoders."""
    specs, checks = [], []
    for study in location.loaded.analyses.values():
        for name in slide_assets_of(study):
            (description, upstream, kind), key = _ASSETS[name], location.key(study, name)
            specs.append(
                dg.AssetSpec(
                    key,
                    deps=[location.key(study, each) for each in upstream],
                    description=description,
                    group_name=location.group(study, "slides"),
                    kinds={kind},
                    skippable=True,
                )
            )
            if name in _CHECKS:
                checks.append(check_spec(key, *_CHECKS[name], location.by_slide))

    @dg.multi_asset(
        name=location.named("embed"),
        specs=specs,
        check_specs=checks,
        partitions_def=location.by_slide,
        backfill_policy=dg.BackfillPolicy.multi_run(SLIDES_PER_RUN),
        can_subset=True,
    )
    def assets(context: dg.AssetExecutionContext, config: SlideChoice):  # type: ignore[no-untyped-def]
        with writing_run(location, context) as session:
            yield from _run(location, context, config, session)

    return assets


def check_spec(
    key: dg.AssetKey, name: str, description: str, partitions: dg.PartitionsDefinition | None
) -> dg.AssetCheckSpec:
    """Declare a check that has a verdict for each partition."""
    with warnings.catch_warnings(action="ignore", category=dg.PreviewWarning):
        return dg.AssetCheckSpec(
            name, asset=key, description=description, partitions_def=partitions
        )


def _run(
    location: Location, context: Context, config: SlideChoice, session: Session
) -> Iterator[Yielded]:
    for plan in session.plans.values():
        check_frozen(plan)
    outputs, changing = RunOutputs(location, context), set[str]()
    if not (chosen := set(config.slide_ids or chosen_partitions(context))):
        session.plans, changing = settled_plans(session.plans)
        register_partitions(context.instance, location, session.plans)

    def is_due(slide: PlannedSlide) -> object:
        if chosen:
            return slide.slide_id in chosen and slide.work(session.retry)
        return slide.slide_id not in changing and slide.work("transient")  # The scheduled load.

    def is_selected(analysis: str) -> bool:
        study = session.plans[analysis].study
        keys = {location.key(study, name) for name in slide_assets_of(study)}
        is_chosen = is_automatic(context) or bool(keys & context.selected_asset_keys)
        return analysis in config.analyses if config.analyses else is_chosen

    # The run that analyses the cohorts follows an automatic one, and publishes its slides.
    publishes = outputs.has_dependents or not is_automatic(context)
    plans = [plan for analysis, plan in session.plans.items() if is_selected(analysis)]
    for work in workloads(plans, is_due):
        for each in _embed(work, session):
            if each.slide.stale:
                context.log.warning(
                    f"{each.slide.file} is changing or gone, and is left for later."
                )
            elif not (publishes and outputs.is_single) and not _shows_forgotten(each):
                entry = lone_entry(each.study, each.slide)
                yield from outputs.record(slide_states(location, each.study, [(each.slide, entry)]))
    if publishes:
        now = make_plans(location.open())
        listed = [
            (p.study.analysis, "cohort_slides", name) for p in plans for name in p.cohort_names
        ]
        selection = [*listed, *_backfill_steps(location, context, now)]
        yield from outputs.record_study(update_steps(now, selection))
    outputs.finish()


def _backfill_steps(location: Location, context: Context, plans: dict[str, Plan]) -> list[Target]:
    """List the steps that the run's backfill asks for, once no slide is left to embed.

    "Materialize all" is a backfill, and Dagster would drop all its steps for one failed slide.
    """
    backfill_id = context.run.tags.get("dagster/backfill")
    backfill = context.instance.get_backfill(backfill_id) if backfill_id else None
    if not backfill or any(cohort.pending for plan in plans.values() for cohort in plan.cohorts):
        return []
    keys = set(backfill.asset_selection or [])
    return [t for t in targets_of(plans) if location.key(plans[t[0]].study, t[1]) in keys]


def _shows_forgotten(ingested: Ingested) -> bool:
    """Whether a slide's picture may show forgotten cores, which are erased when it is published."""
    study, cohort = ingested.study, ingested.slide.cohort
    is_array = ingested.slide.result and study.settings.cohort(cohort).tma
    return bool(is_array and read_forgotten(study.cohort_folder(cohort)))


def _embed(work: Workload, session: Session) -> Iterator[Ingested]:
    stopwatch = Stopwatch()

    def on_progress(progress: Progress) -> None:
        stopwatch.note(progress)
        session.on_progress(progress)

    with ExitStack() as stack:
        workers = session.workers or stack.enter_context(closing(start_workers(work)))
        for views in embed(work, workers, on_progress):
            session.on_slide(views[0])
            yield from views
    if len(work.plans) == 1:
        stopwatch.remember(work.plans[0])
