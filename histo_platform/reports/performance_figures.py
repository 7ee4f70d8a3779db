"""Figures of how well the models predict for patients that they were not fitted on."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from histo_platform.reports import drawing
from histo_platform.reports.drawing import BLUE, GREEN, GREY, INK, ORANGE
from histo_platform.reports.verdicts import Row, Tables, capitalised, rows_of
from histo_platform.settings.clinical import NO_BASELINE, baseline_title
from histo_platform.settings.survival import FEATURE_TITLES

_LINES = {
    "baseline": ("Baseline alone", INK),
    "selected": ("With selected {features}", BLUE),
    "ridge": ("With all {features} (ridge)", GREEN),
    "treat_all": ("Treat all", GREY),
}


def panel_title(baseline: str) -> str:
    """Return a baseline's name as a panel's title."""
    return drawing.shortened(capitalised(baseline_title(baseline)), 30)


def comparison_figure(tables: Tables) -> Figure:
    """Plot paired concordance, time-dependent AUC and net benefit for each baseline."""
    summary = rows_of(tables, "survival_summary")
    figure, grid = drawing.panels(len(summary), 3, height=2.3, below=1.35)
    for row, (left, centre, right) in zip(summary, grid, strict=True):
        plot = _concordances if row["baseline"] == NO_BASELINE else _paired_concordance
        plot(left, row, tables)
        _auc(centre, row, tables)
        _net_benefit(right, row, tables)
    return figure


def calibration_figure(tables: Tables, table: str, summary: list[Row]) -> Figure:
    """Plot observed against predicted risk from `table`, for each row of `summary`."""
    figure, panels = drawing.side_by_side(len(summary), below=0.95)
    for row, axes in zip(summary, panels, strict=True):
        horizon = f"by {row['horizon_years']:g} years"
        axes.set(title=panel_title(row["baseline"]))
        axes.set(xlabel=f"Predicted risk {horizon}", ylabel=f"Observed risk {horizon}")
        top = 0.0
        for model in ["baseline"] * (row["baseline"] != NO_BASELINE) + [row["model"]]:
            groups = rows_of(tables, table, baseline=row["baseline"], model=model)
            predicted, observed, low, high = (
                np.array([g[name] for g in groups if g["observed"] is not None], dtype=float)
                for name in ("predicted", "observed", "low", "high")
            )
            label, colour = _line(model, row)
            axes.plot(predicted, observed, "o-", color=colour, label=label, ms=4, lw=1)
            axes.vlines(predicted, low, high, color=colour, lw=1, alpha=0.5)
            top = np.nanmax([top, *predicted, *observed, *high])
        if not top:
            drawing.say_undefined(axes, "Undefined at this horizon")
            continue
        limits = (-0.02 * top, min(1.25 * top, 1.02))
        axes.plot(limits, limits, ":", color=GREY, lw=1)
        axes.set(xlim=limits, ylim=limits)
        drawing.legend_below(axes)
    return figure


def _line(model: str, row: Row) -> tuple[str, str]:
    label, colour = _LINES[model]
    if model == "selected" and _is_learned(row):
        label = f"With {FEATURE_TITLES[row['features']]}"
    elif row["features"] == "spatial":
        label = label.format(features="features")
    is_empty = model == "baseline" and row["baseline"] == NO_BASELINE
    return "Without histology" if is_empty else label.format(**row), colour


def _is_learned(row: Row) -> bool:
    return row["features"] in ("mean", "attention")


def _paired_concordance(axes: Axes, row: Row, tables: Tables) -> None:
    splits = tables["survival_splits"].filter(baseline=row["baseline"]).head(2000)
    alone, joined = splits.select("c_baseline", "c_augmented").drop_nulls().to_numpy().T
    gains = joined - alone
    for shown, colour, label in (
        (gains > 1e-12, BLUE, f"Better in {row['wins'] / row['splits']:.1%}"),
        (abs(gains) <= 1e-12, GREY, f"Tied in {row['ties'] / row['splits']:.1%}"),
        (gains < -1e-12, ORANGE, f"Worse in {row['losses'] / row['splits']:.1%}"),
    ):
        if shown.any():
            style = {"ms": 3, "mew": 0, "alpha": 0.45, "color": colour, "label": label}
            axes.plot(alone[shown], joined[shown], "o", **style)  # type: ignore[arg-type]
    limits = min(alone.min(), joined.min()) - 0.03, max(alone.max(), joined.max()) + 0.03
    axes.plot(limits, limits, ":", color=GREY, lw=1)
    axes.set(xlim=limits, ylim=limits, title=panel_title(row["baseline"]))
    axes.set(xlabel="Concordance, baseline alone", ylabel="Concordance, with histology")
    drawing.legend_below(axes, markerscale=2, handletextpad=0)


def _concordances(axes: Axes, row: Row, tables: Tables) -> None:
    values = tables["survival_splits"].filter(baseline=row["baseline"])["c_augmented"].drop_nulls()
    axes.hist(values, 20, color=BLUE, histtype="stepfilled")
    axes.axvline(0.5, ls=":", color=GREY, lw=1, label="Chance")
    axes.set(xlabel="Held-out concordance", ylabel="Splits")
    axes.set(title=panel_title(row["baseline"]))
    drawing.legend_below(axes)


def _auc(axes: Axes, row: Row, tables: Tables) -> None:
    axes.set(xlabel="Years", ylabel="Time-dependent AUC")
    if _mean_curves(axes, row, tables, "survival_auc", "time_years", "auc"):
        axes.axhline(0.5, ls=":", color=GREY, lw=1)
        low, high = axes.get_ylim()
        axes.set(xlim=(0, None), ylim=(low, min(high, 1.01)))
        drawing.legend_below(axes)


def _net_benefit(axes: Axes, row: Row, tables: Tables) -> None:
    axes.set(xlabel="Risk threshold", ylabel=f"Net benefit at {row['horizon_years']:g} years")
    if _mean_curves(axes, row, tables, "survival_net_benefit", "threshold", "net_benefit"):
        top = max(axes.dataLim.ymax, 0.01)
        axes.axhline(0, ls=":", color=GREY, lw=1, label="Treat none")
        # Thresholds far above the cohort's risk would be nobody's choice.
        axes.set(xlim=(0, min(max(3 * top, 0.3), axes.dataLim.xmax)), ylim=(-0.2 * top, 1.1 * top))
        drawing.legend_below(axes)


def _mean_curves(axes: Axes, row: Row, tables: Tables, table: str, x: str, y: str) -> bool:
    """Draw the points that at least half of the splits define, or say so if there are none."""
    drawn = False
    for model in _LINES:
        if model == "ridge" and _is_learned(row):
            continue
        label, colour = _line(model, row)
        points = rows_of(tables, table, baseline=row["baseline"], model=model)
        values = [p[y] if 2 * p["splits"] >= row["splits"] else None for p in points]
        if any(value is not None for value in values):
            drawn, main = True, model in ("baseline", row["model"])
            axes.plot(
                [point[x] for point in points],
                np.array(values, dtype=float),
                ("o" if y == "auc" else "") + ("-" if main else "--"),
                color=colour,
                label=label,
                lw=1.6 if main else 1,
                ms=2,
            )
    if not drawn:
        drawing.say_undefined(axes, "Undefined: too few events,\nor too short a follow-up")
    return drawn
