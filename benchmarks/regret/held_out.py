"""Markets that show whether the defaults carry over. No default may be tuned on these."""

from functools import partial

import numpy as np
from scipy.special import expit

from banditstream.simulation import Scenario, curves
from banditstream.simulation.curves import columns

from .varied import arms, bandit


def subscriptions(traits, positions):
    """Weibull willingness to pay, over prices that span a factor of 20."""
    interest, wealth, variety, _ = columns(traits)
    dearness = 20**positions / (7 * np.exp(0.4 * wealth))
    return expit(-0.8 + 0.4 * interest) * np.exp(-(dearness ** (1.6 * np.exp(0.2 * variety))))


def rooms_booked(traits, positions):
    """Logit demand against a competitor's price."""
    size, competitor, loyalty, _ = columns(traits)
    lead = 0.4 + 0.12 * competitor - positions
    return 1.5 * np.exp(0.5 * size) * expit(lead / (0.15 * np.exp(0.2 * loyalty)))


def crop_yield(traits, positions):
    """Mitscherlich's diminishing returns, less the price of the fertiliser."""
    soil, need, response, _ = columns(traits)
    gain = 1 - np.exp(-positions / (0.25 * np.exp(0.4 * need)))
    return 5 * np.exp(0.1 * soil) + 4 * np.exp(0.2 * response) * gain - 3 * positions


def gumbel_auction(traits, positions):
    """The highest of many rival bids."""
    _, wealth, variety, _ = columns(traits)
    lead = positions - 0.3 * np.exp(0.3 * wealth)
    return np.exp(-np.exp(-lead / (0.1 * np.exp(0.3 * variety))))


def order_value(traits, arms):
    appeal, wealth = np.take_along_axis(traits, arms, axis=1), traits[:, -1:]
    return 60 * np.exp(0.15 * appeal + 0.3 * wealth)


HELD_OUT = {
    "subscriptions": Scenario(
        bandit=bandit(
            levels=["country"],
            action={"min": 3, "max": 60, "scale": "log"},
            features={"channel": {"values": ["search", "social", "direct"]}},
            payoff="margin",
        ),
        curve=subscriptions,
        children=(10,),
        spreads=(0.8, 0.7),
        feature_spread=0.4,
        stakes=(1, 3),
        decisions=6_000,
        rounds=45,
        days=21,
    ),
    "hotel rooms, sudden": Scenario(
        bandit=bandit(
            levels=["city", "hotel"],
            action={"min": 60, "max": 260, "step": 5},
            reward_type="count",
            payoff="margin",
            reward_window="1d",
        ),
        curve=rooms_booked,
        children=(5, 4),
        spreads=(0.8, 0.7, 0.5),
        skew=0.6,
        stakes=(30, 50),
        change="sudden",
        decisions=4_000,
        days=60,
    ),
    "fertiliser": Scenario(
        bandit=bandit(
            levels=["farm", "field"],
            action={"min": 0, "max": 300},
            reward_type="real",
            missing_reward="skip",
        ),
        curve=crop_yield,
        children=(8, 6),
        spreads=(0.8, 0.8, 0.4),
        skew=0.3,
        noise=1.0,
        decisions=2_400,
        rounds=30,
        days=20,
    ),
    "long-tail bidding, drifting": Scenario(
        bandit=bandit(levels=["app"], action={"min": 0.2, "max": 8}, payoff="surplus"),
        curve=gumbel_auction,
        children=(80,),
        spreads=(0.8, 0.7),
        skew=1.1,
        stakes=(3, 9),
        change="drifting",
        decisions=8_000,
        rounds=40,
        days=40,
    ),
    "layouts": Scenario(
        bandit=bandit(
            levels=["market"], arms=arms(6), reward_type="positive", missing_reward="skip"
        ),
        curve=order_value,
        children=(15,),
        spreads=(1.0, 0.7),
        noise=0.8,
        decisions=5_000,
        rounds=50,
        days=25,
    ),
    "subject lines, sudden": Scenario(
        bandit=bandit(levels=["list"], arms=arms(12)),
        curve=partial(curves.clicks, rate=0.2),
        children=(8,),
        spreads=(1.0, 0.4),
        change="sudden",
        decisions=12_000,
        days=45,
    ),
    "5 flat arms": Scenario(
        bandit=bandit(arms=arms(5)),
        curve=partial(curves.clicks, rate=0.1),
        spreads=(0.6,),
        decisions=15_000,
        rounds=75,
        days=15,
    ),
    "one-shop units": Scenario(
        bandit=bandit(
            action={"min": 8, "max": 30, "step": 1}, reward_type="count", payoff="margin"
        ),
        curve=rooms_booked,
        stakes=(6, 6),
        decisions=600,
        days=30,
    ),
}
