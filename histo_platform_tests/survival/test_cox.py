import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from histo_platform.survival import fit_cox
from histo_platform.survival.cox import NoOptimumError, Penalty, solve, standardise
from histo_platform.survival.follow_up import sort_follow_up
from histo_platform.survival.likelihood import Likelihood
from histo_platform.survival.score_tests import adjusted_scores, proportional_hazards


def cohort(seed, size=120, columns=4, concentration=0.3):
    """Skewed fractions, and times with many ties."""
    rng = np.random.default_rng(seed)
    x = rng.dirichlet(np.full(columns + 1, concentration), size)[:, :columns]
    time = np.ceil(rng.exponential(8 * np.exp(-2 * x[:, 0])))
    event = rng.random(size) < 0.5
    event[0] = True
    return x, time, event


def efron(x, time, event, beta):
    """The definition, one time after another."""
    scores, total = x @ beta, 0
    for moment in np.unique(time[event]):
        tied = event & (time == moment)
        at_risk, gone = np.exp(scores[time >= moment]).sum(), np.exp(scores[tied]).sum()
        shares = np.arange(tied.sum()) / tied.sum()
        total += scores[tied].sum() - np.log(at_risk - shares * gone).sum()
    return total


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    seed=st.integers(0, 10**6),
    size=st.integers(8, 80),
    columns=st.integers(1, 10),
    concentration=st.sampled_from([0.05, 0.3, 3]),
    penalizer=st.sampled_from([0.001, 0.03, 0.3]),
    l1_ratio=st.sampled_from([0, 0.5, 0.9]),
)
def test_no_nearby_point_beats_the_fit(seed, size, columns, concentration, penalizer, l1_ratio):
    x, time, event = cohort(seed, size, columns, concentration)
    fit = fit_cox(x, time, event, penalizer, l1_ratio)
    standard = (x - x.mean(axis=0)) / x.std(axis=0, ddof=1)

    def objective(beta):
        cost = l1_ratio * np.abs(beta) + (1 - l1_ratio) * beta**2 / 2
        return efron(standard, time, event, beta) - size * penalizer * cost.sum()

    best = fit.coefficients * x.std(axis=0, ddof=1)
    nudges = 1e-5 * np.concatenate([np.eye(columns), -np.eye(columns)])
    assert max(objective(best + nudge) for nudge in nudges) <= objective(best) + 1e-12


def test_a_batch_of_splits_equals_fitting_each_on_its_own_rows():
    x, time, event = cohort(1)
    follow_up = sort_follow_up(time, event)
    x, train = x[follow_up.order], np.random.default_rng(0).random((12, len(x))) < 0.75
    standard, _, deviations = standardise(x.T, train)
    batch = solve(standard, follow_up, train, Penalty.elastic_net(0.001, 0.5, 4))
    for rows, beta, sd in zip(train, batch, deviations, strict=True):
        alone = fit_cox(x[rows], follow_up.time[rows], follow_up.event[rows])
        assert_allclose(beta, alone.coefficients * sd, atol=1e-6)


def test_a_group_absent_from_a_split_gets_coefficient_zero():
    x, time, event = cohort(2)
    follow_up = sort_follow_up(time, event)
    rare = np.arange(len(x)) == 50
    train = np.stack([~rare, np.ones_like(rare)])
    standard = standardise(np.stack([x[follow_up.order, 0], rare, np.full(len(x), 0.1)]), train)[0]
    beta = solve(standard, follow_up, train, Penalty.elastic_net(0.001, 0, 3), np.ones(3))
    assert beta[0, 1] == 0 != beta[1, 1]
    assert not beta[:, 2].any()


def test_coefficients_are_per_unit_of_each_column():
    x, time, event = cohort(3)
    units = np.array([1e-6, 1, 100, 1e6])
    scaled = fit_cox(x * units + units, time, event).coefficients
    assert_allclose(scaled * units, fit_cox(x, time, event).coefficients, atol=1e-6)


def test_perfect_separation_is_finite_with_a_penalty_and_an_error_without():
    time = np.arange(1.0, 31)
    early = time <= 10
    assert 3 < fit_cox(early, time, early).coefficients[0] < 15
    with pytest.raises(NoOptimumError, match="penalizer"):
        fit_cox(early, time, early, penalizer=0)


@pytest.mark.parametrize(
    ("x", "time", "event", "message"),
    [
        ([1, 2], [1, 2], [1, 2], "event must be"),
        ([1, 2], [1, 2], [0, 0], "without an event"),
        ([1, 2], [-1, 2], [1, 0], "not negative"),
        ([1, np.nan], [1, 2], [1, 0], "missing"),
        ([1, 2, 3], [1, 2], [1, 0], "shape"),
    ],
)
def test_bad_input_is_refused(x, time, event, message):
    with pytest.raises(ValueError, match=message):
        fit_cox(x, time, event)


def test_a_feature_is_scored_only_for_what_the_baseline_does_not_hold():
    rng = np.random.default_rng(0)
    grade, hidden, noise = rng.normal(size=(3, 600))
    follow_up = sort_follow_up(rng.exponential(np.exp(-grade - 0.3 * hidden)), np.ones(600))
    everyone = np.ones((1, 600), dtype=bool)
    columns = np.stack([grade, grade + 0.1 * noise, hidden, 2 * grade])[:, follow_up.order]
    x = standardise(columns, everyone)[0]
    beta = solve(x[:, :1], follow_up, everyone, Penalty.elastic_net(0.001, 0.5, 1))
    likelihood = Likelihood(follow_up, everyone, beta * x[:, 0])
    echo, informative, copy = adjusted_scores(likelihood.gradient(x), likelihood.information(x), 1)[
        0
    ]
    assert abs(echo) < 2.5 and informative > 4 and copy == 0


def drift_p_values(seed, fading):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(2, 200))
    time = rng.exponential(np.exp(-0.5 * x[0] - x[1]))
    if fading:
        time = np.where(time < 0.3, time, 0.3 + rng.exponential(np.exp(-0.5 * x[0])))
    follow_up = sort_follow_up(time, rng.random(200) < 0.8)
    x = x[:, follow_up.order]
    scores = fit_cox(x.T, follow_up.time, follow_up.event).scores(x.T)
    each, overall = proportional_hazards(x, follow_up, scores)
    return [*each, overall]


def test_the_proportional_hazards_test_finds_a_fading_effect_and_keeps_its_level():
    steady = np.array([drift_p_values(seed, False) for seed in range(200)]) < 0.05
    assert ((steady.mean(axis=0) > 0.015) & (steady.mean(axis=0) < 0.09)).all()
    fading = (np.array([drift_p_values(seed, True) for seed in range(20)]) < 0.05).mean(axis=0)
    assert fading[0] < 0.3 and fading[1] > 0.9 and fading[2] > 0.9
