"""Public tables load as downloaded, with the mappings that the manual gives for them."""

import re
import tomllib
from pathlib import Path

import pytest

from histo_platform.clinical.patients import read_clinical
from histo_platform.settings.clinical import ClinicalSettings
from histo_platform_tests.shared_data import shared

MANUAL = Path(__file__).parents[2] / "docs" / "clinical.md"


def documented(cohort):
    blocks = re.findall(r"```toml\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    block = next(block for block in blocks if f"[cohorts.{cohort}.clinical]" in block)
    return ClinicalSettings(**tomllib.loads(block)["cohorts"][cohort]["clinical"])


@pytest.mark.parametrize(
    ("cohort", "patients", "followed", "events", "graded", "scored"),
    [
        ("mskcc-2014", 104, 104, 24, 104, 103),
        ("tcga-prad-study", 500, 494, 91, 500, 0),
        ("tcga-prad-web", 498, 492, 91, 498, 0),
        ("sboner-2010", 281, 281, 206, 281, 0),
    ],
)
def test_a_public_table_loads(cohort, patients, followed, events, graded, scored):
    clinical = read_clinical(shared(f"data/clinical/{cohort}"), documented(cohort))
    assert len(clinical.patient_ids) == patients
    assert len(clinical.variables["time_years"]) == followed
    assert sum(clinical.variables["event"].values()) == events
    assert len(clinical.variables["grade_group"]) == graded
    assert len(clinical.variables["capra_s"]) == scored
