import re

import numpy as np
import pytest
from logs import START, build_bandit, build_log, build_outcome
from scipy.special import expit

from banditstream.backtest.reward_model.families import Real, RewardSums
from banditstream.backtest.reward_model.misfit import find_misfit
from banditstream.backtest.reward_model.model import RewardModel
from banditstream.backtest.reward_model.regression import DesignMatrix, Regression
from banditstream.backtest.study import backtest
from banditstream.backtest.study_page import build_backtest_page

RANGE = {"action": {"min": 0, "max": 1}, "missing_reward": "skip"}


def build_outcomes(actions, rewards, **columns):
    rows = zip(actions.tolist(), rewards.astype(float).tolist(), *columns.values(), strict=True)
    return [
        build_outcome(60 * n, action, reward, **dict(zip(columns, values, strict=True)))
        for n, (action, reward, *values) in enumerate(rows)
    ]


def test_a_gaussian_fit_equals_a_dense_solve():
    rng = np.random.default_rng(0)
    design = DesignMatrix(rng.integers(6, size=(300, 3), dtype=np.int32), rng.random((300, 3)), 6)
    dense = design.to_sparse().toarray()
    rewards, ones = dense @ rng.normal(size=6) + rng.normal(size=300), np.ones(300)
    sums = RewardSums(ones, ones, rewards, ones, rewards**2, rewards)
    family = Real(sums)
    regression = Regression(design, sums, family, np.zeros(6, int), np.ones(1))
    prior_precision = regression.precision - dense.T @ dense / family.dispersion
    assert prior_precision == pytest.approx(prior_precision[0, 0] * np.eye(6), abs=0.02)
    targets = (rewards - rewards.mean()) / rewards.std() / family.dispersion
    expected = np.linalg.solve(regression.precision, dense.T @ targets)
    assert regression.mean == pytest.approx(expected, abs=1e-3)
    covariance = np.cov(regression.draw_coefficients(20_000, rng))
    assert covariance @ regression.precision == pytest.approx(np.eye(6), abs=0.05)


@pytest.mark.parametrize("reward_type", ["binary", "count", "positive", "real"])
def test_draws_cover_the_true_means_and_simulate_the_logs_noise(reward_type):
    rng, count = np.random.default_rng(0), 4000
    actions, ages = rng.random((2, count))
    exposures = rng.integers(1, 9, count) * 1.0 if reward_type == "count" else [None] * count
    means = expit(1 - 3 * actions**2 + ages) * (50 * exposures if reward_type == "count" else 1)
    rewards = {
        "binary": lambda: rng.random(count) < means,
        "count": lambda: rng.poisson(means * rng.gamma(10, 0.1, count)),
        "positive": lambda: means * rng.gamma(2, 0.5, count),
        "real": lambda: means + rng.laplace(0, 0.5, count),
    }[reward_type]()
    bandit = build_bandit(**RANGE, reward_type=reward_type, features={"age": {"min": 0, "max": 1}})
    features = [{"age": age} for age in ages.tolist()]
    exposures = np.array(exposures).tolist()
    log = build_log(build_outcomes(actions, rewards, features=features, exposure=exposures), bandit)
    model = RewardModel(log, [], 0)
    [rows] = log.iterate_evaluation_blocks()
    draws = model.predict_rewards(model.build_choices(rows), model.draws)
    assert np.mean(np.abs(draws.mean(axis=0) - means) <= 2 * draws.std(axis=0)) > 0.9
    assert np.median(draws.std(axis=0) / means) < 0.12
    simulated = model.family.draw_rewards(means, rng)
    assert np.std(simulated - means) == pytest.approx(np.std(rewards - means), rel=0.1)
    assert find_misfit(model) is None


def test_intervals_are_wider_where_the_log_has_few_decisions():
    rng = np.random.default_rng(0)
    actions = np.append(rng.uniform(0, 0.3, 2980), rng.uniform(0.3, 1, 20))
    log = build_log(build_outcomes(actions, rng.random(3000) < 0.5), build_bandit(**RANGE))
    model, [rows] = RewardModel(log, [], 0), log.iterate_evaluation_blocks()
    choices = model.build_choices(rows[:3], np.array([0.15, actions.max(), 1.2]))
    dense_sd, sparse_sd, _ = model.predict_rewards(choices, model.draws).std(axis=0)
    assert sparse_sd > 3 * dense_sd
    assert model.find_unsupported(choices).tolist() == [False, False, True]


