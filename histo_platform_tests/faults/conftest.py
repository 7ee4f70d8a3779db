import pytest

from histo_platform_tests.agreement import all_tables
from histo_platform_tests.studies import SmallStudy


def _fill(root):
    study = SmallStudy(root)
    study.add_slides(24)
    study.add_slide("unscaled.tiff", 99, mpp=None)
    study.add_clinical(12)
    return study


@pytest.fixture
def fresh(tmp_path):
    """Makes studies of 24 good slides and a bad one, not yet run."""
    return lambda name="study": _fill(tmp_path / name)


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The tables of such a study after a run that nothing disturbed."""
    study = _fill(tmp_path_factory.mktemp("undisturbed"))
    study.update()
    return all_tables(study)
