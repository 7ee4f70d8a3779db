"""The report's section on the survival models that were fitted on this cohort."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from matplotlib.figure import Figure

from histo_platform.reports.cohort_figures import (
    MAX_FOREST_TERMS,
    curves_figure,
    forest_figure,
    log_rank,
    model_title,
)
from histo_platform.reports.outcomes import feature_methods
from histo_platform.reports.performance_figures import (
    calibration_figure,
    comparison_figure,
    panel_title,
)
from histo_platform.reports.section import Content, Section
from histo_platform.reports.verdicts import (
    NO_MODEL,
    Row,
    Verdict,
    p_statement,
    verdict,
)
from histo_platform.settings.clinical import NO_BASELINE, baseline_title
from histo_platform.settings.survival import FEATURE_TITLES, N_FOLDS
from histo_platform.survival.absolute_risk import MIN_SITE_PATIENTS

MAX_GALLERIES = 18
MAX_TILES = 16


def _applies(content: Content) -> bool:
    """A study of other outcomes need not hear that it has no follow-up."""
    if "patients" not in content.tables:
        return False
    return not content.settings.outcomes or content.tables["patients"]["event"].count() > 0


def _verdicts(content: Content) -> Iterator[Verdict]:
    is_validated = content.has("survival_validation")
    lead = "In models fitted anew on this cohort, which validate nothing: " * is_validated
    for row in content.rows("survival_summary"):
        caveats = content.caveats("survival_summary", row["baseline"])
        yield Verdict(lead + verdict(row), row["adds"] and not lead, caveats)
    if not (content.has("survival_summary") or content.has("patient_risks")):
        yield Verdict(NO_MODEL)


def _figures(content: Content) -> Iterator[tuple[str, Figure]]:
    tables = content.tables
    if summary := content.rows("survival_summary"):
        if not (held_out := tables["risk_curves"].filter(held_out=True)).is_empty():
            yield "risk_curves", curves_figure(held_out, summary, model_title, _test)
        yield "comparison", comparison_figure(tables)
        if content.rows("survival_calibration"):
            yield "calibration", calibration_figure(tables, "survival_calibration", summary)
        if clinical := [row for row in summary if row["baseline"] != NO_BASELINE]:
            curves = tables["survival_curves"]
            yield "kaplan_meier", curves_figure(curves, clinical, panel_title, log_rank)
            if any(row["competing_events"] for row in clinical):
                figure = curves_figure(
                    curves, clinical, panel_title, lambda row: "", incidence=True
                )
                yield "cumulative_incidence", figure
        yield "forest", forest_figure(tables)


def _test(row: Row) -> str:
    subject = "Histology" if row["baseline"] == NO_BASELINE else "What histology adds"
    return f"{subject}: {p_statement(row['p_value'])}"


def _galleries(content: Content) -> list[dict[str, Any]]:
    """List the clusters in any baseline's selected model, the most often chosen first."""
    if content.settings.survival.features not in ("clusters", "labels"):
        return []
    by_cluster = defaultdict(list)
    for row in content.rows("survival_selection"):
        by_cluster[row["cluster"]].append(row)
    chosen = [rows for rows in by_cluster.values() if any(row["in_model"] for row in rows)]
    chosen.sort(key=lambda rows: -sum(row["frequency"] for row in rows))
    return [
        {
            "cluster": rows[0]["cluster"],
            "baselines": rows,
            "z": max((row["z"] for row in rows if row["in_model"]), key=abs),
            "tiles": content.sample_tiles(rows[0]["cluster"])[:MAX_TILES],
        }
        for rows in chosen[:MAX_GALLERIES]
    ]


