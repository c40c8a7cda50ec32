"""A sequence of events, split where an upgrade interrupts it.

Run with the first release installed, this writes the store after the first half and the results of
the second. That file is a fixture: never write it again.
"""

import gzip
import sys
from pathlib import Path

import msgspec

from banditstream import Config, Engine, InvalidEvent

BANDITS = {
    "price": {
        "levels": ["region"],
        "action": {"min": 5, "max": 30},
        "reward_type": "count",
        "payoff": "margin",
        "holdout": 0.3,
        "reward_window": 100,
    },
    "dose": {
        "arms": ["low", "high"],
        "reward_type": "real",
        "missing_reward": "skip",
        "reward_window": 50,
    },
}
CONFIG = Config.from_dict({"bandits": BANDITS})
OBSERVATION = {"bandit": "dose", "id": "o", "time": 0, "action": "low", "reward": 1.5}


def build_requests(name):
    for index in range(100):
        fields = {"context": {"region": f"r{index % 3}"}, "cost": 4, "baseline": 9}
        fields |= {"unit": f"u{index}", "shadow": index % 11 == 0, "tags": {"index": index}}
        yield {"bandit": "price", "id": f"{name}{index}", **fields}


def build_dose_requests():
    return [{"bandit": "dose", "id": str(index)} for index in range(10)]


def run_first_half(engine):
    ids = [action.decision_id for action in engine.decide(build_requests("a"), now=1)]
    engine.decide(list(build_requests("refresh"))[:20], now=2)
    dose_ids = [action.decision_id for action in engine.decide(build_dose_requests(), now=3)]
    rewards = [{"decision_id": id, "reward": 2, "id": "x", "exposure": 3} for id in ids[::3]]
    rewards += [{"decision_id": id, "reward": 1, "action": 7.5} for id in ids[::7]]
    rewards += [{"decision_id": id, "shown": False, "id": "late:a"} for id in ids[10:30]]
    rewards += [{"decision_id": id, "reward": 0.5} for id in dose_ids[:4]]
    engine.reward(rewards, now=4)
    engine.observe([OBSERVATION], now=5)
    engine.advance(5)


def run_second_half(engine):
    actions = engine.decide(build_requests("a"), now=10)
    refreshes = list(build_requests("refresh"))
    actions += engine.decide(refreshes[:20] + refreshes[30:35], now=11)
    dose_actions = engine.decide(build_dose_requests(), now=12)
    rewards = [{"decision_id": a.decision_id, "reward": 5, "id": "x"} for a in actions[:100:2]]
    rewards += [
        {"decision_id": a.decision_id, "shown": False, "id": "late:b"} for a in actions[15:20]
    ]
    rewards += [{"decision_id": a.decision_id, "reward": 9} for a in dose_actions[2:6]]
    engine.reward(rewards, now=13)
    engine.observe([OBSERVATION], now=14)
    try:
        engine.observe([OBSERVATION | {"reward": 2}], now=14)
    except InvalidEvent as error:
        conflict = str(error)
    outcomes = sorted(engine.advance(200), key=lambda outcome: outcome.decision_id)
    return msgspec.to_builtins([actions, dose_actions, outcomes, conflict])


if __name__ == "__main__":
    engine = Engine(CONFIG, seed=0)
    run_first_half(engine)
    for learner in engine.learners.values():
        learner.flush()
    content = msgspec.msgpack.encode([dict(engine._state.store._values), run_second_half(engine)])
    with Path(sys.argv[1]).open("xb") as file:
        file.write(gzip.compress(content, mtime=0))
