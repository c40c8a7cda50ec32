from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

from banditstream.simulation import SCENARIOS, Environment, Episode, RequestBatch, Scenario
from banditstream.simulation.action_space import Array
from banditstream.simulation.baselines import BASELINES
from banditstream.simulation.engine_agent import EngineAgent
from banditstream.simulation.environment import DAY
from banditstream.simulation.episode import START
from banditstream.simulation.shocks import Shocks, SpecialDays

GROCERY = SCENARIOS["grocery"]
MONDAY = 19_723  # 2024-01-01
NO_FEATURES = np.empty(0)


def draw_batch(environment: Environment, count: int, day: int | None = None) -> RequestBatch:
    return environment.draw_batch(count, np.random.default_rng(0), day=day)


def draw_demand_factors(shocks: Shocks, day_count: int, group_count: int = 1) -> Array:
    days = range(MONDAY, MONDAY + day_count)
    return np.array([shocks.draw(0, day, (group_count, 1))[0] for day in days])


def draw_rewards(scenario: Scenario, count: int = 100_000) -> tuple[Array, Array]:
    """The reported and the expected rewards of the lowest action."""
    environment = Environment(scenario, 0)
    batch, actions = draw_batch(environment, count), np.full(count, environment.actions[0])
    return environment.draw_rewards(batch, actions), environment.compute_expected_rewards(
        batch, actions
    )


def test_stores_share_their_brands_shock() -> None:
    environment = Environment(GROCERY, 0)
    batch = draw_batch(environment, 500, MONDAY)
    brands = [environment.get_context(environment.leaves[leaf])["brand"] for leaf in batch.leaves]
    pairs = set(zip(brands, batch.demand_factors, strict=True))
    assert len(pairs) == len(set(batch.demand_factors)) == 5


def test_shocks_have_the_configured_covariance() -> None:
    shocks = Shocks(global_sd=0.2, group_sd=0.4, duration_days=2)
    log_factors = np.log(draw_demand_factors(shocks, 4_000, group_count=2))
    assert np.cov(log_factors.T) == pytest.approx(np.array([[0.2, 0.04], [0.04, 0.2]]), abs=0.02)
    assert np.corrcoef(log_factors[1:, 0], log_factors[:-1, 0])[0, 1] == pytest.approx(
        0.5, abs=0.05
    )


def test_weekday_factors_start_on_monday_and_have_a_geometric_mean_of_1() -> None:
    factors = draw_demand_factors(Shocks(weekday_factors=(1, 1, 1, 1, 1, 128, 1)), 14)
    assert factors.ravel() == pytest.approx(2 * [0.5, 0.5, 0.5, 0.5, 0.5, 64, 0.5])


def test_special_days_recur_and_then_demand_returns() -> None:
    holidays = SpecialDays(factor=2, interval_days=10, duration_days=3)
    factors = draw_demand_factors(Shocks(special_days=(holidays,)), 20).ravel().tolist()
    assert factors[:10] == factors[10:]
    assert sorted(factors[:10]) == [1] * 7 + [2] * 3


