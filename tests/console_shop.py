"""The bandits and the traffic of the console's tests."""

import time

import numpy as np
from service import wait_until

BANDITS = """
[bandits.price]
levels = ["region", "store"]
action = { min = 5.0, max = 30.0, round_to = 1.0 }
reward_type = "binary"
payoff = "margin"
reward_window = "1h"

[bandits.banner]
arms = ["red", "<b>green</b>"]
features.age = { min = 18, max = 90, default = 30 }
features.device = { values = ["desktop", "phone"], default = "phone" }
reward_type = "binary"
reward_window = "1h"

[bandits.markup]
action = { min = 0.5, max = 20, scale = "log", relative = true }
reward_type = "count"
payoff = "margin"
reward_window = "1h"

[bandits.shelf]
levels = ["region"]
crossed = [["category", "brand"]]
action = { min = 5.0, max = 30.0, step = 1.0 }
reward_type = "count"
payoff = "margin"
reward_window = "1h"

[bandits.news]
levels = ["site"]
arms = "open"
arm_features = { length = { min = 0, max = 120, default = 60 } }
reward_type = "binary"
reward_window = "1h"

[bandits.trial]
action = { min = 1, max = 10, step = 1 }
reward_type = "real"
missing_reward = "skip"
reward_window = "1h"
revision_window = "1h"
holdout = 0.4

[bandits.orphan]
arms = "open"
reward_type = "binary"
reward_window = "5s"
"""
MARKUP = '<img src=x onerror="document.title=1">/&#?'
LONG_STORES = [f"supermarket-on-the-northern-ring-road-{number}" for number in (17, 18)]
STORES = [
    ("boston", "s17"),
    ("boston", MARKUP),
    *(("boston", name) for name in LONG_STORES),
    ("west", "s17"),
    ("west", "São Paulo"),
]
SPORT_ARMS = [f"spring-campaign-2027-homepage-hero-variant-{letter}-final" for letter in "abc"]
COST, BASELINE, REJECTION_COUNT = 6.0, 10.0, 3


def generate_history():
    rng = np.random.default_rng(0)
    for region, store in STORES:
        valuation = 24 if (region, store) == STORES[0] else 15
        for price in rng.uniform(5, 30, 100):
            context, sold = {"region": region, "store": store}, price < rng.normal(valuation, 2)
            yield {"bandit": "price", "context": context, "action": price, "reward": sold}
    for device in ("phone", "desktop") * 60:
        for arm in ("red", "<b>green</b>"):
            features = {"age": rng.uniform(18, 90), "device": device}
            clicked = rng.random() < (0.8 if (arm == "red") == (device == "phone") else 0.2)
            yield {"bandit": "banner", "features": features, "action": arm, "reward": clicked}
    rates = {("food", "pie"): 0.9, ("food", "soup"): 0.05} | {
        ("sport", arm): 0.3 for arm in SPORT_ARMS
    }
    for (site, arm), rate in rates.items():
        for position in (0, 1) * 80:
            clicked = rng.random() < rate * (1, 0.5)[position]
            event = {"action": arm, "position": position, "reward": clicked}
            yield {"bandit": "news", "context": {"site": site}, **event}
    for brand in ("acme", "best"):
        context = {"region": "east", "category": "juice", "brand": brand}
        yield {"bandit": "shelf", "context": context, "action": 9, "reward": 2}


def generate_traffic(service):
    """Sets `decisions` by bandit, and `trial_rewards` after refunds. `orphan` stays unused."""
    store = {"region": "boston", "store": "s17"}
    ranking = {
        "context": {"site": "sport"},
        "allowed": SPORT_ARMS,
        "count": 2,
        "arm_features": {arm: {"length": 41 + index} for index, arm in enumerate(SPORT_ARMS)},
    }
    juice = {"region": "east", "category": "juice"}
    requests = {
        "price": [{"context": store, "cost": COST}] * 20
        + [{"context": {"region": "west"}, "cost": 9.0}] * 5,
        "markup": [{"reference": 100, "cost": 60}] * 5,
        "shelf": [{"context": juice | {"brand": "acme"}, "cost": 7.0}] * 4
        + [{"context": juice | {"brand": "best"}, "cost": 8.0}] * 2,
        "news": [ranking] * 6,
        "trial": [{"baseline": BASELINE, "unit": f"u{i}"} for i in range(200)],
    }
    with service.create_client() as client:
        history = list(generate_history())
        client.observe({"id": str(i), "time": time.time(), **e} for i, e in enumerate(history))
        service.decisions = {
            name: client.decide_many([{"bandit": name, **r} for r in batch], timeout=30)
            for name, batch in requests.items()
        }
        for name in ("price", "markup", "shelf", "news"):
            client.reward(service.decisions[name][0].decision_id, 1, position=0)
        trial_decisions = service.decisions["trial"]
        rewards = [
            (3 if d.source == "holdout" else 8) + i % 3 for i, d in enumerate(trial_decisions)
        ]
        for decision, reward in zip(trial_decisions, rewards, strict=True):
            client.reward(decision.decision_id, reward, id="order")
        service.read("outcomes", len(history) + 200)  # So that each refund is a revision.
        for decision in trial_decisions[:40]:
            client.reward(decision.decision_id, 0, id="order", replace=True)
        service.trial_rewards = [0] * 40 + rewards[40:]
    service.publish("requests", [{"bandit": "prize", "id": "1"}] * REJECTION_COUNT)
    service.read("outcomes", len(history) + 240)
    # This also samples the traffic, before any test adds more.
    wait_until(
        lambda: service.query_api("view", bandit="price")["inspection"]["own_evidence"] > 599
    )
