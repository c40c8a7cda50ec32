"""Faults of the reward feed raise an alarm, and their default rewards are not learned."""

from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
from delayed_shop import DAY, HOUR, START, DelayedShop

from banditstream import Config, Engine, InvalidEvent

ONE_ARM = {"arms": ["a"], "reward_type": "binary", "reward_window": "24h"}
PRICE = {
    "levels": ["region"],
    "action": {"min": 5.0, "max": 30.0, "step": 0.5},
    "reward_type": "binary",
    "payoff": "margin",
    "reward_window": "1h",
}


def get_price_rate(price, time):
    return 0.6 / (1 + np.exp((price - 14) / 3))


def list_causes(shop):
    return {(alarm.path, alarm.cause) for _, alarm in shop.alarms}


def compute_logged_rate(outcomes):
    return np.mean([outcome.reward for outcome in outcomes if outcome.status != "held"])


@pytest.mark.parametrize("is_late", [False, True], ids=["never_connected", "all_late"])
@pytest.mark.parametrize(
    ("window", "reward_type"), [("10s", "binary"), ("10m", "count"), ("10m", "real")]
)
@pytest.mark.parametrize("features", [{}, {"age": {"min": 0, "max": 1}}], ids=["plain", "features"])
def test_a_feed_that_never_delivers_leaves_no_zeros(window, reward_type, is_late, features):
    settings = PRICE | {"reward_window": window, "features": features}
    settings |= {"reward_type": reward_type, "missing_reward": 0}
    config, rng = Config.from_dict({"bandits": {"b": settings}}), np.random.default_rng(0)
    engine, outcomes = Engine(config, seed=0), {}
    request = {"bandit": "b", "context": {"region": "east"}, "cost": 4}
    for now in range(START, START + 24 * HOUR, HOUR):
        requests = [
            request | {"id": f"{now}-{i}", "features": dict.fromkeys(features, rng.random())}
            for i in range(500)
        ]
        actions = engine.decide(requests, now)
        outcomes |= {outcome.decision_id: outcome for outcome in engine.advance(now + 1000)}
        for action in actions[: 50 * is_late]:
            with suppress(InvalidEvent):
                engine.reward([{"decision_id": action.decision_id, "reward": 1}], now + 2000)

    (alarm,) = engine.list_feed_alarms()
    assert alarm.cause == "never_rewarded"
    assert ("rejected as late" in alarm.message) == is_late
    assert Counter(outcome.status for outcome in outcomes.values()) == {"held": 12_000}
    query = "b", {"region": "east"}, [8, 15, 25], dict.fromkeys(features, 0.5), now + 1000
    assert engine.learners["b"].inspect((), {}, 4, now).own_evidence == pytest.approx(0, abs=1e-6)
    curve, prior = engine.predict(*query), Engine(config).predict(*query)
    if reward_type != "real":  # whose prior is flat
        assert np.array(curve) == pytest.approx(np.array(prior), rel=0.25)


@pytest.mark.parametrize("hours", [20, 48])
@pytest.mark.parametrize("mean_delay", [1, 4 * HOUR])
def test_the_rate_is_right_after_an_outage(hours, mean_delay):
    shop = DelayedShop(ONE_ARM, lambda *_: 0.1, lambda rng, _: rng.exponential(mean_delay)).run(3)
    start = shop.now
    shop.is_delivered = lambda _, time: not start < time <= start + hours * HOUR
    shop.run(hours / 24)
    assert [alarm.cause for alarm in shop.engine.list_feed_alarms()] == ["stopped"]
    assert shop.predict_mean("a") == pytest.approx(0.1, rel=0.12)
    shop.run(2)
    assert not shop.engine.list_feed_alarms()
    assert shop.predict_mean("a") == pytest.approx(0.1, rel=0.1)
    assert compute_logged_rate(shop.list_final_outcomes()) == pytest.approx(0.1, rel=0.07)


def test_a_feed_that_delivers_its_backlog_loses_nothing():
    shop = DelayedShop(ONE_ARM, lambda *_: 0.1).run(3)
    resume_time = shop.now + 12 * HOUR
    shop.draw_delay = lambda *_: max(resume_time - shop.now, 1)
    shop.run(2)
    assert list_causes(shop) == {((), "stopped")}
    assert compute_logged_rate(shop.outcomes) == pytest.approx(0.1, rel=0.07)
    assert sum(outcome.status == "held" for outcome in shop.outcomes) < 0.03 * len(shop.outcomes)


def measure_loss(shop, days):
    prices = np.array([action.action for action in shop.actions[-24 * days * shop.hourly_count :]])
    grid = np.arange(5, 30.1, 0.5)
    margins, grid_margins = ((x - 4) * get_price_rate(x, 0) for x in (prices, grid))
    return 1 - margins.mean() / grid_margins.max()


