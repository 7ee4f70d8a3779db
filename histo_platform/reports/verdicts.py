"""State the survival results in sentences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from histo_platform.settings.clinical import NO_BASELINE, STANDARD_BASELINES, baseline_title
from histo_platform.settings.survival import FEATURE_TITLES

Tables = Mapping[str, pl.DataFrame]
Row = dict[str, Any]

_VARIABLE_TITLES = {
    "age": "age",
    "psa": "PSA",
    "margin": "positive margin",
    "ece": "extracapsular extension",
    "svi": "seminal vesicle invasion",
    "lni": "positive lymph nodes",
}
NO_MODEL = (
    "No survival model was fitted, so nothing can be said on whether histology adds anything."
)


@dataclass(frozen=True)
class Verdict:
    """One conclusion of the report, with its caveats."""

    sentence: str
    is_positive: bool = False
    caveats: Sequence[str] = ()
    """Those that concern this verdict alone."""


def rows_of(tables: Tables, name: str, **equal: object) -> list[Row]:
    """Return a table's rows that have these values; none if the table is absent."""
    if name not in tables:
        return []
    return (tables[name].filter(**equal) if equal else tables[name]).to_dicts()


def variable_title(name: str) -> str:
    """Return a standard variable's name in words, and any other as the user spelled it."""
    title = (STANDARD_BASELINES | _VARIABLE_TITLES).get(name)
    return capitalised(title) if title else name


def capitalised(text: str) -> str:
    """Capitalise the first letter, and leave the rest unchanged."""
    return text[:1].upper() + text[1:]


def p_text(p_value: float) -> str:
    """Format a p-value, never rounding it across 0.05."""
    if p_value < 0.001:
        return "< 0.001"
    if 0.0495 <= p_value < 0.05:
        return "0.049"
    return f"{p_value:.3f}" if p_value < 0.1 else f"{p_value:.2f}"


def p_statement(p_value: float) -> str:
    """Format a p-value as `p = 0.03` or `p < 0.001`."""
    return f"p {'= ' * (p_value >= 0.001)}{p_text(p_value)}"


def verdict(row: Row) -> str:
    """Say whether histology adds to a baseline, from its `survival_summary` row."""
    title, features = baseline_title(row["baseline"]), FEATURE_TITLES[row["features"]]
    yes, no = f"adds to {title}", f"does not add to {title}"
    if row["baseline"] == NO_BASELINE:
        yes, no = "alone predicts the outcome", "alone does not predict the outcome"
    evidence = (
        f"held-out concordance is {row['c_augmented']:.3f} with {features} and "
        f"{_without(row)} (permutation {p_statement(row['p_value'])}; "
        f"{row['n']:,} patients, {row['events']:,} events{_by_site(row)})"
    )
    if row["adds"]:
        return f"Histology {yes}: {evidence}."
    if row["p_value"] < 0.05:
        why = " It goes with the outcome, but did not improve prediction."
    else:
        why = " A gain like this could be chance." if row["c_gain"] >= 0.0005 else ""
    return f"Histology {no} in this cohort: {evidence}.{why}"


def validation_verdict(row: Row) -> str:
    """Say how an external validation went, from its `survival_validation` row."""
    high = row["c_gain_high"]
    title = baseline_title(row["baseline"])
    finding = "no gain from histology is shown"
    if row["baseline"] == NO_BASELINE:
        title = "histology-only"
        finding = f"it is {'' if improves(row) else 'not shown to be '}better than chance"
    elif improves(row):
        finding = "histology improves prediction"
    elif high is not None and high < 0:
        finding = "histology worsens prediction"
    return (
        f"External validation of {row['model_cohort']}'s {title} model: "
        f"{finding}. Concordance is {with_limits(row, 'c_augmented')} with "
        f"{FEATURE_TITLES[row['features']]} and {_without(row)}; "
        f"the difference is {with_limits(row, 'c_gain', '+.3f')}, "
        f"in {row['n']:,} patients with {row['events']:,} events{_by_site(row)}."
    )


def with_limits(row: Row, name: str, style: str = ".3f") -> str:
    """Format a row's value with its 95% confidence interval, if it has one."""
    low, high = row[f"{name}_low"], row[f"{name}_high"]
    limits = "" if low is None else f" (95% CI {low:{style}} to {high:{style}})"
    return f"{row[name]:{style}}{limits}"


def improves(validation: Row) -> bool:
    """Whether the interval of an external validation's gain lies above zero."""
    return validation["c_gain_low"] is not None and validation["c_gain_low"] > 0


def _without(row: Row) -> str:
    return f"{row['c_baseline']:.3f} {'by chance' if row['baseline'] == NO_BASELINE else 'without'}"


def _by_site(row: Row) -> str:
    return f", stratified by {row['sites']:,} sites" if row["sites"] > 1 else ""
