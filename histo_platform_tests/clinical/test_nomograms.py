import pytest

from histo_platform.clinical import nomograms
from histo_platform.clinical.nomograms import Findings


def findings(psa=5, grade_group=1, margin=0, ece=0, svi=0, lni=0):
    return Findings(psa, grade_group, margin, ece, svi, lni)


def test_gleason_patterns_give_the_isup_grade_group():
    patterns = [(2, 3), (3, 3), (3, 4), (4, 3), (4, 4), (3, 5), (5, 3), (4, 5), (5, 5), (2, 5)]
    assert [nomograms.grade_group(*pair) for pair in patterns] == [1, 1, 2, 3, 4, 4, 4, 5, 5, None]


def test_capra_s_gives_each_item_its_points():
    by_psa = [nomograms.capra_s(findings(psa)) for psa in (6, 6.01, 10, 10.01, 20, 20.01)]
    assert by_psa == [0, 1, 1, 2, 2, 3]
    assert [nomograms.capra_s(findings(5, group)) for group in range(1, 6)] == [0, 1, 2, 3, 3]
    items = ("margin", "svi", "ece", "lni")
    assert [nomograms.capra_s(findings(**{item: 1})) for item in items] == [2, 2, 1, 1]
    assert nomograms.capra_s(findings(30, 5, 1, 1, 1, 1)) == 12


@pytest.mark.parametrize(
    ("age", "case", "recurrence_free", "alive"),
    [
        (60, findings(), 0.966055, 0.992305),
        (65, findings(12, 3, margin=1, ece=1), 0.305109, 0.782136),
        (70, findings(25, 5, 1, 1, 1, 1), 0.028077, 0.444497),
    ],
)
def test_mskcc_s_matches_worked_examples(age, case, recurrence_free, alive):
    assert nomograms.mskcc_recurrence_free(case, age) == pytest.approx(recurrence_free, abs=1e-6)
    assert nomograms.mskcc_s(case, age) == pytest.approx(alive, abs=1e-6)


def test_mskcc_s_never_scores_a_higher_psa_as_better():
    scores = [nomograms.mskcc_s(findings(psa), 60) for psa in range(1, 77)]
    assert scores == sorted(scores, reverse=True)
    assert nomograms.mskcc_s(findings(76.1), 60) is None
