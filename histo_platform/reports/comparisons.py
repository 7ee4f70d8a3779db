"""The page and the figure that compare a cohort's analyses with `main`."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from histo_platform.reports import drawing
from histo_platform.reports.outcomes import METRIC_TITLES
from histo_platform.reports.page import Report, make_report, template
from histo_platform.reports.verdicts import Row
from histo_platform.settings.clinical import baseline_title


def write_comparison(
    cohort: str,
    rows: list[Row],
    restrictions: Mapping[str, Sequence[str]],
    n_tried: int,
    synthetic: bool,
) -> Report:
    """Render rows of `analysis_comparisons`. `restrictions` are by analysis."""
    with drawing.house_style():
        picture = drawing.save(_figure(rows), synthetic)
    sentences = [_sentence(row) for row in rows]
    page = template("comparisons.html").render(
        cohort=cohort,
        rows=[row | {"title": _title(row), "metric": _metric(row)} for row in rows],
        sentences=sentences,
        restrictions=restrictions,
        n_tried=n_tried,
        synthetic=synthetic,
        picture=picture,
    )
    return make_report(page, sentences, {"comparisons": picture})


def _sentence(row: Row) -> str:
    low, high = row["difference_low"], row["difference_high"]
    verdict = (
        "better than" if low > 0 else "worse than" if high < 0 else "not clearly different from"
    )
    return (
        f"{_title(row)}, {row['analysis']} is {verdict} main: {_metric(row)} "
        f"{row['difference']:+.3f} (95% interval {low:+.3f} to {high:+.3f}; {row['n']:,} patients)."
    )


def _title(row: Row) -> str:
    if row["outcome"] == "survival":
        return f"With {baseline_title(row['baseline'])}"
    return f"For {row['outcome']}"


def _metric(row: Row) -> str:
    return METRIC_TITLES.get(row["metric"]) or row["metric"]


def _figure(rows: list[Row]) -> Figure:
    titles = list(dict.fromkeys(map(_title, rows)))
    names = list(dict.fromkeys(row["analysis"] for row in rows))
    labels = {name: drawing.wrapped(name, 14) for name in names}
    height = sum(0.3 + 0.14 * label.count("\n") for label in labels.values()) + 0.2
    figure, panels = drawing.panels(len(titles), 1, height=height, left=1.2)
    reach = 1.1 * max(max(-row["difference_low"], row["difference_high"], 0.01) for row in rows)
    for axes, title in zip(panels.flat, titles, strict=True):
        own = [row for row in rows if _title(row) == title]
        axes.axvline(0, color=drawing.GREY, linewidth=0.8)
        for place, row in enumerate(own):
            axes.plot(
                [row["difference_low"], row["difference_high"]], [place] * 2, color=drawing.BLUE
            )
            axes.plot(row["difference"], place, "o", color=drawing.BLUE)
        axes.set_yticks(range(len(own)), [labels[row["analysis"]] for row in own])
        axes.set(
            xlim=(-reach, reach),
            ylim=(len(own) - 0.5, -0.5),
            title=drawing.shortened(title, 30),
        )
        axes.set_xlabel(f"Difference in {_metric(own[0])}")
    return figure
