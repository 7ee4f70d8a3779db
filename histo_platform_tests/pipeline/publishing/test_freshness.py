"""`histo sql` says so when its answer is out of date."""


def remark(study):
    result = study.cli("sql", "SELECT count(*) FROM slides")
    assert result.exit_code == 0 and "tables" not in result.stdout
    return result.stderr


def test_current_tables_get_no_remark_and_no_folder_is_listed(done, monkeypatch):
    done.update()
    done.set(arrivals={"cron": "0 2 * * *"})
    monkeypatch.delattr("histo_platform.pipeline.planning.plan.make_plan")
    assert remark(done) == ""


def test_changed_settings_are_remarked_on_until_a_run(done):
    done.update()
    done.set(**{"cohorts.a": {"tile_folders": False}})
    assert remark(done) == ""
    done.set(clusters={"k": 3})
    assert "before histo.toml was changed" in remark(done)
    done.update()
    assert remark(done) == ""


def test_so_is_a_changed_clinical_table(done):
    done.update()
    done.add_clinical(2)
    assert "clinical table of a" in remark(done)
    done.update()
    assert remark(done) == ""
