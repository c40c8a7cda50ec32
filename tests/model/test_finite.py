"""No valid sequence of events raises an exception or leaves a number that is not finite."""

from contextlib import suppress
from itertools import count

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from learning import NAME, NOW, build_bandit

from banditstream import Config, Engine, InvalidEvent

SIZES = [1e-15, 1e-3, 1.0, 7.0, 2300.0, 1e6, 1e15]
NUMBERS = [0.0, *SIZES, *(-size for size in SIZES)]
REWARDS = {
    "real": NUMBERS,
    "positive": SIZES,
    "count": [round(size) for size in SIZES],
    "binary": [0, 1],
}
ACTIONS = [
    {"arms": ["a", "b"]},
    {"action": {"min": -1e15, "max": 1e15}, "payoff": "margin"},
    {"action": {"min": 1e-15, "max": 1e15, "scale": "log"}, "payoff": "surplus"},
    {"action": {"min": 1, "max": 1}},
    {"action": {"min": 0, "max": 7, "step": 0.001}, "payoff": "margin"},
]
HIERARCHIES = [([], []), (["store"], []), (["city", "store"], []), (["store"], [["brand"]])]


def assert_finite_state(model):
    nodes = model.forest.nodes
    arrays = [nodes.incoming, nodes.outgoing, nodes.offsets, model.tiers.covariances]
    slots = np.arange(len(nodes.time))
    arrays += [pool.read(slots, nodes.time, np.inf).values for pool in (model.rows, model.blocks)]
    for grouping in filter(None, model.periods.groupings if model.periods else []):
        arrays += [grouping.offsets, grouping.covariances, grouping.variances]
    assert all(np.isfinite(array).all() for array in arrays)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("reward_type", REWARDS)
@settings(max_examples=50, phases=["generate"])
@given(st.integers(0, 2**32))
@example(148685)  # with `count`, evidence that rounding has made indefinite
@example(1995331)  # with `count`, a precision of 5e13 in the period effects
def test_any_valid_sequence_of_events_leaves_everything_finite(reward_type, seed):
    rng, ids, now = np.random.default_rng(seed), map(str, count()), NOW

    def pick(options):
        return options[rng.integers(len(options))]

    levels, crossed = pick(HIERARCHIES)
    bandit = build_bandit(
        **pick(ACTIONS),
        reward_type=reward_type,
        levels=levels,
        crossed=crossed,
        half_life=pick(["never", "1ms", "1d", "30d"]),
        features=pick([{}, {"x": {"min": 1, "max": 1}}]),
        prior=pick([{}, {}, {"spread": dict.fromkeys(levels, pick([0, 1e6]))}]),
        policy=pick(["thompson", "bayes_ucb", "epsilon_greedy"]),
    )
    engine = Engine(Config(bandits={NAME: bandit}), seed=0)

    def draw_event(**fields):
        named = bandit.all_levels[: pick([0, 1, 9, 9])]
        context = {level: pick("pq") for level in named}
        features = {name: pick([1, 1e6]) for name in bandit.features}
        return {"bandit": NAME, "id": next(ids), "context": context, "features": features} | fields

    def draw_reward():
        exposure = pick([None, *SIZES]) if reward_type == "count" else None
        return {"reward": pick(REWARDS[reward_type]), "exposure": exposure}

    for _ in range(rng.integers(2, 7)):
        now += pick([0, 61, 86_400, 86_400, 1e8])
        kinds = [
            draw_event(
                action=pick(bandit.arms or NUMBERS), time=now + pick([0, 0, 300, -1e5, -1e9])
            )
            | draw_reward()
            for _ in range(rng.integers(1, 5))
        ]
        engine.observe([event | {"id": next(ids)} for event in kinds * pick([1, 1, 30])], now)
        with suppress(InvalidEvent):  # no action may be allowed at this cost
            requests = [draw_event(cost=pick(NUMBERS), value=1e6) for _ in range(3)]
            for action in engine.decide(requests, now):
                assert 0 < action.propensity < np.inf
                engine.reward([{"decision_id": action.decision_id} | draw_reward()], now)
        engine.advance(now)
        assert_finite_state(engine.learners[NAME].state.model)
    inspection = engine.learners[NAME].inspect(("p",) * len(levels), {}, None, now)
    bands = inspection.reward.mean, inspection.payoff.high, inspection.probability_best
    assert np.isfinite(bands).all()
