"""The node cache evicts by recency, and its records restore the nodes."""

import numpy as np
import pytest
from learning import NOW, build_bandit, build_learner, make_constraints, make_sample

from banditstream.state import cache
from banditstream.state.records import pack_nodes, unpack_nodes
from banditstream.state.store import MemoryStore, Shard


class ReadRecordingStore(MemoryStore):
    def __init__(self):
        super().__init__()
        self.read_keys = []

    def get(self, keys):
        self.read_keys += keys
        return super().get(keys)


def test_a_full_cache_keeps_a_frequent_context_and_stays_bounded(monkeypatch):
    monkeypatch.setattr(cache, "CACHE_BYTES", 500_000)
    bandit, store = build_bandit(levels=["store"]), ReadRecordingStore()
    learner = build_learner(bandit, Shard(store))
    for index in range(400):
        paths = ("frequent",), (f"rare-{index}",)
        learner.learn([make_sample(bandit, path, 0.5, index % 3) for path in paths], NOW)
    assert sum(b"frequent" in key for key in store.read_keys) == 1
    assert 50 < learner.state.cache.slots.sharded_count < 100
    assert learner.inspect(("rare-0",), None, None, NOW).own_evidence == pytest.approx(1)


def test_contexts_that_are_only_requested_are_evicted_too(monkeypatch):
    monkeypatch.setattr(cache, "CACHE_BYTES", 50_000)
    bandit = build_bandit(levels=["region", "city", "store"])
    learner = build_learner(bandit)
    for index in range(300):
        learner.choose([make_constraints(bandit, (str(index), "city", "store"))], NOW)
    assert len(learner.state.cache.groups.indices) < 110
    assert learner.state.cache.replicated_context_count == 0


@pytest.mark.parametrize(
    ("weights", "max_bytes"),
    [([1.0], 500), ([1.0, 1.0], 900), ([1.0, -1.0, 1.0], 2500), ([1.0] * 30, 5000)],
)
def test_a_record_restores_its_node_and_is_small_for_few_samples(weights, max_bytes):
    bandit, rng = build_bandit(levels=["store"], reward_type="binary"), np.random.default_rng(0)
    learner = build_learner(bandit)
    samples = [make_sample(bandit, ("a",), rng.random(), 1.0, weight=w) for w in weights]
    learner.learn(samples, NOW)
    model, cells = learner.state.model, learner.state.cache.load_cells(samples[:1])
    nodes = model.forest.nodes
    expected = np.hstack([nodes.incoming[cells], nodes.outgoing[cells]])
    records = pack_nodes(model, cells)
    nodes.incoming[cells] = nodes.outgoing[cells] = 0
    unpack_nodes(model, cells, records)
    restored = np.hstack([nodes.incoming[cells], nodes.outgoing[cells]])
    assert restored == pytest.approx(expected, rel=0, abs=1e-12)
    assert len(records[0]) < max_bytes
