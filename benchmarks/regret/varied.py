"""Open scenarios with other sizes, shapes, spreads and units than the built-in ones."""

from functools import partial

from banditstream.simulation import Scenario, curves
from banditstream_schemas import Config

from . import shapes


def build_bandit(**settings):
    settings = {"reward_type": "binary", "reward_window": "30m"} | settings
    return Config.from_dict({"bandits": {"it": settings}}).bandit("it")


def list_arms(count):
    return [f"arm-{index}" for index in range(count)]


_PRICES = {"min": 20, "max": 120, "step": 2}

VARIED = {
    "two-peak pricing": Scenario(
        bandit=build_bandit(levels=["country", "shop"], action=_PRICES, payoff="margin"),
        curve=shapes.compute_two_segment_demand,
        child_counts=(6, 12),
        effect_sds=(0.6, 0.9, 0.3),
        zipf_exponent=1.3,
        costs_or_values=(10, 20),
        decisions=10_000,
        rounds=40,
        days=10,
    ),
    "one-shop pricing": Scenario(
        bandit=build_bandit(action=_PRICES, payoff="margin"),
        curve=partial(curves.compute_demand, interest_rate=0.3),
        costs_or_values=(25, 25),
        decisions=2_000,
        rounds=100,
        days=50,
    ),
    "units sold": Scenario(
        bandit=build_bandit(
            levels=["aisle", "product"],
            action={"min": 1, "max": 4},
            reward_type="count",
            payoff="margin",
            reward_window="2d",
        ),
        curve=shapes.compute_linear_demand,
        child_counts=(4, 10),
        effect_sds=(0.6, 0.3, 1.0),
        zipf_exponent=0.5,
        costs_or_values=(0.8, 1.2),
        decisions=3_000,
        days=60,
    ),
    "log-scale bidding": Scenario(
        bandit=build_bandit(
            levels=["exchange", "publisher", "site", "slot"],
            action={"min": 0.05, "max": 20, "scale": "log"},
            payoff="surplus",
        ),
        curve=shapes.compute_heavy_tailed_win_rates,
        child_counts=(2, 2, 3, 3),
        effect_sds=(0.6, 0.1, 0.8, 0.1, 0.5),
        costs_or_values=(1, 10),
        decisions=8_000,
        rounds=40,
        days=2,
    ),
    "narrow pricing": Scenario(
        bandit=build_bandit(
            levels=["category", "product"],
            action={"min": 0.8, "max": 1.3, "step": 0.02, "relative": True},
            payoff="margin",
        ),
        curve=shapes.compute_list_price_demand,
        child_counts=(4, 8),
        effect_sds=(0.8, 0.6, 0.6),
        costs_or_values=(0.5, 0.7),
        decisions=10_000,
        rounds=50,
    ),
    "narrow bidding": Scenario(
        bandit=build_bandit(levels=["site"], action={"min": 1.2, "max": 2.4}, payoff="surplus"),
        curve=shapes.compute_narrow_win_rates,
        child_counts=(20,),
        effect_sds=(0.7, 0.8),
        costs_or_values=(2.5, 3.5),
        decisions=5_000,
        rounds=50,
        days=7,
    ),
    "sharp peak, sudden": Scenario(
        bandit=build_bandit(
            levels=["line"],
            action={"min": 150, "max": 250},
            reward_type="real",
            missing_reward="skip",
        ),
        curve=shapes.compute_sharp_peak,
        child_counts=(12,),
        effect_sds=(0.7, 0.4),
        noise=60,
        change="sudden",
        decisions=3_000,
        days=30,
    ),
    "threads, drifting": Scenario(
        bandit=build_bandit(
            levels=["fleet", "host"],
            action={"min": 1, "max": 256, "scale": "log"},
            reward_type="positive",
            missing_reward="skip",
        ),
        curve=shapes.compute_throughput,
        child_counts=(3, 6),
        effect_sds=(0.7, 0.9, 0.2),
        noise=0.5,
        change="drifting",
        decisions=2_000,
        rounds=50,
        days=180,
    ),
    "25 flat arms": Scenario(
        bandit=build_bandit(arms=list_arms(25)),
        curve=partial(curves.compute_click_rates, rate=0.04),
        decisions=8_000,
        rounds=80,
        days=7,
    ),
    "local offers": Scenario(
        bandit=build_bandit(
            levels=["city"],
            arms=list_arms(4),
            features={"basket": {"min": 0, "max": 200}, "visits": {"min": 0, "max": 30}},
        ),
        curve=partial(curves.compute_click_rates, rate=0.3),
        child_counts=(30,),
        effect_sds=(0.5, 1.2),
        feature_sd=0.6,
        decisions=6_000,
        rounds=50,
        days=14,
    ),
    "layouts": Scenario(
        bandit=build_bandit(
            levels=["market"], arms=list_arms(6), reward_type="positive", missing_reward="skip"
        ),
        curve=shapes.compute_order_values,
        child_counts=(15,),
        effect_sds=(1.0, 0.7),
        noise=0.8,
        decisions=5_000,
        rounds=50,
        days=25,
    ),
    "5 flat arms": Scenario(
        bandit=build_bandit(arms=list_arms(5)),
        curve=partial(curves.compute_click_rates, rate=0.1),
        effect_sds=(0.6,),
        decisions=15_000,
        rounds=75,
        days=15,
    ),
}
