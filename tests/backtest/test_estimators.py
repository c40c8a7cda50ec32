import numpy as np
import polars as pl
import pytest
from logs import (
    SCENARIOS,
    count_open_bandit_actions,
    estimate_open_bandit_target,
    estimate_open_bandit_value,
)

from banditstream.backtest.estimators import estimates
from banditstream.backtest.tally import Scores, Tally

WEIGHTED_ESTIMATORS = ("doubly robust", "self-normalised", "inverse propensity", "rejection replay")


def estimate_from_table(*table, **options):
    return estimates(Tally().add(Scores.from_table(*table, **options)))


def test_a_skewed_logging_policy_does_not_bias_a_uniform_target():
    actions = np.repeat([0, 1], [9000, 1000])
    results = estimate_from_table(
        np.full((10_000, 2), 0.5), actions, np.where(actions, 0.1, 0.9), 1 - actions
    )
    for name in WEIGHTED_ESTIMATORS[:3]:
        assert results[name].value.mean == pytest.approx(0.5)
    assert results["rejection replay"].value.mean == pytest.approx(0.5, abs=0.03)
    assert {results[name].verdict for name in WEIGHTED_ESTIMATORS} == {"worse"}
    assert results["doubly robust"].largest_weight == 5


def test_the_estimators_equal_their_formulas_for_any_batching():
    rng = np.random.default_rng(0)
    target, model = rng.dirichlet([1, 1, 1], 500), rng.normal(size=(500, 3))
    actions, payoffs = rng.integers(3, size=500), rng.normal(4, 4, 500)
    scores, tally = Scores.from_table(target, actions, [1 / 3] * 500, payoffs, model), Tally()
    for rows in np.array_split(np.arange(500), 7):
        tally.add(scores.select(rows))
    weights = 3 * target[range(500), actions]
    direct = (target * model).sum(axis=1)
    first_max = weights[:72].max()
    threshold = first_max * 2 ** (np.ceil(16 * np.log2(weights.max() / first_max)) / 16)
    is_accepted = weights / scores.uniform_sample >= threshold
    assert {name: e.value.mean for name, e in estimates(tally).items()} == pytest.approx(
        {
            "inverse propensity": np.mean(weights * payoffs),
            "self-normalised": np.average(payoffs, weights=weights),
            "direct": direct.mean(),
            "doubly robust": np.mean(direct + weights * (payoffs - model[range(500), actions])),
            "rejection replay": payoffs[is_accepted].mean(),
        }
    )


def test_an_action_that_the_log_never_took_has_no_support():
    actions = np.arange(4000) % 2
    results = estimate_from_table(
        np.tile([0.25, 0.25, 0.5], (4000, 1)), actions, [0.5] * 4000, actions
    )
    for name in WEIGHTED_ESTIMATORS:
        assert results[name].unsupported == pytest.approx(0.5)
        assert "no support for 50%" in results[name].doubt
        assert results[name].value.low <= 0.25 and results[name].value.high >= 0.75


def test_a_target_that_never_agrees_with_the_log_has_no_support():
    results = estimate_from_table([[0, 1]] * 100, [0] * 100, [1] * 100, [1] * 100)
    assert all("no support for 100%" in results[name].doubt for name in WEIGHTED_ESTIMATORS)


def test_wrong_propensities_are_detected():
    actions = np.arange(4000) % 2
    results = estimate_from_table(np.full((4000, 2), 0.5), actions, [0.25] * 4000, actions)
    assert "propensities are wrong" in results["doubly robust"].doubt


def test_without_propensities_only_the_direct_estimate_is_given():
    tally = Tally().add(Scores.from_table([[0, 1]] * 9, [0] * 9, [np.inf] * 9, [1] * 9, [1, 2]))
    results = estimates(tally, has_propensities=False)
    assert results["direct"].value.mean == 2
    assert results["direct"].verdict == "cannot tell"
    assert all(
        results[n].value is None and "no propensities" in results[n].doubt
        for n in WEIGHTED_ESTIMATORS
    )


@pytest.mark.parametrize("name", SCENARIOS)
def test_intervals_without_a_warning_cover_the_true_value(name):
    scenario = SCENARIOS[name]
    runs = [estimates(Tally().add(scenario.draw_scores(seed))) for seed in range(200)]
    for estimator in WEIGHTED_ESTIMATORS:
        reliable = [run[estimator] for run in runs if not run[estimator].doubt]
        assert reliable or scenario.verdict == "cannot tell", estimator
        covered_count = sum(e.value.low <= scenario.truth <= e.value.high for e in reliable)
        assert covered_count >= 0.9 * len(reliable)
        verdicts = [run[estimator].verdict for run in runs]
        if scenario.verdict:
            assert verdicts.count(scenario.verdict) >= 190, estimator


def test_a_normal_interval_undercovers_on_the_converged_log():
    scenario = SCENARIOS["converged, another arm"]
    covered_count = 0
    for seed in range(200):
        scores = scenario.draw_scores(seed)
        terms = scores.weight * scores.payoff
        covered_count += (
            abs(terms.mean() - scenario.truth) <= 1.96 * terms.std() / len(terms) ** 0.5
        )
    assert covered_count < 100


def test_open_bandit_value_of_thompson_sampling(shared_data):
    log = pl.read_csv(shared_data / "obd_random_men.csv.gz")
    target = estimate_open_bandit_target(shared_data)[log["position"].to_numpy() - 1]
    results = estimate_from_table(target, log["item_id"], log["propensity_score"], log["click"])
    assert results["inverse propensity"].value.mean == pytest.approx(0.00453, abs=2e-5)


def test_open_bandit_effective_sample_size(shared_data):
    log = pl.read_csv(shared_data / "obd_bts_men.csv.gz")
    uniform = np.full((log.height, 34), 1 / 34)
    results = estimate_from_table(uniform, log["item_id"], log["propensity_score"], log["click"])
    assert round(results["inverse propensity"].effective_size) == 656


@pytest.mark.parametrize(("logger", "target"), [("random", "bts"), ("bts", "random")])
def test_open_bandit_direct_estimate_covers_the_other_policys_click_rate(
    shared_data, logger, target
):
    log, other = (pl.read_csv(shared_data / f"obd_{name}_men.csv.gz") for name in (logger, target))
    value = estimate_open_bandit_value(log, count_open_bandit_actions(other))
    assert value.low <= other["click"].mean() <= value.high < 2 * value.mean
