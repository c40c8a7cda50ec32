"""The learner's contract with the engine."""

import msgspec
import numpy as np
import pytest
from learning import (
    NOW,
    build_bandit,
    build_learner,
    make_constraints,
    make_sample,
    predict_expected_rewards,
)

from banditstream.engine.fingerprint import compute_schema_fingerprint
from banditstream.state.maintenance import ModelMaintenance
from banditstream.state.store import MemoryStore, Shard
from banditstream_schemas import ConfigError
from banditstream_schemas.inspection import Inspection

PRICES = {"min": 5, "max": 30}


@pytest.mark.parametrize(
    "range_settings",
    [{}, {"scale": "log"}, {"step": 0.5}, {"step": 0.01}, {"step": 0.01, "scale": "log"}],
)
def test_mixed_limits_are_kept_and_propensities_can_be_looked_up(range_settings):
    action = PRICES | range_settings | {"relative": True}
    bandit = build_bandit(action=action, reward_type="binary", payoff="margin", explore_share=0.5)
    limits = [
        {},
        {"min": 11.0, "max": 11.0},
        {"min": 9.9, "max": 12.1},
        {"allowed": [7.77, 20.0, 99.0]},
        {"allowed": [13.0]},
        {"cost": 25.0},
    ]
    requests = [
        make_constraints(bandit, **{"cost": 6.0, "reference": 1.1} | fields) for fields in limits
    ] * 50
    learner = build_learner(bandit)
    distribution = learner.compute_distribution(requests, NOW)
    actions, propensities = distribution.sample(np.random.default_rng(0))
    for chosen in (actions, learner.select_best_actions(requests, NOW)):
        for request, action in zip(requests, chosen, strict=True):
            assert request.low <= action <= request.high
            assert action in (request.allowed or [action])
    assert propensities[1] == propensities[4] == 1
    assert distribution.probabilities.sum(axis=1) == pytest.approx(1)
    assert distribution.get_propensities(actions) == pytest.approx(propensities)
    assert not distribution.get_propensities([5.5] * len(requests)).any()
    rewards = predict_expected_rewards(learner, requests, actions, NOW)
    assert distribution.payoffs[4, 0] == pytest.approx(7 * rewards[4], rel=0.01)


def test_shops_with_different_references_share_one_curve():
    action = {"min": 0.5, "max": 2, "relative": True}
    bandit = build_bandit(action=action, levels=["shop"], payoff="margin")
    learner = build_learner(bandit)
    for shop, low, high in [("small", 0.5, 1.4), ("large", 1.0, 2.0)]:
        learner.learn(
            [make_sample(bandit, (shop,), x, 2 - x) for x in np.linspace(low, high, 30)], NOW
        )
    learner.fit_prior(NOW)
    requests = [
        make_constraints(bandit, ("new",), reference=size, cost=size / 2) for size in (2.0, 2000.0)
    ]
    assert learner.select_best_actions(requests, NOW) == pytest.approx([2.5, 2500], rel=0.03)


@pytest.mark.parametrize("actions", [{"arms": ["low", "high"]}, {}])
@pytest.mark.parametrize("reward_type", ["real", "binary", "count"])
def test_features_change_the_best_action(actions, reward_type):
    features = {"age": {"min": 0, "max": 80}, "device": {"values": ["phone", "desk"]}}
    features["constant"] = {"min": 1, "max": 1}
    bandit = build_bandit(features=features, reward_type=reward_type, **actions)
    learner, rng, samples = build_learner(bandit), np.random.default_rng(0), []
    for position, age, phone, variate in rng.random((3000, 4)):
        position = round(position) if actions else position
        rate = 0.5 + (position - 0.5) * (age - 0.5 + 0.3 * (1 if phone < 0.5 else -1))
        values = {"age": 80 * age, "device": "phone" if phone < 0.5 else "desk", "constant": 1}
        action = bandit.arms[position] if actions else position
        samples.append(make_sample(bandit, (), action, variate < rate, features=values))
    learner.learn(samples, NOW)
    visitors = [(40, "phone"), (40, "desk"), (0, "phone"), (80, "desk")]
    requests = [
        make_constraints(bandit, features={"age": a, "device": d, "constant": 1})
        for a, d in visitors
    ]
    best_actions = learner.select_best_actions(requests, NOW)
    assert [action == "high" if actions else action > 0.5 for action in best_actions] == [
        1,
        0,
        0,
        1,
    ]


def test_counts_are_per_unit_of_exposure():
    bandit, rng = build_bandit(reward_type="count"), np.random.default_rng(0)
    learner, exposures = build_learner(bandit), rng.uniform(0.1, 20, 300)
    samples = [
        make_sample(bandit, (), rng.random(), rng.poisson(900 * e), exposure=e) for e in exposures
    ]
    learner.learn(samples, NOW)
    learner.fit_prior(NOW)
    assert learner.predict((), [0.2, 0.8], {}, NOW).mean == pytest.approx(900, rel=0.01)


