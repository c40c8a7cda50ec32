"""Noise that is not independent: shared shocks and abnormal days."""

import numpy as np
import pytest
from learning import NOW, build_bandit, build_learner, make_constraints, make_sample
from scipy.special import expit, ndtr

from banditstream.model.periods import PERIOD_SECONDS

WEEK = 7 * PERIOD_SECONDS
PRICES = {"min": 1, "max": 5}


def compute_demand(brand_levels, prices):
    return np.exp(np.add.outer(brand_levels, -2 * np.log(np.divide(prices, 3))))


def learn_chain_sales(bandit, seed, week_count, shock_sd=0.6):
    """6 brands x 40 stores. Each brand has one price a week, and a shock that its stores share."""
    rng, learner = np.random.default_rng(seed), build_learner(bandit)
    brand_levels, store_levels = rng.normal(4, 0.4, 6), rng.normal(0, 0.2, 40)
    for week in range(week_count):
        now, samples = NOW + week * WEEK, []
        for brand, level in enumerate(brand_levels):
            price, shock = rng.uniform(2.2, 3.6), rng.normal(0, shock_sd)
            sales = rng.poisson(compute_demand(level + shock + store_levels, price))
            for store, units in enumerate(sales.clip(1)):
                context = split_context(bandit, brand, store)
                samples.append(
                    make_sample(bandit, context[0], price, units, time=now, crossed=context[1])
                )
        learner.learn(samples, now)
        learner.catch_up(now)
        yield learner, now, brand_levels + store_levels[0]


def split_context(bandit, brand, store):
    return ((str(store),), ((str(brand),),)) if bandit.crossed else ((str(brand), str(store)), ())


def predict_brands(bandit, learner, prices, now):
    """Means and sds (brands, prices) of the first store."""
    contexts = [split_context(bandit, brand, 0) for brand in range(6)]
    curves = [learner.predict(path, prices, {}, now, crossed) for path, crossed in contexts]
    return np.array(curves).transpose(1, 0, 2)


@pytest.mark.parametrize(
    "hierarchies",
    [{"levels": ["brand", "store"]}, {"levels": ["store"], "crossed": [["brand"]]}],
    ids=["nested", "crossed"],
)
def test_chain_wide_prices_with_shared_shocks_give_calibrated_curves(hierarchies):
    bandit = build_bandit(
        action=PRICES, reward_type="count", payoff="margin", half_life="365d", **hierarchies
    )
    prices, covered = np.linspace(1.5, 4.5, 7), []
    for seed in range(10):
        for week, (learner, now, levels) in enumerate(learn_chain_sales(bandit, seed, 16)):
            means, sds = predict_brands(bandit, learner, prices, now)
            assert means.max() < 20_000
            if week in (4, 15):
                covered.append(np.abs(means - compute_demand(levels, prices)) < 1.645 * sds)
        assert (np.diff(means[:, 1:5]) < 0).mean() > 0.9
    assert np.mean(covered) > 0.75  # 4 of the 7 prices lie outside those that were tried


def test_intervals_widen_and_exploration_steps_outside_the_prices_that_were_tried():
    settings = {"levels": ["brand", "store"], "payoff": "margin", "half_life": "365d"}
    bandit = build_bandit(action={"min": 1, "max": 8}, reward_type="positive", **settings)
    *_, (learner, now, _) = learn_chain_sales(bandit, 0, 30, shock_sd=0.4)
    means, sds = predict_brands(bandit, learner, [3.0, 7.5], now)
    assert (sds[:, 1] / means[:, 1] > 2 * sds[:, 0] / means[:, 0]).all()

    inspection = learner.inspect(("0", "0"), {}, 3.0, now)
    assert inspection.tried == pytest.approx((2.2, 3.6), abs=0.25)
    assert max(inspection.probability_best) < 0.7
    # At this cost the best price is 6.
    actions, _ = learner.choose([make_constraints(bandit, ("0", "0"), cost=3.0)] * 200, now)
    assert inspection.tried[1] < np.median(actions) <= max(actions) < inspection.tried[1] + 0.8
    assert inspection.best_action < inspection.tried[1] + 0.8
    [above_cost], _ = learner.choose([make_constraints(bandit, ("0", "0"), cost=7.0)], now)
    assert above_cost >= 7


def simulate_losses(seed, reported_fraction):
    """The margin lost on each of 28 days. On day 15, `reported_fraction` of the sales arrive."""
    action = {"min": 5, "max": 30, "step": 0.5}
    bandit = build_bandit(
        levels=["store"], action=action, reward_type="binary", payoff="margin", half_life="30d"
    )
    rng, learner = np.random.default_rng(seed), build_learner(bandit, seed=seed)
    medians, grid = 17 * np.exp(rng.normal(0, 0.1, 8)), np.array(bandit.action.grid)

    def compute_rates(stores, prices):
        return expit(1) * ndtr(np.log(medians[stores] / prices) / 0.3)

    constraints = [make_constraints(bandit, (str(store),), cost=5.0) for store in range(8)]
    best_margins = np.array([((grid - 5) * compute_rates(store, grid)).max() for store in range(8)])
    losses = []
    for day in range(28):
        now, stores = NOW + day * PERIOD_SECONDS, rng.integers(8, size=600)
        prices = np.array(learner.choose([constraints[store] for store in stores], now)[0])
        rates = compute_rates(stores, prices)
        losses.append(1 - ((prices - 5) * rates).sum() / best_margins[stores].sum())
        sales = rng.random(600) < rates * (reported_fraction if day == 14 else 1)
        rows = zip(stores, prices.tolist(), sales, strict=True)
        learner.learn([make_sample(bandit, (str(s),), p, y, time=now) for s, p, y in rows], now)
        learner.catch_up(now)
    return losses


@pytest.fixture(scope="module")
def baseline_losses():
    return np.mean([simulate_losses(seed, 1.0) for seed in range(4)], axis=0)


@pytest.mark.parametrize("reported_fraction", [0.2, 0.02])
def test_one_abnormal_day_costs_under_a_point_of_margin(reported_fraction, baseline_losses):
    losses = np.mean([simulate_losses(seed, reported_fraction) for seed in range(4)], axis=0)
    assert (losses - baseline_losses)[15:].max() < 0.01