def test_the_rounds_of_one_day_share_a_shock() -> None:
    episode = Episode(Environment(SCENARIOS["campaign"], 0), 0)
    factors_by_day = defaultdict(set)
    for index, batch in enumerate(episode.rounds):
        factors_by_day[(START + index * episode.round_seconds) // DAY].update(batch.demand_factors)
    assert {len(factors) for factors in factors_by_day.values()} == {1}
    assert len(set().union(*factors_by_day.values())) == len(factors_by_day) < len(episode.rounds)


@pytest.mark.parametrize(("name", "link"), [("grocery", np.log), ("pricing", special.logit)])
def test_a_shock_moves_the_expected_rewards_and_not_the_true_curve(
    name: str, link: np.ufunc
) -> None:
    environment = Environment(replace(SCENARIOS[name], shocks=Shocks(global_sd=1)), 0)
    batch, actions = draw_batch(environment, 1, MONDAY), environment.actions[10:11]
    ordinary = environment.compute_true_curve(
        environment.leaves[batch.leaves[0]], actions, NO_FEATURES, 0
    )
    shift = link(environment.compute_expected_rewards(batch, actions)) - link(ordinary)
    assert shift == pytest.approx(np.log(batch.demand_factors))
    assert abs(shift[0]) > 0.01


def test_the_best_payoff_depends_on_the_days_shocks() -> None:
    environment = Environment(SCENARIOS["web-shop"], 0)
    batch = draw_batch(environment, 200, MONDAY)
    payoffs = np.array(
        [environment.compute_expected_payoffs(batch, np.full(200, a)) for a in environment.actions]
    )
    assert environment.compute_best_payoffs(batch) == pytest.approx(payoffs.max(axis=0))


def test_latent_shocks_change_the_ranking_of_arms() -> None:
    environment = Environment(replace(SCENARIOS["campaign"], shocks=Shocks(latent_sd=2)), 0)
    rates = [
        environment.compute_expected_rewards(draw_batch(environment, 6, day), environment.actions)
        for day in range(9)
    ]
    assert len(set(np.argmax(rates, axis=1))) > 1


@pytest.mark.parametrize("interaction_sd", [0.0, 0.3])
def test_crossed_effects_add_up_except_for_the_interaction(interaction_sd: float) -> None:
    environment = Environment(replace(SCENARIOS["checkout"], interaction_sd=interaction_sd), 0)
    curves = [
        environment.compute_true_curve(leaf, environment.actions, NO_FEATURES, 0)
        for leaf in environment.leaves
    ]
    table = np.log(curves)[:, 0].reshape(6, 3)  # country by device
    table -= table.mean()
    countries, devices = table.mean(axis=1, keepdims=True), table.mean(axis=0)
    assert min(countries.std(), devices.std()) > 0.02
    assert ((table - countries - devices).std() > 1e-9) == (interaction_sd > 0)


def test_a_leaf_descends_from_every_hierarchy_and_its_interaction() -> None:
    environment = Environment(SCENARIOS["web-shop"], 0)
    assert [
        environment.get_context(environment.nodes[node]) for node in environment.lineage[-1]
    ] == [
        {},
        {"category": "category-2"},
        {"category": "category-2", "product": "product-3"},
        {"country": "country-3"},
        {"category": "category-2", "product": "product-3", "country": "country-3"},
    ]


def test_counts_are_overdispersed_at_realistic_volumes() -> None:
    rewards, means = draw_rewards(GROCERY)
    assert np.median(means) > 50
    assert np.log(rewards / means).std() == pytest.approx(0.34, abs=0.02)


@pytest.mark.parametrize("name", ["checkout", "dosing"])
def test_heavy_tails_keep_the_mean_and_raise_the_kurtosis(name: str) -> None:
    kurtoses = []
    for has_heavy_tails in (False, True):
        scenario = replace(SCENARIOS[name], has_heavy_tails=has_heavy_tails, error_rate=0)
        rewards, means = draw_rewards(scenario)
        assert rewards.mean() == pytest.approx(means.mean(), rel=0.01)
        kurtoses.append(stats.kurtosis(rewards - means))
    assert kurtoses[1] > 3 * kurtoses[0]


def test_reporting_errors_change_only_the_reported_rewards() -> None:
    correct, means = draw_rewards(replace(SCENARIOS["checkout"], error_rate=0))
    reported, means_with_errors = draw_rewards(replace(SCENARIOS["checkout"], error_rate=0.01))
    assert set((reported / correct).round(6)) == {1, 10, 100}
    assert np.mean(reported != correct) == pytest.approx(0.01, rel=0.1)
    assert np.array_equal(means, means_with_errors)


def test_the_history_has_one_price_per_brand_and_week() -> None:
    episode = Episode(Environment(GROCERY, 0), 0)
    brands = episode.environment.graph.get_ancestors("brand")
    for batch, prices, _ in episode.history:
        assert len(set(zip(brands[batch.leaves], prices, strict=True))) <= 5
    _, prices, times = zip(*episode.history, strict=True)
    assert times == tuple(START + 7 * DAY * np.arange(-26, 0))
    assert np.min(prices) < 0.8
    assert np.max(prices) == np.median(prices) == pytest.approx(1.1)


def test_the_engine_observes_the_history_with_its_crossed_names() -> None:
    episode = Episode(Environment(replace(GROCERY, decisions=10, rounds=1, days=7), 0), 0)
    agent = EngineAgent(episode)
    episode.run_agent(agent)
    outcomes = agent.engine.advance(START)
    expected = [
        episode.environment.draw_rewards(batch, prices) for batch, prices, _ in episode.history
    ]
    assert [outcome.reward for outcome in outcomes] == np.concatenate(expected).tolist()
    assert {frozenset(outcome.context) for outcome in outcomes} == {frozenset({"store", "brand"})}


@pytest.mark.parametrize("name", ["no-pooling", "full-pooling", "fourier", "exact-gp"])
def test_a_baseline_uses_the_history_of_a_crossed_environment(name: str) -> None:
    scenario = replace(GROCERY, child_counts=(2, 2), decisions=12, rounds=1, days=7)

    def measure_regret(history):
        environments = (Environment(replace(scenario, history=history), seed) for seed in range(3))
        episodes = (Episode(environment, 0) for environment in environments)
        return np.mean([e.run_agent(BASELINES[name](e)).loss_fraction for e in episodes])

    assert measure_regret(scenario.history) < measure_regret(None)
