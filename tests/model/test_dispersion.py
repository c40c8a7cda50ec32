"""Overdispersed counts carry less information than Poisson counts."""

import numpy as np
import pytest
from learning import NOW, build_bandit, build_learner, make_sample, run_maintenance

from banditstream.state.store import Shard

SHOPS = [(f"s{number}",) for number in range(8)]
VARIANTS = {
    "range": {},
    "arms": {"arms": ["a", "b"]},
    "features": {"features": {"x": {"min": 0, "max": 1}}},
}


def simulate_sales(bandit, learner, pack_size, rate=1.0, batch_count=10, size=600, time=NOW):
    """Pack sales are Poisson, so the units' variance is `pack_size` times their mean."""
    rng = np.random.default_rng(0)
    for _ in range(batch_count):
        actions = rng.choice(bandit.arms or np.linspace(0, 1, 50), size).tolist()
        shops = rng.integers(len(SHOPS), size=size)
        units = pack_size * rng.poisson(rate / pack_size, size)
        draws = zip(shops, actions, units, rng.random(size), strict=True)
        samples = [
            make_sample(bandit, SHOPS[shop], action, sold, features={"x": x}, time=time)
            for shop, action, sold, x in draws
        ]
        learner.learn(samples, NOW)
        run_maintenance(learner)


def build_count_learner(pack_size, rate=1.0, shard=None, **settings):
    bandit = build_bandit(levels=["shop"], reward_type="count", **settings)
    learner = build_learner(bandit, shard)
    simulate_sales(bandit, learner, pack_size, rate)
    return bandit, learner


@pytest.mark.parametrize("variant", VARIANTS)
def test_units_sold_in_packs_give_a_calibrated_rate(variant):
    bandit, learner = build_count_learner(50, **VARIANTS[variant])
    curves = [learner.predict(shop, bandit.arms or [0.5], {"x": 0.5}, NOW) for shop in SHOPS]
    mean, sd = np.concatenate(curves, axis=1)
    # About 120 packs sell in all, so the pooled rate has a standard error of 0.09.
    assert mean.mean() == pytest.approx(1, abs=0.2)
    assert (sd < 0.4).all()
    assert (np.abs(mean - 1) < 2.5 * sd).all()


def get_variance_ratio(learner, rate):
    """The learned variance of a count with this mean, over Poisson's."""
    linear, quadratic = learner.state.model.get_likelihood().dispersion
    return linear + quadratic * rate


@pytest.mark.parametrize(("pack_size", "rate"), [(1, 0.02), (1, 1), (1, 200), (6, 1), (12, 300)])
def test_the_dispersion_is_estimated(pack_size, rate):
    _, learner = build_count_learner(pack_size, rate)
    assert get_variance_ratio(learner, rate) == pytest.approx(
        pack_size, rel=0.2 if pack_size > 1 else 0.08
    )


def test_quadratic_dispersion_is_distinguished_from_linear():
    bandit, rng = build_bandit(levels=["shop"], reward_type="count"), np.random.default_rng(0)
    learner, means = build_learner(bandit), np.geomspace(2, 2000, len(SHOPS))
    shops = rng.integers(len(SHOPS), size=4000)
    sales = rng.poisson(means[shops] * rng.gamma(8, 1 / 8, 4000))
    rows = zip(shops, rng.random(4000).tolist(), sales, strict=True)
    learner.learn(
        [make_sample(bandit, SHOPS[shop], action, units) for shop, action, units in rows], NOW
    )
    run_maintenance(learner)
    assert learner.state.model.get_likelihood().dispersion == pytest.approx((1, 1 / 8), rel=0.15)


def test_the_dispersion_survives_a_restart():
    shard = Shard()
    bandit, learner = build_count_learner(12, shard=shard)
    factors = [get_variance_ratio(model, 1) for model in (learner, build_learner(bandit, shard))]
    assert factors[1] == pytest.approx(factors[0], rel=0.06)


def test_decayed_history_adds_no_dispersion():
    bandit, learner = build_count_learner(1, half_life="1d")
    simulate_sales(bandit, learner, 1, rate=30, time=NOW - 40 * 86_400)
    assert get_variance_ratio(learner, 1) < 1.08


def test_one_outlier_adds_no_dispersion():
    bandit, learner = build_count_learner(1, rate=2)
    before = learner.predict(SHOPS[1], [0.5], None, NOW).sd
    learner.learn(
        [make_sample(bandit, SHOPS[0], 0.5, 3000)] + [make_sample(bandit, SHOPS[2], 0.5, 2)] * 3,
        NOW,
    )
    simulate_sales(bandit, learner, 1, rate=2, batch_count=1)
    assert learner.predict(SHOPS[1], [0.5], None, NOW).sd < 2.5 * before


def test_large_exposures_with_features_are_no_dispersion():
    bandit = build_bandit(levels=["shop"], reward_type="count", **VARIANTS["features"])
    learner, rng = build_learner(bandit), np.random.default_rng(0)
    draws = zip(SHOPS * 25, rng.random((200, 2)).tolist(), rng.poisson(1000, 200), strict=True)
    samples = [
        make_sample(bandit, s, a, n, features={"x": x}, exposure=1e6) for s, (a, x), n in draws
    ]
    learner.learn(samples, NOW)
    run_maintenance(learner)
    assert get_variance_ratio(learner, 1000) < 1.5
