"""What the package declares is what it needs, and what it lacks is named."""

import ast
import re
import shlex
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from histo_platform.errors import SettingsError, require_extra

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]


def name_of(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def test_every_imported_library_is_declared():
    groups = [PROJECT["dependencies"], *EXTRAS.values()]
    declared = {name_of(requirement) for group in groups for requirement in group}
    sources = (ROOT / "histo_platform").rglob("*.py")
    modules = {module for path in sources for module in imported_by(path)}
    providers = packages_distributions()
    undeclared = [
        module
        for module in modules - {"histo_platform", *sys.stdlib_module_names}
        if declared.isdisjoint(map(name_of, providers.get(module, [module])))
    ]
    assert undeclared == []


@pytest.mark.parametrize("extra", EXTRAS)
def test_the_hint_for_an_extra_installs_its_libraries_into_this_environment(extra):
    with pytest.raises(SettingsError) as refusal:
        require_extra(extra, "not_installed", "This")
    (line,) = str(refusal.value).splitlines()
    command = shlex.split(line.partition("extra: ")[2])
    libraries = command[-len(EXTRAS[extra]) :]
    assert sys.executable in command and "install" in command
    assert set(map(name_of, libraries)) == set(map(name_of, EXTRAS[extra]))


@pytest.mark.parametrize(
    ("extra", "module", "settings"),
    [
        ("ray", "ray", {"compute": {"ray_address": "127.0.0.1:1"}}),
        ("postgres", "dagster_postgres", {"dagster": {"postgres_url": "postgresql:///runs"}}),
    ],
)
def test_a_setting_that_needs_a_missing_extra_says_so(done, monkeypatch, extra, module, settings):
    monkeypatch.setitem(sys.modules, module, None)
    done.add_slide("new.tiff", 50)
    done.set(**settings)
    result = done.cli("run")
    assert result.exit_code == 2 and f"needs the `{extra}` extra" in result.output
