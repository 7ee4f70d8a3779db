"""A cohort's report: one self-contained page, with its figures and tables beside it."""

import base64
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import jinja2

from histo_platform.reports import (
    associations,
    drawing,
    flow,
    outcomes,
    purity,
    remark,
    sites,
    survival,
    table_one,
    validation,
    verdicts,
)
from histo_platform.reports.methods import methods_paragraphs
from histo_platform.reports.section import Content, Section
from histo_platform.reports.spreadsheets import csv_files
from histo_platform.settings.clinical import baseline_title
from histo_platform.settings.survival import FEATURE_TITLES

SECTIONS = (
    validation.SECTION,
    survival.SECTION,
    outcomes.SECTION,
    associations.SECTION,
    purity.SECTION,
    sites.SECTION,
    table_one.SECTION,
    flow.SECTION,
    remark.SECTION,
)
"""In the order of the page, except that external validations come first."""

Pictures = dict[str, drawing.Picture]
PictureCache = Callable[[list[Any], Callable[[], Pictures]], Pictures]
"""Returns the pictures that were drawn from these inputs before, or else calls the function."""


@dataclass(frozen=True)
class Report:
    """A report's files, verdicts and figures."""

    files: dict[str, bytes]
    """The page `index.html`, each figure's SVG and each table's CSV, by path."""
    sentences: list[str]
    """The verdicts and their caveats, in the order of the page."""
    figures: dict[str, bytes]
    """A PNG of each figure that Dagster shows, by the name of its SVG."""


def write_report(content: Content, cached: PictureCache = lambda inputs, draw: draw()) -> Report:
    """Render the page and its figures."""
    sections = [section for section in SECTIONS if section.applies(content)]
    sections.sort(key=lambda section: not section.validates(content))
    for section in sections:
        content = replace(content, tables={**content.tables, **section.tables(content)})
    spreadsheets = csv_files(content.tables, content.hidden_ids)
    pictures: Pictures = {}
    for section in sections:
        if section.drawn_from:
            own = {k: v for k, v in content.tables.items() if k.startswith(section.drawn_from)}
            hashes = {name: table.hash_rows().to_list() for name, table in own.items()}
            inputs = [section.template, content.settings.model_dump(), content.synthetic, hashes]
            pictures |= cached(inputs, partial(_draw, section, replace(content, tables=own)))
        else:
            pictures |= _draw(section, content)
    found = [verdict for section in sections for verdict in section.verdicts(content)]
    caveats = [row["caveat"] for row in content.rows("caveats") if row["baseline"] is None]
    page = template("report.html").render(
        vars(content),
        synthetic=content.synthetic,
        rows=content.rows,
        verdicts=found,
        caveats=caveats,
        pictures=pictures,
        spreadsheets=list(spreadsheets),
        sections=[(section.template, section.variables(content)) for section in sections],
        methods=methods_paragraphs(content, sections),
    )
    sentences = [f"Caveat: {text}" for text in caveats]
    for verdict in found:
        sentences += [verdict.sentence, *(f"  Caveat: {text}" for text in verdict.caveats)]
    report = make_report(page, sentences, pictures)
    return replace(report, files=report.files | spreadsheets)


def _draw(section: Section, content: Content) -> Pictures:
    with drawing.house_style():
        return {
            name: drawing.save(figure, content.synthetic, section.previews)
            for name, figure in section.figures(content)
        }


def make_report(page: str, sentences: list[str], pictures: Pictures) -> Report:
    """Gather a rendered page and its figures."""
    files = {f"{name}.svg": picture.svg for name, picture in pictures.items()}
    figures = {name: picture.png for name, picture in pictures.items() if picture.png}
    return Report(files | {"index.html": page.encode()}, sentences, figures)


def template(name: str) -> jinja2.Template:
    """Load one of the reports' templates. Each is compiled once."""
    return _environment().get_template(name)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": _number,
        "p": lambda value: "\N{EN DASH}" if value is None else verdicts.p_text(value),
        "baseline": lambda name: verdicts.capitalised(baseline_title(name)),
        "capitalised": verdicts.capitalised,
        "features": FEATURE_TITLES.get,
        "variable": verdicts.variable_title,
        "grouping": purity.grouping_title,
        "with_limits": verdicts.with_limits,
        "base64": lambda content: base64.b64encode(content).decode(),
    }
    return environment


def _number(value: float | None, style: str = ".3f") -> str:
    if value is None:
        return "\N{EN DASH}"
    return f"{value:.1e}" if isinstance(value, float) and abs(value) >= 1e5 else f"{value:{style}}"
