import pytest

from histo_platform.clinical.matching import unmatched_notes
from histo_platform.clinical.patients import read_clinical
from histo_platform.errors import SheetError
from histo_platform.settings.clinical import ClinicalSettings
from histo_platform_tests.clinical.test_follow_up import values


def surgery(size, **changes):
    one = {"grade_group": 3, "psa": 12, "age": 65, "margin": 1, "ece": 1, "svi": 0, "lni": 0}
    return {name: [value] * size for name, value in one.items()} | changes


def test_gleason_may_be_one_column_but_a_bare_seven_is_ambiguous(read):
    clinical = read(gleason=["3+4", "4 + 3 = 7", "7 (3+4)", "Gleason 9", "6", "7b", "7", "3+4=8"])
    assert values(clinical, "grade_group") == [2, 3, 2, 5, 1, 3, None, None]
    assert [problem.cell.text for problem in clinical.problems] == ["7", "3+4=8"]


def test_a_stated_grade_group_wins_and_a_disagreement_is_listed(read):
    clinical = read(
        grade_group=["GG2", "", "4"], gleason_primary=[3] * 3, gleason_secondary=[4] * 3
    )
    assert values(clinical, "grade_group") == [2, 2, 4]
    assert [problem.cell.patient_id for problem in clinical.problems] == ["c"]


def test_findings_are_read_in_the_usual_words(read):
    clinical = read(margin=["Positive", "NEG", "R1"], ece=["+", "-", ""], svi=["yes", "0", "-"])
    assert values(clinical, "margin") == [1, 0, 1]
    assert values(clinical, "ece") == values(clinical, "svi") == [1, 0, None]


def test_findings_coded_one_and_two_are_not_guessed(read):
    assert values(read(margin=[1, 2]), "margin") == [None, None]
    mapping = {"values": {"margin": {"1": "no", "2": "yes"}}}
    assert values(read(mapping, margin=[1, 2]), "margin") == [0, 1]


def test_an_unreadable_value_is_missing_and_listed_until_it_is_mapped(read):
    table = surgery(2, lni=["Negative", "Not Done"])
    clinical = read(**table)
    assert values(clinical, "capra_s") == [7, None]
    assert "'Not Done' (row 3, b)" in clinical.notes[-1]
    mapped = read({"values": {"lni": {"not done": False}}}, **table)
    assert values(mapped, "capra_s") == [7, 7]
    assert not mapped.problems


def test_a_supplied_score_wins_and_may_be_a_percentage(read):
    clinical = read(**surgery(3, capra_s=[1, "", 2], mskcc_s=["97%", "50", "0.9"]))
    assert values(clinical, "capra_s") == [1, None, 2]
    assert values(clinical, "mskcc_s") == [0.97, 0.5, None]


def test_a_very_high_psa_gets_no_mskcc_s_and_a_reason(read):
    clinical = read(**surgery(2, psa=[12, 200]))
    assert values(clinical, "mskcc_s") == [pytest.approx(0.782136, abs=1e-6), None]
    assert "No MSKCC-S for b" in clinical.notes[0]


def test_repeated_rows_collapse_when_the_mapped_columns_agree(read):
    clinical = read(patient_id=["007", "007", "7"], psa=["4.0", "4", 9], sample=["x", "y", "z"])
    assert clinical.variables["psa"] == {"007": 4, "7": 9}


def test_conflicting_rows_are_refused_by_row_and_column(read):
    with pytest.raises(SheetError, match=r"row 3, column 'PSA'.*row 2, for patient a\. Make"):
        read(patient_id="aa", PSA=[4, 5])


def test_rows_without_an_id_are_reported(read):
    clinical = read(patient_id=["a", ""], psa=[4, 5])
    assert clinical.patient_ids == ["a"]
    assert "clinical.csv row 3" in clinical.notes[-1]


def test_totals_and_footnotes_are_not_patients(read):
    clinical = read(
        patient_id=["a", "Total", "Checked by me"], time_years=[1, 99, ""], event=[1, 7, ""]
    )
    assert clinical.patient_ids == ["a"]
    assert "Skipped 2 rows" in clinical.notes[-1]


def test_a_number_may_carry_its_own_unit_but_no_other(read):
    clinical = read(psa=["6,2 ng/mL", "6 pg/mL"], age=["61 y", "\uff16\uff12"])
    assert values(clinical, "psa") == [6.2, None]
    assert values(clinical, "age") == [61, 62]
    with pytest.raises(SheetError, match="not a number of years"):
        read(time_years=["2 years", "18 months"], event=[1, 0])