def test_a_misfit_withholds_the_direct_estimate_and_weights_give_the_verdict():
    """The two regions pay in alternate tenths of the range, which the model cannot follow."""
    rng = np.random.default_rng(0)
    actions, regions = rng.random(6000), rng.integers(2, size=6000)
    rates = 0.1 + 0.4 * ((actions * 10 + regions) % 2 < 1) + 0.4 * actions
    contexts = [{"region": str(region)} for region in regions]
    outcomes = build_outcomes(actions, rng.random(6000) < rates, context=contexts)
    log = build_log(outcomes, build_bandit(**RANGE, levels=["region"]))
    low = build_bandit(action={"min": 0, "max": 0.2}, policy="uniform")
    report = backtest(log, "b", {"low": low}, start=START)
    [result] = report.candidates
    assert result.estimates["direct"].value is None
    assert "misfits the log by action and region" in result.estimates["direct"].doubt
    assert (report.learning, result.headline, result.verdict) == (
        "matched",
        "doubly robust",
        "worse",
    )


def build_sparse_log(peak_height, scale="linear"):
    """About 60 of the 10,000 decisions are within the peak, which is at the action 18."""
    rng = np.random.default_rng(0)
    actions = np.append(rng.uniform(11, 14, 9400), rng.uniform(10, 20, 600))
    rates = 0.6 - 0.05 * (actions - 10) + peak_height * (np.abs(actions - 18) < 0.5)
    outcomes = build_outcomes(actions, rng.random(len(actions)) < rates)
    return build_log(outcomes, build_bandit(action={"min": 10, "max": 20, "scale": scale}))


@pytest.mark.parametrize("scale", ["linear", "log"])
@pytest.mark.parametrize("peak_height", [0, 0.7])
def test_the_model_fits_a_peak_where_the_log_is_sparse(scale, peak_height):
    log = build_sparse_log(peak_height, scale)
    model, [rows] = RewardModel(log, [], 0), log.iterate_evaluation_blocks()
    rates = model.predict_rewards(model.build_choices(rows[:3], np.array([16.5, 18, 19.5])))
    assert rates == pytest.approx([0.275, 0.2 + peak_height, 0.125], abs=0.1)
    assert sum(peak.is_certain for peak in model.peaks) == bool(peak_height)
    assert find_misfit(model) is None


def test_an_uncertain_peak_affects_only_candidates_that_can_take_its_actions():
    limits = {"near": {"min": 17.8, "max": 18.2}, "far": {"min": 15, "max": 16}}
    candidates = {name: build_bandit(action=action) for name, action in limits.items()}
    report = backtest(build_sparse_log(0.25), "b", candidates)
    near, far = report.candidates
    assert (near.verdict, far.verdict) == ("cannot tell", "worse")
    value = near.estimates["direct"].value
    assert value.low < 0.2 and value.high > 0.2 + 0.25
    action = re.search(r"Actions near ([\d.]+)", " ".join(report.notes))[1]
    assert float(action) == pytest.approx(18, abs=0.3)


def test_the_rarest_of_many_contexts_have_no_effect_and_the_report_says_so():
    rng = np.random.default_rng(0)
    contexts = [{"store": str(store)} for store in rng.integers(2000, size=2000)]
    outcomes = build_outcomes(rng.random(2000), rng.random(2000) < 0.5, context=contexts)
    bandit = build_bandit(**RANGE, levels=["store"])
    report = backtest(build_log(outcomes, bandit), "b", {"it": bandit}, learning="frozen")
    assert "the reward model has no effect of `store`" in report.notes[0]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("reward_type", "rewards"),
    [
        ("binary", [1]),
        ("binary", [0] * 20),
        ("count", [0] * 20),
        ("count", [0] * 19 + [1e9]),
        ("positive", [1e-9] * 19 + [1e9]),
        ("real", [0] * 20),
        ("real", [-3e12] * 20),
    ],
)
def test_a_degenerate_log_gives_finite_estimates_and_no_verdict(reward_type, rewards):
    bandit = build_bandit(**RANGE, reward_type=reward_type)
    outcomes = build_outcomes(np.linspace(0, 1, len(rewards)), np.array(rewards))
    report = backtest(build_log(outcomes, bandit), "b", {"it": bandit})
    [result] = report.candidates
    assert result.verdict == "cannot tell"
    gain = result.estimates["direct"].gain
    assert np.isfinite([gain.low, gain.high]).all() if gain else "withheld" in report.notes[0]
    assert build_backtest_page(report).sections[0].parts[0].startswith(f"it: {result.verdict}")
