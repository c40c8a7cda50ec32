"""Events whose context the learner refuses are rejected, and change nothing."""

import pytest

from banditstream import Config, InvalidEvent
from banditstream.engine.learner import Learner
from banditstream.engine.observation_processor import observe
from banditstream.engine.request_processor import decide
from banditstream.engine.state import State
from banditstream.engine.window_expiry import close_windows
from banditstream.state.store import Shard
from banditstream_schemas import Observation, Request
from banditstream_schemas.validation import EventValidator

SETTINGS = {"levels": ["region"], "arms": ["a"], "reward_type": "binary", "reward_window": 1}
CONFIG = Config.from_dict({"bandits": {"b": SETTINGS, "c": SETTINGS}})
VALIDATOR = EventValidator(CONFIG.bandits, partitions=1)
EVENTS = [("b", "0", "east"), ("c", "1", "east"), *[("b", "2", "refused")] * 2, ("b", "3", "west")]


@pytest.fixture(autouse=True)
def _refuse_one_region(monkeypatch):
    def admit_contexts(_, events):
        indices = [index for index, event in enumerate(events) if event.path[0] == "refused"]
        return dict.fromkeys(indices, InvalidEvent("too many contexts"))

    monkeypatch.setattr(Learner, "admit_contexts", admit_contexts)


def test_a_refused_request_and_its_retry_get_no_decision():
    state, rejected_indices = State(CONFIG, Shard(), seed=0), []
    batch = VALIDATOR.validate_requests(
        Request(name, id, {"region": region}) for name, id, region in EVENTS
    )
    actions = decide(state, batch, 0, lambda index, _: rejected_indices.append(index))
    assert rejected_indices == [2, 3]
    assert {i: action.id for i, action in actions.index_actions().items()} == {
        0: "0",
        1: "1",
        4: "3",
    }
    close_windows(state, {0: 1}, 1, 100)
    assert sorted(outcome.id for batch in state.outcomes[0] for outcome in batch.events) == [
        "0",
        "1",
        "3",
    ]


def test_a_refused_observation_is_not_learned_and_its_id_stays_free():
    state, rejected_indices = State(CONFIG, Shard(), seed=0), []
    for events in (EVENTS, [("b", "2", "north")]):
        observations = [
            Observation(
                bandit=name, id=id, time=0, context={"region": region}, action="a", reward=1
            )
            for name, id, region in events
        ]
        validated = VALIDATOR.validate_observations(observations, 0)
        observe(state, validated, 0, lambda index, _: rejected_indices.append(index))
    assert rejected_indices == [2, 3]
    outcomes = [outcome for batch in state.outcomes[0] for outcome in batch.events]
    assert [outcome.id for outcome in outcomes if outcome.bandit == "b"] == ["0", "3", "2"]
    assert [outcome.id for outcome in outcomes if outcome.bandit == "c"] == ["1"]
    assert state.learners["b"].inspect((), {}, None, 0).own_evidence == pytest.approx(3)


def test_the_engine_raises_before_it_changes_anything(build_engine):
    engine = build_engine()
    requests = [Request("b", region, {"region": region}) for region in ("east", "refused")]
    with pytest.raises(InvalidEvent, match="too many contexts"):
        engine.decide(requests, now=0)
    assert engine.advance(1000) == []
