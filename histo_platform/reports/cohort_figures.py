"""Figures that describe the whole cohort: its survival curves and its hazard ratios."""

from collections.abc import Callable

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from histo_platform.reports import drawing
from histo_platform.reports.drawing import AMBER, BLUE, GREEN, GREY, INK, ORANGE, SKY
from histo_platform.reports.performance_figures import panel_title
from histo_platform.reports.verdicts import (
    Row,
    Tables,
    capitalised,
    p_statement,
    rows_of,
)
from histo_platform.settings.clinical import NO_BASELINE, baseline_title

_PALETTES = {1: (INK,), 2: (BLUE, ORANGE), 3: (BLUE, AMBER, ORANGE)}
_MANY_COLOURS = (BLUE, SKY, GREEN, AMBER, ORANGE, INK)
_LINE_INCHES = 0.16
_SHORT_NAME = 12
MAX_FOREST_TERMS = 40


def curves_figure(
    curves: pl.DataFrame,
    summary: list[Row],
    title: Callable[[str], str],
    test: Callable[[Row], str],
    incidence: bool = False,
) -> Figure:
    """Plot each baseline's Kaplan-Meier curves, or Aalen-Johansen's with `incidence`.

    `title` names a baseline's panel. `test` gives the line under that, from its row of `summary`.
    """
    by_baseline = [curves.filter(baseline=r["baseline"]).partition_by("position") for r in summary]
    # A long name gets a line of its own, above its numbers at risk.
    steps = [1 + any(len(g["risk_group"][0]) > _SHORT_NAME for g in own) for own in by_baseline]
    below = 0.7 + _LINE_INCHES * max(np.multiply(steps, list(map(len, by_baseline))))
    figure, panels = drawing.side_by_side(len(summary), left=1.05, below=below, above=0.55)
    for row, groups, step, axes in zip(summary, by_baseline, steps, panels, strict=True):
        longest = max(group["time_years"][-1] for group in groups)
        ticks = np.asarray(MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(0, longest))
        ticks = ticks[ticks <= longest]
        colours = _PALETTES.get(len(groups), _MANY_COLOURS)
        _under(axes, 0, None, "At risk", INK)
        for place, (group, colour) in enumerate(zip(groups, colours, strict=False)):
            _curve(axes, group, colour, incidence)
            name = drawing.shortened(capitalised(group["risk_group"][0]), 54)
            _under(axes, place * step + 1, None, name, colour)
            for tick in ticks:
                at_risk = group.filter(pl.col("time_years") >= tick)["at_risk"].max()
                _under(axes, (place + 1) * step, tick / longest, str(at_risk or 0), colour)
        axes.set(xlim=(0, longest), xticks=ticks, xlabel="Years", ylim=(0, 1.02))
        axes.set_ylabel("Cumulative incidence" if incidence else "Survival")
        axes.set_title(title(row["baseline"]), pad=17)
        axes.text(0, 1, test(row), size=8, transform=drawing.shifted(axes, up=0.07))
    return figure


def model_title(baseline: str) -> str:
    """Name the model of a baseline with histology, as a panel's title."""
    if baseline == NO_BASELINE:
        return "Histology alone"
    return f"{drawing.shortened(capitalised(baseline_title(baseline)), 21)} + histology"


def log_rank(row: Row) -> str:
    """State a row's log-rank test, if it has one."""
    p_value = row["log_rank_p_value"]
    return "" if p_value is None else f"Log-rank {p_statement(p_value)}"


def forest_figure(tables: Tables) -> Figure:
    """Plot the hazard ratios of each baseline's selected model."""
    summary = rows_of(tables, "survival_summary")
    models = [
        rows_of(tables, "survival_coefficients", baseline=row["baseline"], model="selected")
        for row in summary
    ]
    models = [terms[-MAX_FOREST_TERMS:] for terms in models]
    labels = [[drawing.wrapped(capitalised(t["term"]), 22) for t in terms] for terms in models]
    heights = [np.array([0.23 + 0.14 * name.count("\n") for name in names]) for names in labels]
    tallest = max(own.sum() for own in heights)
    figure, panels = drawing.side_by_side(len(summary), height=tallest + 0.1, left=1.7)
    for row, terms, names, own, axes in zip(summary, models, labels, heights, panels, strict=True):
        places = own.cumsum() - own / 2
        _forest(axes, terms, places)
        axes.set_yticks(places, names, size=8)
        axes.set_ylim(tallest + 0.05, -0.05)
        axes.set_title(panel_title(row["baseline"]), loc="right")
    return figure


def _curve(axes: Axes, group: pl.DataFrame, colour: str, incidence: bool) -> None:
    # Only the corners are drawn, which keeps the file small for a large cohort.
    time = pl.col("time_years")
    corners = group.filter((pl.col("events") > 0) | (time == 0) | (time == time.max()))
    times = corners["time_years"]
    axes.step(times, corners["incidence" if incidence else "survival"], where="post", color=colour)
    if not incidence:
        low, high = corners["low"], corners["high"]
        axes.fill_between(times, low, high, step="post", color=colour, alpha=0.08, lw=0)


def _under(axes: Axes, line: int, x: float | None, text: str, colour: str) -> None:
    """Write in the table of numbers at risk. Without `x`, in its left margin."""
    place = drawing.shifted(axes, -0.95 * (x is None), -0.55 - _LINE_INCHES * line)
    align = "left" if x is None else "center"
    axes.text(x or 0, 0, text, size=8, color=colour, ha=align, transform=place)


def _forest(axes: Axes, terms: list[Row], places: np.ndarray) -> None:
    ratios, low, high = (
        np.log10(np.array([term[name] for term in terms], dtype=float).clip(0.01, 100))
        for name in ("hazard_ratio", "low", "high")
    )
    colours = [INK if term["cluster"] is None else BLUE for term in terms]
    axes.axvline(0, ls=":", color=GREY, lw=1)
    axes.hlines(places, low, high, color=colours, lw=1.2)
    axes.scatter(ratios, places, s=18, c=colours, marker="s")
    left, right = np.nanmin([*low, -0.35]) - 0.05, np.nanmax([*high, 0.35]) + 0.05
    marks = (0.01, 0.1, 1, 10, 100) if right - left > 2 else (0.05, 0.2, 0.5, 1, 2, 5, 20)
    axes.set_xticks(np.log10(marks), [f"{mark:g}" for mark in marks])
    axes.set(xlim=(left, right), xlabel="Hazard ratio (95% CI)")
    axes.tick_params(axis="y", length=0)
