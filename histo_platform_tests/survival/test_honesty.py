"""Noise must not look like a finding."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.simulated_cohorts import simulate
from histo_platform.settings.survival import SurvivalSettings
from histo_platform.survival import fit_cox
from histo_platform.survival.analysis import analyse
from histo_platform.survival.design import Cohort
from histo_platform.survival.follow_up import sort_follow_up
from histo_platform.survival.permutation import permutation_p_value
from histo_platform.survival.resampling import Comparison, fit_models, resample, training_rows


def comparison(seed, splits=20, **options):
    cohort = simulate(seed, **{"patients": 200, "hazard": 0.005, **options})
    clinical = cohort.clinical
    follow_up = sort_follow_up(clinical["time_years"], clinical["event"])
    gleason = 10 * clinical["gleason_primary"] + clinical["gleason_secondary"]
    columns = [clinical["psa"]] if options.get("by_psa") else gleason == np.c_[[34, 43, 44, 45]]
    baseline = np.array(columns, dtype=float)[:, follow_up.order]
    features = cohort.shares[follow_up.order].T
    return Comparison(follow_up, baseline, features, SurvivalSettings(splits=splits))


def whole(case):
    return fit_models(case, np.ones((1, len(case.follow_up)), dtype=bool))


def p_value(case):
    follow_up = case.follow_up
    scores = fit_cox(case.baseline.T, follow_up.time, follow_up.event).scores(case.baseline.T)
    return permutation_p_value(case.baseline, case.features, follow_up, scores, 99, 0)


def test_splits_are_stratified_and_seeded():
    event = np.arange(100) < 12
    train = training_rows(event, range(50), 0.25, seed=0)
    assert (train.sum(axis=1) == 75).all() and (train[:, event].sum(axis=1) == 9).all()
    assert len(np.unique(train, axis=0)) == 50
    assert_array_equal(train[7], training_rows(event, range(7, 8), 0.25, seed=0)[0])
    assert (train != training_rows(event, range(50), 0.25, seed=1)).any()


def test_nothing_about_held_out_patients_reaches_the_selection_or_the_fit():
    case = comparison(0)
    follow_up = case.follow_up
    train = training_rows(follow_up.event, range(1), 0.25, 0)
    rows = train[0]
    alone = replace(
        case,
        follow_up=sort_follow_up(follow_up.time[rows], follow_up.event[rows]),
        baseline=case.baseline[:, rows],
        features=case.features[:, rows],
    )
    found, expected = fit_models(case, train, whole(case).ridge), whole(alone)
    assert_array_equal(found.chosen, expected.chosen)
    assert_allclose(found.scores[:, :, rows], expected.scores, atol=1e-5)


def test_noise_gains_nothing_though_selecting_on_the_whole_cohort_would():
    honest, leaky = [], []
    for seed in range(12):
        case = comparison(seed)
        fitted = whole(case)
        for gains, variant in ((honest, case), (leaky, replace(case, fixed=fitted.chosen[0]))):
            concordance = resample(variant, fitted)[0].concordance.mean(axis=0)
            gains.append(concordance[1] - concordance[0])
    assert np.mean(honest) < 0 < np.mean(leaky)


@pytest.mark.parametrize("options", [{}, {"shows_grade": 2}, {"shows_grade": 2, "by_psa": True}])
def test_p_values_are_uniform_when_fractions_only_echo_the_baseline(options):
    found = np.array([p_value(comparison(seed, **options)) for seed in range(120)])
    assert (found <= 0.05).mean() <= 0.1
    assert 0.42 < found.mean() < 0.58


def test_a_real_signal_is_found():
    assert all(p_value(comparison(seed, signal=1.2)) <= 0.05 for seed in range(5))


def test_features_that_the_baseline_determines_have_p_one():
    case = comparison(0)
    assert p_value(replace(case, features=case.baseline * 0.3)) == 1


def test_groups_cut_from_a_fitted_score_get_no_log_rank_test():
    rng, ids = np.random.default_rng(0), [f"p{number}" for number in range(60)]
    outcomes = {patient: (rng.exponential(8), rng.random() < 0.5, False) for patient in ids}
    cohort = Cohort(ids, outcomes, list("abc"), {p: rng.dirichlet(np.ones(3)) for p in ids})
    settings = SurvivalSettings(splits=10, permutations=100, clusters=1)

    def log_rank(name, covariates):
        (summary,) = analyse(name, covariates, cohort, settings).rows["survival_summary"]
        return summary["log_rank_p_value"]

    age, psa = ({patient: rng.normal() for patient in ids} for _ in range(2))
    assert np.isnan(log_rank("own", {"age": age, "psa": psa}))
    assert 0 < log_rank("own", {"age": age}) < 1
    assert 0 < log_rank("grade_group", {"grade": {p: str(rng.integers(1, 6)) for p in ids}}) < 1