def test_a_column_with_a_standard_name_can_be_ignored(read):
    assert read({"psa": ""}, patient_id="aa", psa=[4, 5]).variables["psa"] == {}


def test_files_are_joined_by_patient(tmp_path):
    (tmp_path / "clinical.csv").write_text("patient_id,psa\na,4\nb,5\n")
    (tmp_path / "Clinical.TSV").write_text("patient_id\tage\nc\t70\nb\t60\n")
    with pytest.raises(SheetError, match="Remove one"):
        read_clinical(tmp_path, ClinicalSettings())
    clinical = read_clinical(tmp_path, ClinicalSettings(files=["clinical.csv", "Clinical.TSV"]))
    assert values(clinical, "psa") == [4, 5, None]
    assert values(clinical, "age") == [None, 60, 70]


def test_own_baselines_hold_numbers_findings_and_categories(read):
    settings = {"baselines": {"mine": ["Ki67", "stage", "smoker"]}, "columns": {"stage": "pT"}}
    table = {"ki67": ["1,5", "2", "low"], "pT": ["T2", "t2", "T3"], "smoker": ["yes", "no", ""]}
    assert read(settings, **table).baselines["mine"] == {
        "Ki67": {"a": 1.5, "b": 2},
        "stage": {"a": "t2", "b": "t2", "c": "t3"},
        "smoker": {"a": 1, "b": 0},
    }


@pytest.mark.parametrize(("column", "message"), [("stag", "no column"), ("event", "the outcome")])
def test_a_baseline_cannot_hold_an_unknown_column_or_the_outcome(read, column, message):
    with pytest.raises(SheetError, match=message):
        read({"baselines": {"mine": [column]}}, stage=[1], time_years=[1], event=[1])


def test_ids_on_one_side_only_are_reported_with_a_hint():
    assert unmatched_notes(["a"], ["a"]) == []
    table, slides, hint = unmatched_notes(["7", "p-1", "x", "same"], ["007", "P-01", "same"])
    assert table.startswith("3 patients") and slides.endswith("007, P-01.")
    assert "'7' (table) and '007' (slides), 'p-1' (table) and 'P-01' (slides)" in hint


def test_plus_and_minus_are_read_however_they_are_typed(read):
    clinical = read(
        margin=["+", "\N{EN DASH}", "\N{MINUS SIGN}"], svi=["(+)", "(-)", ""], ece=["✓", "+/-", "?"]
    )
    assert values(clinical, "margin") == [1, 0, 0]
    assert values(clinical, "svi") == [1, 0, None]
    assert [problem.cell.text for problem in clinical.problems] == ["✓", "+/-"]


def test_a_mapped_gleason_column_wins_over_patterns_that_were_not_mapped(read):
    clinical = read({"gleason": "RP"}, RP=["4+5"], gleason_primary=[3], gleason_secondary=[3])
    assert values(clinical, "grade_group") == [5]


def test_grade_groups_in_a_gleason_column_do_not_all_become_group_one(read):
    clinical = read(gleason=[2, 3, 5])
    assert values(clinical, "grade_group") == [None] * 3
    assert "look like grade groups" in clinical.problems[0].cause
    assert values(read(gleason=[5, 8]), "grade_group") == [1, 4]


def test_nines_are_listed_as_codes_for_missing_until_they_are_mapped(read):
    table = {"psa": ["999.0", 9999, 99], "age": [999, 60, 99]}
    clinical = read(**table)
    assert values(clinical, "psa") == [None, None, 99]
    assert values(clinical, "age") == [None, 60, 99]
    assert ["code for missing" in problem.cause for problem in clinical.problems] == [True] * 3
    mapped = read({"values": {"psa": {"999": 999, "9999": ""}, "age": {"999": ""}}}, **table)
    assert values(mapped, "psa") == [999, None, 99]
    assert not mapped.problems


def test_a_gleason_score_that_disagrees_with_its_patterns_is_listed(read):
    scores = ["3+4=7", "7", "7a", "", "4+3", "9", "7b", "Gleason 8"]
    clinical = read(gleason=scores, gleason_primary=[3] * 8, gleason_secondary=[4] * 8)
    assert values(clinical, "grade_group") == [2] * 8
    assert [problem.cell.text for problem in clinical.problems] == scores[4:]
    assert "the pattern columns give 3+4" in clinical.notes[-1]
    assert read(gleason=[7], gleason_primary=[4], gleason_secondary=[4]).problems
