import csv

from click.testing import CliRunner

from histo_platform.cli.main import main
from histo_platform.demo import cohort
from histo_platform_tests import tiny_encoder


def test_the_demo_runs_says_that_it_is_synthetic_and_can_be_run_again(tmp_path, monkeypatch):
    weights = str(tiny_encoder.write_weights(tmp_path / "tiny.pth"))
    monkeypatch.setitem(cohort.SETTINGS, "encoder", {"name": tiny_encoder.NAME, "weights": weights})
    folder = tmp_path / "demo"
    result = CliRunner().invoke(main, ["demo", str(folder), "--patients", "40"])
    assert result.exit_code == 0
    assert "held-out concordance" in result.output and "are synthetic" in result.output
    assert "ynthetic data" in (folder / "reports/synthetic/index.html").read_text()
    with (folder / "cohorts/synthetic/clinical.csv").open() as table:
        assert all(row["patient_id"].startswith("synthetic-") for row in csv.DictReader(table))
    assert "Nothing to do" in CliRunner().invoke(main, ["demo", str(folder)]).output


def test_the_demo_keeps_out_of_a_real_study(done):
    result = CliRunner().invoke(main, ["demo", str(done.root)])
    assert result.exit_code == 2 and not (done.root / "cohorts/synthetic").exists()
