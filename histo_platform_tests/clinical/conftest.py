import pytest

from histo_platform.clinical.patients import read_clinical
from histo_platform.settings.clinical import ClinicalSettings


@pytest.fixture
def read(tmp_path):
    """Reads a table given by its columns; patients are a, b, c... unless they are given too."""

    def read(settings=None, **columns):
        size = len(next(iter(columns.values())))
        columns = {"patient_id": "abcdefghij"[:size], **columns}
        rows = [columns, *zip(*columns.values(), strict=True)]
        lines = [";".join(map(str, row)) for row in rows]
        (tmp_path / "clinical.csv").write_text("\n".join(lines), encoding="utf-8")
        return read_clinical(tmp_path, ClinicalSettings(**settings or {}))

    return read
