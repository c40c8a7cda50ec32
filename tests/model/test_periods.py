"""A persistent change shifts every context's curve, and a transient shock shifts none."""

import numpy as np
import pytest
from drift_fixtures import (
    DAY,
    REWARD_TYPES,
    SHOP_LEVELS,
    SHOPS,
    build_learn_callback,
    build_shop_bandit,
    compute_level_errors,
    get_total_weight,
    predict_levels,
    simulate_days,
)
from learning import NOW, Workers, build_learner, make_sample

from banditstream.state.store import Shard

FEATURES = {"x": {"values": ["a", "b"]}}


@pytest.mark.parametrize("features", [{}, FEATURES], ids=["plain", "features"])
@pytest.mark.parametrize("reward_type", REWARD_TYPES)
def test_a_slow_drift_is_tracked_without_discarding_samples(reward_type, features):
    level_shifts = np.linspace(0, -0.8, 30)
    errors, learner, now = compute_level_errors(level_shifts, reward_type, features=features)
    assert np.abs(errors).mean() < 0.12
    assert get_total_weight(learner, now) == pytest.approx(600 * np.exp2(-np.arange(30) / 30).sum())


def test_without_change_detection_a_drift_is_only_decayed():
    lags, _, _ = compute_level_errors(np.linspace(0, -0.8, 30), detect_changes=False)
    assert lags.mean() > 0.12


@pytest.mark.parametrize("reward_type", REWARD_TYPES)
def test_one_day_is_a_shock_and_three_are_a_change(reward_type):
    shock_errors, _, _ = compute_level_errors([0] * 15 + [-1.5], reward_type)
    change_errors, _, _ = compute_level_errors([0] * 15 + [-1.5] * 3, reward_type)
    assert shock_errors.mean() == pytest.approx(1.5, abs=0.3)
    assert change_errors.mean() == pytest.approx(0, abs=0.2)


@pytest.mark.parametrize("features", [{}, FEATURES], ids=["plain", "features"])
def test_a_change_that_ends_is_undone(features):
    errors, _, _ = compute_level_errors([0] * 12 + [-50] * 7 + [0] * 5, "binary", features=features)
    assert np.abs(errors).max() < 0.3


def test_a_weekly_pattern_leaves_the_curve_the_same_on_every_day():
    week = [0] * 5 + [0.6] * 2
    friday, sunday = (
        compute_level_errors(week * 4 + week[:days])[0] + week[days - 1] for days in (5, 7)
    )
    assert friday == pytest.approx(sunday, abs=0.2)


@pytest.mark.parametrize("levels", [[], ["shop"]])
def test_arms_follow_a_change_of_the_best(levels):
    bandit = build_shop_bandit(arms=["a", "b"], reward_type="binary", levels=levels)
    rng = np.random.default_rng(0)
    learner = build_learner(bandit)
    for day in range(25):
        now, rates = NOW + day * DAY, {"a": 0.5 if day < 20 else 0.2, "b": 0.35}
        rows = [(shop[: len(levels)], arm) for shop in SHOPS * 30 for arm in "ab"]
        build_learn_callback(learner)(
            [make_sample(bandit, s, a, rng.random() < rates[a], time=now) for s, a in rows], now
        )
    means = learner.predict((), ["a", "b"], {}, now).mean
    assert means == pytest.approx([0.2, 0.35], abs=0.05)


def test_a_negative_shock_does_not_bias_the_most_chosen_bernoulli_arm():
    bandit = build_shop_bandit(arms=["a", "b"], reward_type="binary", levels=[])
    rng = np.random.default_rng(0)
    learner = build_learner(bandit)
    for day in range(10):
        now, factor = NOW + day * DAY, 0.1 if day == 7 else 1
        counts_and_rates = {"a": (5000 if day == 7 else 300, 0.3), "b": (300, 0.25)}
        rows = [
            (a, y) for a, (n, p) in counts_and_rates.items() for y in rng.random(n) < p * factor
        ]
        build_learn_callback(learner)(
            [make_sample(bandit, (), *row, time=now) for row in rows], now
        )
    assert learner.predict((), ["a", "b"], {}, now).mean == pytest.approx([0.3, 0.25], abs=0.03)


def test_a_shop_without_samples_moves_with_the_market():
    bandit = build_shop_bandit()
    workers = Workers(bandit, 3, 4)

    def learn(samples, now):
        closed = SHOPS[0] if now > NOW + 10 * DAY else None
        workers.learn([sample for sample in samples if sample.path != closed], now)
        for second in range(6):
            workers.exchange(now + second)

    now = simulate_days(bandit, learn, [0] * 12 + [*np.linspace(0, 1, 15)])
    predicted = predict_levels(workers.get_owner, now)
    assert predicted == pytest.approx(SHOP_LEVELS + 1, abs=0.2)
    restarted = build_learner(bandit, Shard(workers.store, frozenset(range(4)), 4))
    assert predict_levels(lambda _: restarted, now) == pytest.approx(predicted, abs=0.02)