def _histology(content: Content) -> str:
    """Say how histology joined the models."""
    settings = content.settings.survival
    if settings.is_learned:
        return (
            f"Histology entered as one score from {FEATURE_TITLES[settings.features]}, learned "
            "from the baseline's martingale residuals in an inner cross-validation."
        )
    first = content.rows("survival_summary")[0]["baseline"]
    choice = content.rows("survival_selection", baseline=first)
    count = sum(row["in_model"] for row in choice)
    noun = "spatial features" if settings.features == "spatial" else "fractions"
    selected = (
        f"the {noun} of {', '.join(settings.named_clusters)}, named in the settings"
        if settings.named_clusters
        else f"the {count} of {len(choice)} {noun} with the largest baseline-adjusted score "
        "statistics, chosen inside each training split"
    )
    ridge = f"all {len(choice)} {noun} under a ridge penalty of {settings.ridge:g}"
    main, other = (selected, ridge) if settings.model == "selected" else (ridge, selected)
    return f"Histology entered as {main}. A secondary model used {other}."


def _methods(content: Content) -> list[str]:
    settings = content.settings.survival
    if not (summary := content.rows("survival_summary")):
        return []
    baselines = [row["baseline"] for row in summary]
    competing = any(row["competing_events"] for row in summary)
    clinical = [baseline_title(name) for name in baselines if name != NO_BASELINE]
    designs = [f"on {', '.join(clinical)}, with and without histology"] * bool(clinical)
    designs += ["on histology alone"] * (NO_BASELINE in baselines)
    splits = (
        f"{N_FOLDS} folds, stratified by event and site"
        if settings.is_learned
        else f"{settings.splits:,} random splits, stratified by event, that each held out "
        f"{settings.test_share:.0%} of the patients"
    )
    sentences = [
        f"{'Cause-specific ' * competing}Cox proportional hazards models (standardised covariates, "
        f"Efron's ties, penalizer {settings.penalizer:g}, L1 ratio {settings.l1_ratio:g}) were "
        f"fitted {', and '.join(designs)}.",
        _histology(content),
        *feature_methods({settings.features}),
        "Only complete cases were analysed.",
        f"Models were compared on {splits} (seed {settings.seed}): by "
        "Harrell's concordance, by the cumulative/dynamic AUC with inverse probability of "
        f"censoring weights at 1 to {settings.auc_years} years, and by net benefit and "
        f"calibration at {settings.horizon_years:g} years, wherever follow-up defined them.",
        "Each p-value compares the sum of the features' squared, baseline-adjusted scores with "
        f"{settings.permutations:,} permutations of patients within baseline strata, and is not "
        "corrected for the number of baselines. Proportional hazards were checked with Grambsch "
        "and Therneau's score test. Median follow-up is by reverse Kaplan-Meier.",
    ]
    if content.rows("patient_risks", held_out=True):
        sentences.append(
            f"Each patient's risk came from {N_FOLDS}-fold cross-validation of every step. "
            "Risk groups are its thirds within each site."
        )
    if any(row["sites"] > 1 for row in summary):
        sentences.append(
            "The analysis was stratified by site (as stated for each slide, or else its scanner): "
            "each site had its own baseline hazard in the Cox models and score tests, concordance "
            "and AUC compared only patients of the same site, and patients were permuted only "
            "within their site. Predicted risks used the site's own baseline hazard, or that of "
            f"all sites where it had under {MIN_SITE_PATIENTS} patients or no follow-up to the "
            "horizon. Log-rank tests were stratified too; Kaplan-Meier curves pooled the sites."
        )
    if competing:
        sentences.append(
            "Competing events were censored in the fits, concordance and AUC. Observed risks are "
            "Aalen-Johansen estimates, and predicted risks assume one competing hazard for all."
        )
    if "mskcc_s" in baselines:
        sentences.append(
            "Unless the clinical table supplied it, MSKCC-S was computed from MSKCC's "
            "coefficients of 2 June 2022."
        )
    return sentences


SECTION = Section(
    "survival.html",
    applies=_applies,
    figures=_figures,
    drawn_from=("survival_", "risk_curves"),
    verdicts=_verdicts,
    methods=_methods,
    variables=lambda content: {
        "galleries": _galleries(content),
        "folds": N_FOLDS,
        "max_terms": MAX_FOREST_TERMS,
    },
)
