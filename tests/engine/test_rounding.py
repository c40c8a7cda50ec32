"""`round_to`, and a feature's `default`."""

from collections import Counter
from decimal import Decimal

import pytest

from banditstream import ConfigError, InvalidEvent

RELATIVE = {"min": 0.8, "max": 1.3, "relative": True}


@pytest.mark.parametrize(
    ("action", "fields", "expected"),
    [
        (RELATIVE | {"step": 0.025, "round_to": 0.01}, {"reference": 0.13}, range(11, 17)),
        (RELATIVE | {"step": 0.25, "round_to": 0.01}, {"reference": 3.49}, [280, 366, 453]),
        (RELATIVE | {"round_to": 0.05}, {"reference": 0.99, "max": 1.0}, range(80, 101, 5)),
        ({"min": 1, "max": 3, "round_to": 0.01}, {"min": 1.005}, range(101, 301)),
        ({"min": 1, "max": 9, "scale": "log", "round_to": 0.5}, {}, range(100, 901, 50)),
        ({"min": -1, "max": 0.4, "round_to": 0.5}, {}, [-100, -50, 0]),
        ({"min": 1, "max": 3, "round_to": 0.1}, {"allowed": [1.1, 1.15, 2.3]}, [110, 230]),
    ],
)
def test_actions_are_multiples_with_their_own_propensities(build_engine, action, fields, expected):
    engine = build_engine(action=action, policy="uniform")
    actions = engine.decide([{"bandit": "b", "id": str(i)} | fields for i in range(3000)], 0)
    cents = Counter(Decimal(str(action.action)) * 100 for action in actions)
    assert sorted(cents) == list(expected)
    assert [a.propensity for a in actions] == pytest.approx([1 / len(expected)] * len(actions))


def test_limits_without_a_multiple_allow_nothing(build_engine):
    engine = build_engine(action={"min": 1, "max": 3, "round_to": 0.5})
    with pytest.raises(InvalidEvent, match="allowed by `min`, `max`, `round_to`"):
        engine.decide([{"bandit": "b", "id": "r", "min": 1.1, "max": 1.4}], 0)
    with pytest.raises(ConfigError, match="no multiple of `round_to`"):
        build_engine(action={"min": 1, "max": 3, "round_to": 5})


def test_a_default_replaces_a_missing_feature(build_engine):
    features = {
        "device": {"values": ["phone", "desktop"], "default": "phone"},
        "is_member": {"min": 0, "max": 1, "default": False},
    }
    engine, request = build_engine(features=features), {"bandit": "b", "id": "r"}
    engine.decide([request, request | {"id": "s", "features": {"is_member": True}}], 0)
    engine.observe(
        [request | {"time": 0, "action": 9, "reward": 1, "features": {"device": "desktop"}}], 0
    )
    assert [outcome.features for outcome in engine.advance(600)] == [
        {"device": "desktop", "is_member": 0},
        {"device": "phone", "is_member": 0},
        {"device": "phone", "is_member": 1},
    ]
    with pytest.raises(ConfigError, match="`default` must be one of `values`"):
        build_engine(features={"device": {"values": ["phone"], "default": "tv"}})