def test_a_jump_of_hundreds_of_sds_is_followed():
    errors, _, _ = compute_level_errors([0] * 10 + [300] * 10)
    assert np.abs(errors).max() < 1


@pytest.mark.parametrize("reward_type", ["real", "count"])
def test_a_skewed_reward_is_no_drift(reward_type):
    bandit = build_shop_bandit(reward_type=reward_type)
    learner = build_learner(bandit)
    now = simulate_days(
        bandit,
        build_learn_callback(learner),
        [0] * 30,
        lambda f, rng: 50 * (rng.random(len(f)) < 0.02),
    )
    assert predict_levels(lambda _: learner, now).mean() * 100 + 5000 == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("outlier", [3e4, 1e15])
def test_one_outlier_moves_no_shop(outlier):
    bandit = build_shop_bandit()
    learner = build_learner(bandit)

    def learn(samples, now):
        extra = [make_sample(bandit, SHOPS[0], 0.5, outlier, time=now)] * (now == NOW + 11 * DAY)
        build_learn_callback(learner)(samples + extra, now)

    now = simulate_days(bandit, learn, [0] * 12)
    assert predict_levels(lambda _: learner, now) == pytest.approx(SHOP_LEVELS, abs=0.15)


@pytest.mark.parametrize("gap_days", [1, 7, 30])
def test_one_large_sample_after_a_gap_moves_no_other_shop(gap_days):
    _, learner, now = compute_level_errors([0] * 5)
    now += gap_days * DAY
    build_learn_callback(learner)(
        [make_sample(build_shop_bandit(), SHOPS[0], 0.5, 7000, time=now)], now
    )
    assert predict_levels(lambda _: learner, now)[1:] == pytest.approx(SHOP_LEVELS[1:], abs=0.2)


def test_a_drift_decays_with_the_samples():
    _, learner, now = compute_level_errors(np.linspace(0, 2, 20), "binary")
    untrained = build_learner(build_shop_bandit(reward_type="binary"))
    actions, later = [0.0, 0.5, 1.0], now + 3000 * DAY
    decayed, fresh = (
        model.predict((), actions, None, later).mean for model in (learner, untrained)
    )
    assert decayed == pytest.approx(fresh, abs=0.08)


def test_a_large_new_shop_among_many_moves_no_other():
    bandit, rng = build_shop_bandit(), np.random.default_rng(0)
    learner, levels = build_learner(bandit), np.append(1.5, rng.normal(0, 0.5, 100))
    for day in range(12):
        now, shop_indices = NOW + day * DAY, rng.integers(1, len(levels), size=2000)
        shop_indices[: 800 * (day == 11)] = 0
        draws = zip(
            shop_indices, rng.random(2000).tolist(), rng.normal(levels[shop_indices]), strict=True
        )
        build_learn_callback(learner)(
            [make_sample(bandit, (str(s),), a, r, time=now) for s, a, r in draws], now
        )
    others = [learner.predict((str(shop),), [0.5], None, now).mean for shop in range(1, 101)]
    assert np.mean(others) == pytest.approx(levels[1:].mean(), abs=0.06)


@pytest.mark.parametrize(
    "level_shifts", [[0] * 15 + [1] * 15, np.linspace(0, 1, 30)], ids=["jump", "drift"]
)
def test_history_is_read_as_of_its_own_days(level_shifts):
    _, learner, now = compute_level_errors(level_shifts)
    history = []
    simulate_days(
        build_shop_bandit(),
        lambda samples, _: history.extend(samples),
        level_shifts[:14],
        size=1500,
    )
    build_learn_callback(learner)(history, now)
    assert predict_levels(lambda _: learner, now) == pytest.approx(SHOP_LEVELS + 1, abs=0.15)


def test_a_restart_before_every_batch_changes_nothing():
    bandit, shard, level_shifts = build_shop_bandit(), Shard(), [0] * 12 + [1] * 3

    def learn(samples, now):
        learner = build_learner(bandit, shard)
        build_learn_callback(learner)(samples, now)
        learner.flush()

    now = simulate_days(bandit, learn, level_shifts)
    restarted = predict_levels(lambda _: build_learner(bandit, shard), now)
    assert restarted == pytest.approx(
        SHOP_LEVELS + compute_level_errors(level_shifts)[0] + 1, abs=0.02
    )


def test_a_high_traffic_node_stays_bounded_and_accurate_over_many_days():
    bandit, shard = build_shop_bandit(levels=["shop"], half_life="365d"), Shard()
    learner, level_shifts = build_learner(bandit, shard), np.repeat([0, 1], 40)
    now = simulate_days(bandit, build_learn_callback(learner), level_shifts, size=500)
    learner.flush()
    node_records = [value for key, value in shard.store._values.items() if key[2:3] == b"n"]
    assert max(map(len, node_records)) < 40_000
    assert predict_levels(lambda _: learner, now) == pytest.approx(SHOP_LEVELS + 1, abs=0.1)