def test_an_outage_of_one_region_has_its_own_alarm_and_no_lasting_loss(caplog):
    shop = DelayedShop(PRICE, get_price_rate, hourly_count=100, cost=4).run(4)
    start = shop.now
    shop.is_delivered = lambda region, time: region != "west" or time > start + 3 * DAY
    shop.run(6)
    assert list_causes(shop) == {(("west",), "stopped")}
    assert "rewards have stopped: `b / west`" in caplog.text
    assert "rewards have resumed for b / west" in caplog.text
    outcomes = shop.list_final_outcomes()
    held_ids = {o.decision_id for o in outcomes if o.status == "held"}
    outage_outcomes = [
        o for o in outcomes if o.context["region"] == "west" and 0 <= o.time - start < 3 * DAY
    ]
    assert held_ids >= {outcome.decision_id for outcome in outage_outcomes}
    assert len(held_ids) < len(outage_outcomes) + 50
    assert shop.predict_mean(13, region="west") == pytest.approx(get_price_rate(13, 0), rel=0.1)
    assert measure_loss(shop, 3) < 0.03


def test_losing_half_of_the_rewards_has_an_alarm_and_no_lasting_loss():
    shop = DelayedShop(PRICE, get_price_rate, hourly_count=60, cost=4).run(8)
    shop.is_delivered = lambda *_: shop.rng.random() < 0.5
    shop.run(3)
    assert ((), "shortfall") in list_causes(shop)
    shop.is_delivered = lambda *_: True
    shop.run(5)
    assert not shop.engine.list_feed_alarms()
    assert shop.predict_mean(13) == pytest.approx(get_price_rate(13, 0), rel=0.12)
    assert measure_loss(shop, 3) < 0.03


def test_a_feed_of_nightly_batches_is_healthy_until_it_stops():
    shop = DelayedShop(ONE_ARM | {"reward_window": "2d"}, lambda *_: 0.1, hourly_count=50)
    shop.draw_delay = lambda *_: DAY - shop.now % DAY
    rates = [shop.run(5 / 24).predict_mean("a") for _ in range(24)]
    assert rates[10:] == pytest.approx([0.1] * 14, abs=0.04)
    assert not shop.alarms
    shop.is_delivered = lambda *_: False
    assert ((), "stopped") in list_causes(shop.run(4))
    assert compute_logged_rate(shop.list_final_outcomes()) == pytest.approx(0.1, rel=0.2)


def test_a_feed_of_batches_raises_one_alarm_at_most_and_loses_no_zeros():
    shop = DelayedShop(ONE_ARM | {"reward_window": "12h"}, lambda *_: 0.5, hourly_count=300).run(2)
    shop.draw_delay = lambda *_: 4 * HOUR - shop.now % (4 * HOUR)
    shop.run(2)
    assert len({alarm.message for _, alarm in shop.alarms}) == 1
    assert sum(outcome.status == "held" for outcome in shop.outcomes) < 0.01 * len(shop.outcomes)


def test_refunds_do_not_hide_an_outage_whose_alarm_ends_with_the_traffic():
    shop = DelayedShop(ONE_ARM | {"revision_window": "30d"}, lambda *_: 0.1).run(3)
    shop.is_delivered = lambda *_: False
    for sale in [outcome for outcome in shop.outcomes if outcome.reward][:24]:
        refund = {"decision_id": sale.decision_id, "reward": 0, "replace": True}
        shop.run(1 / 24).engine.reward([refund], shop.now)
    assert list_causes(shop) == {((), "stopped")}
    assert not shop.run(3, hourly_count=0).engine.list_feed_alarms()


def test_the_monitor_survives_a_clock_that_jumps_ahead_and_returns():
    shop = DelayedShop(ONE_ARM | {"reward_window": "10m"}, lambda *_: 0.2).run(1)
    shop.engine.advance(shop.now + 30 * DAY)
    shop.run(2).is_delivered = lambda *_: False
    assert list_causes(shop.run(1)) == {((), "stopped")}


def test_a_low_rate_at_night_is_no_outage():
    settings = ONE_ARM | {"reward_window": "10m"}
    shop = DelayedShop(settings, lambda _, time: 0.1 if 7 <= time // HOUR % 24 < 21 else 0.005)
    assert not shop.run(10).alarms


def test_a_pause_on_a_baseline_that_rarely_sells_is_no_outage():
    shop = DelayedShop(PRICE, get_price_rate, hourly_count=100, cost=4, baseline=30).run(2)
    shop.engine.pause("b")
    assert not shop.run(3).alarms
    assert "held" not in {outcome.status for outcome in shop.outcomes}


def test_a_drop_in_demand_is_learned_once_rewards_resume():
    shop = DelayedShop(ONE_ARM | {"reward_window": "10m"}, lambda *_: 0.2).run(2)
    shop.get_rate = lambda *_: 0.0
    assert shop.run(1).predict_mean("a") == pytest.approx(0.2, rel=0.1)
    shop.get_rate = lambda *_: 0.002
    assert shop.run(5).predict_mean("a") < 0.02
    assert not shop.engine.list_feed_alarms()


def test_sending_only_sales_while_skipping_the_rest_is_a_fault():
    shop = DelayedShop(ONE_ARM | {"missing_reward": "skip"}, lambda *_: 0.1).run(0.5)
    (alarm,) = shop.engine.list_feed_alarms()
    assert alarm.cause == "only_sales" and 'missing_reward = "skip"' in alarm.message
    shop.engine.reward(
        [{"decision_id": shop.run(1 / 24).actions[-1].decision_id, "reward": 0}], shop.now
    )
    assert not shop.run(0.25).engine.list_feed_alarms()
