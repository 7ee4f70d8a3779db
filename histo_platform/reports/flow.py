"""The flow diagram: how many slides, tiles and patients there were, and why some do not count."""

from collections import Counter
from collections.abc import Iterator

import polars as pl
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from histo_platform.reports import drawing
from histo_platform.reports.section import Content, Section
from histo_platform.settings.clinical import NO_BASELINE, baseline_title

Step = tuple[str, str, int]
"""Its role (`kept`, `left out` or `analysed`), what it counts, and how many."""

_SLIDE_LOSSES = {"failed": "failed", "empty": "gave no tiles", "duplicate": "copies of another"}
_TILE_LOSSES = {"pen": "under pen marks", "blur": "blurred", "corrupt": "damaged"}
_LINE_INCHES = 0.16


def flow_table(content: Content) -> pl.DataFrame:
    """Count the steps. Each `kept` row is the one before it less the `left out` rows between."""
    units = {"slides": _slides(content), "tiles": _tiles(content), "patients": _patients(content)}
    rows = [
        (unit, role, what, count)
        for unit, steps in units.items()
        for role, what, count in steps
        if count or role != "left out"
    ]
    return pl.DataFrame(rows, ["unit", "role", "step", "n"], orient="row")


def flow_figure(table: pl.DataFrame) -> Figure:
    """Draw the steps as boxes joined by a line, with the losses beside it."""
    boxes = [box for unit in table.partition_by("unit") for box in _boxes(unit)]
    top = y = sum(_height(text) for _, text in boxes) - 0.05
    figure = Figure(figsize=(drawing.PANEL_INCHES, top + 0.2))
    for role, text in boxes:
        is_loss = role == "left out"
        face, edge = ("white", drawing.GREY) if is_loss else ("#edf5fa", drawing.BLUE)
        box = {"boxstyle": "round,pad=0.4", "facecolor": face, "edgecolor": edge}
        style = {"size": 8, "va": "top", "linespacing": 1.4, "transform": figure.dpi_scale_trans}
        figure.text(0.7 if is_loss else 0.15, y, text, bbox=box, **style)  # type: ignore[arg-type]
        if is_loss:
            _line(figure, [0.35, 0.7], [y - 0.06] * 2)
        last, y = y, y - _height(text)
    _line(figure, [0.35] * 2, [top, last])
    return figure


def _line(figure: Figure, x: list[float], y: list[float]) -> None:
    figure.add_artist(Line2D(x, y, color=drawing.GREY, lw=1, transform=figure.dpi_scale_trans))


def _height(text: str) -> float:
    return _LINE_INCHES * (text.count("\n") + 1) + 0.22


def _boxes(unit: pl.DataFrame) -> Iterator[tuple[str, str]]:
    """Put consecutive losses, and all the models, in one box."""
    for _, steps in unit.group_by(pl.col("role").rle_id(), maintain_order=True):
        role = steps["role"][0]
        lines = [drawing.wrapped(f"{n:,} {what}", 46) for what, n in steps["step", "n"].iter_rows()]
        yield from ((role, text) for text in (lines if role == "kept" else ["\n".join(lines)]))


def _slides(content: Content) -> Iterator[Step]:
    statuses = Counter(content.tables["slides"]["status"])
    yield "kept", "slide files", statuses.total()
    yield from (("left out", what, statuses[status]) for status, what in _SLIDE_LOSSES.items())
    yield "kept", "usable slides", statuses["ok"]


def _tiles(content: Content) -> Iterator[Step]:
    usable = content.tables["slides"].filter(status="ok")
    embedded, passed = (int(usable[column].sum()) for column in ("n_tiles", "n_tissue_tiles"))
    dropped = dict(content.tables["dropped_tiles"].group_by("reason").agg(pl.sum("n_tiles")).rows())
    estimated = " (estimated)" * (passed > embedded)
    yield "kept", f"tiles of tissue{estimated}", passed + sum(dropped.values())
    yield from (("left out", _TILE_LOSSES.get(why) or why, n) for why, n in sorted(dropped.items()))
    yield "left out", "not in the sample", passed - embedded
    yield "kept", "tiles with embeddings", embedded
    counted = int(content.tables["cluster_fractions"]["n_tiles"].sum())
    yield "left out", "artefacts, outside this analysis, or of no patient", embedded - counted
    yield "kept", "tiles in patients' fractions", counted


def _patients(content: Content) -> Iterator[Step]:
    imaged = set(content.patient_sites)
    if not content.has("patients"):
        yield "kept", "patients with usable slides", len(imaged)
        return
    listed = set(content.tables["patients"]["patient_id"])
    outside = content.n_outside
    yield "kept", "patients, with slides or a clinical row", len(listed | imaged) + outside
    yield "left out", "with slides, but outside this analysis", outside
    yield "left out", "without a usable slide", len(listed - imaged)
    yield "left out", "without a clinical row", len(imaged - listed)
    yield "kept", "patients with both", len(listed & imaged)
    for table, lead in (("survival_validation", "the validation"), ("survival_summary", "models")):
        for row in content.rows(table):
            name = row["baseline"]
            title = "histology alone" if name == NO_BASELINE else baseline_title(name)
            yield "analysed", f"in {lead} of survival with {title}", row["n"]
    for row in content.rows("outcome_summary"):
        lead = "models" if row["model_cohort"] == row["cohort"] else "the validation"
        yield "analysed", f"in {lead} of {row['outcome']}", row["n"]


SECTION = Section(
    "flow.html",
    applies=lambda content: content.has("cluster_fractions"),
    tables=lambda content: {"flow": flow_table(content)},
    previews=False,
    figures=lambda content: [("flow", flow_figure(content.tables["flow"]))],
)
