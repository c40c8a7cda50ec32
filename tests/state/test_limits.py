"""Replicated contexts are held by every worker, so their number is limited."""

import pytest
from learning import NAME, NOW, build_bandit

from banditstream import Config, Engine, InvalidEvent
from banditstream.state.contexts import MAX_REPLICATED_CONTEXTS


@pytest.mark.parametrize(
    ("hierarchies", "expected_hint"),
    [
        ({"levels": ["top", "store"]}, 'shard_by = "top"'),
        ({"levels": ["store"], "crossed": [["top"]]}, "put it in `levels`"),
    ],
)
def test_a_new_context_past_the_limit_is_refused_and_known_ones_are_served(
    hierarchies, expected_hint
):
    engine = Engine(Config(bandits={NAME: build_bandit(arms=["a"], **hierarchies)}))

    def build_event(number, **fields):
        context = {"top": str(number), "store": "s"}
        return {"bandit": NAME, "id": str(number), "context": context} | fields

    def observe(count):
        engine.observe([build_event(n, time=NOW, action="a", reward=1) for n in range(count)], NOW)

    with pytest.raises(InvalidEvent, match="limit of 10,000"):
        observe(2 * MAX_REPLICATED_CONTEXTS)
    assert engine.learners[NAME].state.cache.replicated_context_count == 0
    observe(MAX_REPLICATED_CONTEXTS)
    with pytest.raises(InvalidEvent, match=expected_hint):
        engine.decide([build_event(MAX_REPLICATED_CONTEXTS)], NOW)
    assert engine.decide([build_event(7)], NOW)[0].action == "a"
