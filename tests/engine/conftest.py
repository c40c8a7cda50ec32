import pytest

from banditstream import Config, Engine
from banditstream.engine.state import State
from banditstream.state import memory_pending
from banditstream.state.store import Shard

PRICE = {
    "levels": ["region", "city", "store"],
    "action": {"min": 5.0, "max": 30.0, "step": 0.5},
    "reward_type": "binary",
    "reward_window": "10m",
}


@pytest.fixture(scope="module", params=["objects", "serialized", "stored"])
def build_engine(request):
    """Makes an engine whose bandit `b` is PRICE with some settings changed; None removes one.

    Its pending decisions are an `Engine`'s, below or above MAX_DECODED_ROWS, or a worker's.
    """

    def build(**changes):
        settings = {key: value for key, value in (PRICE | changes).items() if value is not None}
        engine = Engine(Config.from_dict({"bandits": {"b": settings}}), seed=0)
        if request.param == "stored":
            engine._state = State(engine.config, Shard(), seed=0)
            engine.learners = engine._state.learners
        return engine

    with pytest.MonkeyPatch.context() as patch:
        if request.param == "serialized":
            patch.setattr(memory_pending, "MAX_DECODED_ROWS", 0)
        yield build
