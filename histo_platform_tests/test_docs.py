"""The docs say what the product does."""

import re
import runpy
import tomllib
from pathlib import Path

import pytest

from histo_platform.settings.study import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def test_the_references_are_current():
    for page, text in runpy.run_path(ROOT / "docs/reference.py")["pages"]().items():
        assert page.read_text("utf-8") == text, "run `make docs`"


def test_every_query_runs(done):
    done.add_clinical(6)
    done.update()
    queries = [query for page in PAGES for query in blocks(page, "sql")]
    answers = [done.sql(query) for query in queries]
    assert sum(map(bool, answers)) >= 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_settings_in_examples_are_accepted_and_links_lead_somewhere(page):
    for example in blocks(page, "toml"):
        Settings.model_validate(tomllib.loads(example))
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