def test_the_mean_of_a_positive_reward_is_not_its_median():
    bandit, rng = build_bandit(arms=["a"], reward_type="positive"), np.random.default_rng(0)
    learner = build_learner(bandit)
    learner.learn([make_sample(bandit, (), "a", y) for y in rng.lognormal(3, 1, 5000)], NOW)
    assert learner.predict((), ["a"], {}, NOW).mean[0] == pytest.approx(np.exp(3.5), rel=0.05)


@pytest.mark.parametrize("levels", [[], ["site"]])
def test_a_new_arm_starts_from_the_distribution_of_the_others(levels):
    bandit = build_bandit(arms="open", reward_type="binary", levels=levels)
    learner, rng, path = build_learner(bandit), np.random.default_rng(0), ("here",) * len(levels)
    rates = rng.beta(6, 114, 40)
    samples = [
        make_sample(bandit, path, str(n % 40), rng.random() < rates[n % 40]) for n in range(12_000)
    ]
    learner.learn(samples, NOW)
    learner.fit_prior(NOW)
    curve = learner.predict(path, ["new"], {}, NOW)
    assert curve.mean[0] == pytest.approx(rates.mean(), rel=0.15)
    assert curve.sd[0] == pytest.approx(rates.std(), rel=0.4)
    actions, _ = learner.choose([make_constraints(bandit, path, allowed=["new", "3"])] * 100, NOW)
    assert set(actions) <= {"new", "3"}


def test_ten_thousand_arms_are_stored_in_small_records():
    arms = [f"arm-{index}" for index in range(10_000)]
    bandit, store = build_bandit(arms=arms, levels=["site"]), MemoryStore()
    learner, rng = build_learner(bandit, Shard(store)), np.random.default_rng(0)
    rewards = rng.normal(size=10_000) + 30 * (np.arange(10_000) == 77)
    learner.learn(
        [make_sample(bandit, ("x",), *pair) for pair in zip(arms, rewards, strict=True)], NOW
    )
    learner.flush()
    assert max(map(len, store._values.values())) < 1000
    assert build_learner(bandit, Shard(store)).select_best_actions(
        [make_constraints(bandit, ("x",))], NOW
    ) == ["arm-77"]


def test_inspection_and_search_of_contexts():
    bandit = build_bandit(levels=["region", "city", "store"], action=PRICES, payoff="margin")
    paths = [("east", "boston", "s1"), ("east", "boston", "s2"), ("east", "salem", "s3")]
    shard, prices = Shard(), np.linspace(5, 30, 20)
    learner = build_learner(bandit, shard)
    learner.learn([make_sample(bandit, path, x, 30 - x) for path in paths for x in prices], NOW)
    learner.fit_prior(NOW)
    learner.flush()
    learner = build_learner(bandit, shard)
    assert learner.list_contexts((), "", 9) == [("east",)]
    assert learner.list_contexts(("east",), "", 9) == [("east", "boston"), ("east", "salem")]
    assert learner.list_contexts(("east", "boston"), "", 1) == paths[:1]
    assert learner.list_contexts((), "S3", 9) == paths[2:]
    inspection = learner.inspect(paths[0][:2], {}, 10.0, NOW)
    assert (inspection.own_evidence, inspection.borrowed_evidence, inspection.best_action) == (
        40,
        20,
        20,
    )
    assert max(inspection.payoff.mean) == pytest.approx(100, rel=0.01)
    assert msgspec.json.decode(msgspec.json.encode(inspection), type=Inspection) == inspection


def test_the_fingerprint_changes_with_settings_that_invalidate_evidence():
    def find_changed_keys(**settings):
        before = compute_schema_fingerprint(build_bandit(levels=["a", "b"]))
        after = {"levels": ["a", "b"]} | settings
        return {
            key
            for key, value in compute_schema_fingerprint(build_bandit(**after)).items()
            if before[key] != value
        }

    assert not find_changed_keys(
        half_life="1h", policy="uniform", action={"min": 0, "max": 1, "step": 0.1}
    )
    assert find_changed_keys(action=PRICES) == {"action"}
    assert find_changed_keys(shard_by="a", reward_type="count") == {"shard_by", "reward_type"}
    assert find_changed_keys(features={"age": PRICES}) == {"features"}


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"prior": {"beta": [1, 1]}}, "prior.beta"),
        ({"arms": ["a"], "prior": {"kernel": "rbf"}}, "prior.kernel"),
        ({"arms": ["a"], "reward_type": "binary", "prior": {"spread": {"root": 1}}}, "spread"),
        ({"features": {"town": {"values": list(map(str, range(300)))}}}, "a level"),
    ],
)
def test_settings_that_do_not_fit_are_refused(settings, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        build_learner(build_bandit(**settings))


def test_maintenance_steps_are_amortized_over_single_samples(monkeypatch):
    bandit, times = build_bandit(levels=["shop"]), []
    learner = build_learner(bandit)
    samples = [make_sample(bandit, (str(shop),), shop / 100, shop % 3) for shop in range(100)]
    learner.learn(samples, NOW)
    learner.catch_up(NOW)
    monkeypatch.setattr(ModelMaintenance, "step", lambda _, now, limit: times.append(now))
    for sample in samples[:51]:
        learner.learn([sample], NOW)
        learner.catch_up(NOW)
    learner.catch_up(NOW + 60)
    assert times == [NOW, NOW, NOW + 60]
