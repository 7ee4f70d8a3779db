import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from histo_platform.survival import concordance, discrimination
from histo_platform.survival.absolute_risk import baseline_hazard
from histo_platform.survival.calibration import calibration, tally_risks
from histo_platform.survival.follow_up import sort_follow_up
from histo_platform.survival.incidence import net_benefit, observed_risk


def everyone(follow_up):
    return np.arange(len(follow_up))[None]


def risk_by(follow_up, horizon):
    return observed_risk(follow_up, everyone(follow_up), np.ones((1, 1, len(follow_up))), horizon)[
        0, 0
    ]


def hazard_by(follow_up, horizon, scores=0.0):
    train = np.ones((1, len(follow_up)), dtype=bool)
    return baseline_hazard(follow_up, train, scores * np.ones(train.shape), horizon)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 6), st.booleans(), st.integers(0, 5)), min_size=1))
def test_concordance_equals_counting_every_pair(patients):
    credits = [
        (risk > other_risk) + (risk == other_risk) / 2
        for time, event, risk in patients
        for other_time, other_event, other_risk in patients
        if event and (other_time > time or (other_time == time and not other_event))
    ]
    expected = np.mean(credits) if credits else np.nan
    assert concordance(*zip(*patients, strict=True)) == pytest.approx(expected, nan_ok=True)


def test_a_batch_with_repeated_patients_equals_each_set_alone():
    rng = np.random.default_rng(0)
    follow_up = sort_follow_up(rng.integers(20, size=70), rng.random(70) < 0.4)
    scores, rows = rng.normal(size=70).round(1), np.sort(rng.integers(70, size=(9, 64)))
    alone = [concordance(follow_up.time[r], follow_up.event[r], scores[r]) for r in rows]
    assert_allclose(discrimination.concordances(follow_up, rows, scores[rows]), alone)


def test_rounding_noise_does_not_split_tied_scores():
    assert concordance([1, 2], [1, 1], [0.1 + 0.2, 0.3]) == 0.5
    assert concordance([1, 2], [1, 1], [0.3 + 1e-7, 0.3]) == 1


def test_auc_weights_cases_and_is_undefined_without_a_case_or_a_control():
    follow_up = sort_follow_up([1, 2, 3, 4, 5], [1, 0, 1, 0, 0])
    scores = np.array([9, 0, 1, 0, 2.0])[follow_up.order][None]
    times, weights = np.array([0.5, 1, 3, 5, 9]), discrimination.censoring_weights(follow_up)
    auc = discrimination.time_dependent_auc(follow_up, everyone(follow_up), scores, times, weights)
    # The case at 3 beats one of two controls, and stands for 4/3 patients.
    assert_allclose(auc[0], [np.nan, 1, (1 + 4 / 3 / 2) / (1 + 4 / 3), np.nan, np.nan])


def test_the_baseline_hazard_is_a_step_function():
    follow_up = sort_follow_up([1, 9, 10, 12], [1, 1, 0, 0])
    risks = [hazard_by(follow_up, t).risks(np.zeros((1, 1)))[0, 0] for t in (0.5, 1, 8.9, 9, 13)]
    hazards = np.array([np.nan, 1 / 4, 1 / 4, 1 / 4 + 1 / 3, np.nan])
    assert_allclose(risks, 1 - np.exp(-hazards))


def test_net_benefit_is_zero_without_positives_and_undefined_past_their_follow_up():
    follow_up = sort_follow_up([9, 8, 2, 1], [0, 0, 1, 0])
    risks, thresholds = np.array([[0.1, 0.3, 0.3, 0.6]]), np.array([0.2, 0.5, 0.7])
    found = net_benefit(follow_up, everyone(follow_up), risks, thresholds, 5)[0]
    assert_allclose(found, [0.75 * (0.5 - 0.5 * 0.25), np.nan, 0])
    assert np.isnan(
        net_benefit(follow_up, everyone(follow_up), risks * np.nan, thresholds, 5)
    ).all()


def test_without_censoring_aalen_johansen_is_the_plain_share_even_with_ties():
    rng = np.random.default_rng(0)
    time, cause = rng.integers(1, 9, 200), rng.integers(1, 3, 200)
    follow_up = sort_follow_up(time, cause == 1, cause == 2)
    assert risk_by(follow_up, 5) == pytest.approx(np.mean((time <= 5) & (cause == 1)))
    assert np.isnan(risk_by(follow_up, 8.5))


def test_predicted_and_observed_risks_allow_for_competing_deaths():
    rng = np.random.default_rng(0)
    scores = rng.normal(0, 0.7, 20_000)
    rate = 0.04 * np.exp(scores)
    times = np.stack(
        [rng.exponential(1 / rate), rng.exponential(12.5, 20_000), rng.uniform(0, 40, 20_000)]
    )
    follow_up = sort_follow_up(
        times.min(axis=0), times.argmin(axis=0) == 0, times.argmin(axis=0) == 1
    )
    truth = (rate / (rate + 0.08) * -np.expm1(-15 * (rate + 0.08)))[follow_up.order]
    scores = scores[follow_up.order][None]
    risks = hazard_by(follow_up, 15, scores).risks(scores)
    assert_allclose(risks[0], truth, atol=0.015)
    assert risk_by(follow_up, 15) == pytest.approx(truth.mean(), abs=0.01)
    groups = calibration(follow_up, tally_risks(follow_up, everyone(follow_up), risks), 15, 0)
    assert [group.share for group in groups] == pytest.approx([0.2] * 5, abs=1e-3)
    for group in groups:
        assert group.low < group.observed < group.high < group.low + 0.05
        assert group.observed == pytest.approx(group.predicted, abs=0.025)


@pytest.mark.parametrize(
    ("first_ending", "expected"), [("event", 1), ("competing", 0.8), ("censored", np.nan)]
)
def test_calibration_keeps_a_group_whose_outcomes_all_came_early(first_ending, expected):
    endings = np.array([first_ending, *["event"] * 4, *["censored"] * 5])
    time = [1, 2, 3, 4, 5, *[20] * 5]
    follow_up = sort_follow_up(time, endings == "event", endings == "competing")
    rows, risks = everyone(follow_up), np.where(follow_up.time < 10, 0.9, 0.1)[None]
    best, worst = calibration(follow_up, tally_risks(follow_up, rows, risks), 10, seed=0)
    assert_allclose([best.observed, worst.observed], [0, expected])
    assert np.isnan(worst.low) == (first_ending != "competing")
    assert np.isnan(net_benefit(follow_up, rows, risks, np.array([0.5]), 10)).all()
