"""Between snapshots, the journal restores every sample exactly once."""

import numpy as np
import pytest
from learning import NAME, NOW, Workers, build_bandit, build_learner
from pooling_fixtures import (
    ARMS,
    LEVELS,
    RANGE,
    generate_samples,
    predict_all,
    predict_on_one_shard,
    repartition_nodes,
)

from banditstream.state import cache
from banditstream.state.keys import JOURNAL_PAGE
from banditstream.state.model_state import fold_journals
from banditstream.state.store import (
    MODEL,
    MemoryStore,
    Shard,
    build_bandit_prefix,
    get_key_partition,
)


class RecordingStore(MemoryStore):
    written_bytes = 0

    def write(self, changes):
        self.written_bytes += sum(len(key) + len(value or b"") for key, value in changes.items())
        super().write(changes)


def build_store(entries):
    store = MemoryStore()
    store.write(entries)
    return store


def has_journal(store, partition_count):
    prefixes = [build_bandit_prefix(p, MODEL, NAME) + JOURNAL_PAGE for p in range(partition_count)]
    return any(key.startswith(tuple(prefixes)) for key in store.copy_entries())


def learn_in_batches(workers, samples, batch_size):
    for start in range(0, len(samples), batch_size):
        workers.learn(samples[start : start + batch_size])
        workers.exchange(NOW)


def predict_after_restart(bandit, store, partition_count, worker_count=1):
    workers = Workers(bandit, worker_count, partition_count, store)
    workers.exchange(NOW)
    return predict_all(bandit, workers.get_owner)


@pytest.mark.parametrize("cache_bytes", [cache.CACHE_BYTES, 100_000])
@pytest.mark.parametrize("settings", [RANGE, ARMS])
def test_a_crash_after_any_flush_keeps_the_posterior(settings, cache_bytes, monkeypatch):
    monkeypatch.setattr(cache, "CACHE_BYTES", cache_bytes)
    bandit = build_bandit(levels=LEVELS, **settings)
    samples = generate_samples(bandit, 300, offset=1e3)
    workers = Workers(bandit, 2, 4)
    journal_count = 0
    for start in range(0, 300, 15):
        learn_in_batches(workers, samples[start : start + 15], 5)
        journal_count += has_journal(workers.store, 4)
        store = build_store(workers.store.copy_entries())
        expected = predict_on_one_shard(bandit, samples[: start + 15])
        for worker_count in (3, 1):
            assert predict_after_restart(bandit, store, 4, worker_count) == pytest.approx(
                expected, abs=1e-7
            )
    assert journal_count


def test_a_replay_that_committed_on_some_partitions_can_be_run_again():
    bandit = build_bandit(levels=LEVELS, **RANGE)
    samples, workers = generate_samples(bandit, 200), Workers(bandit, 1, 4)
    learn_in_batches(workers, samples, 20)
    before = workers.store.copy_entries()
    Workers(bandit, 1, 4, workers.store).learners[0].flush()
    entries = {key: value for key, value in before.items() if get_key_partition(key) < 2}
    entries |= {k: v for k, v in workers.store.copy_entries().items() if get_key_partition(k) >= 2}
    store = build_store(entries)
    assert has_journal(store, 4)
    assert predict_after_restart(bandit, store, 4) == pytest.approx(
        predict_on_one_shard(bandit, samples), abs=1e-7
    )


@pytest.mark.parametrize("is_folded", [False, True])
def test_a_rescale_keeps_the_journaled_samples(is_folded):
    bandit = build_bandit(levels=LEVELS, **RANGE)
    samples, workers = generate_samples(bandit, 200), Workers(bandit, 1, 2)
    learn_in_batches(workers, samples, 20)
    store = workers.store
    assert has_journal(store, 2)
    if is_folded:
        fold_journals(store, NAME, bandit, 5)
        assert not has_journal(store, 2)
    repartition_nodes(store, 5)
    [learner] = Workers(bandit, 1, 5, store).learners
    learner.rebuild_aggregates()
    learner.flush()
    assert predict_after_restart(bandit, store, 5, 5) == pytest.approx(
        predict_on_one_shard(bandit, samples), abs=1e-7
    )


@pytest.mark.parametrize("settings", [{}, {"arms": ["a", "b", "c"]}])
def test_replayed_binary_samples_are_fitted_to_nearly_the_same_posterior(settings):
    bandit = build_bandit(levels=LEVELS, reward_type="binary", half_life="2h", **settings)
    workers = Workers(bandit, 1, 4)
    learn_in_batches(workers, generate_samples(bandit, 1000, hours=3), 20)
    assert has_journal(workers.store, 4)
    expected = predict_all(bandit, workers.get_owner)
    restored = predict_all(bandit, Workers(bandit, 1, 4, workers.store).get_owner)
    assert np.abs((restored - expected) / expected[:, 1:]).max() < 0.1


def test_the_bytes_written_for_a_sample_are_bounded():
    bandit, store = build_bandit(levels=LEVELS, reward_type="binary"), RecordingStore()
    samples, learner = generate_samples(bandit, 1000), build_learner(bandit, Shard(store))
    learner.learn(samples, NOW)
    learner.flush()
    store.written_bytes = 0
    for start in [*range(0, 1000, 50)] * 10:
        learner.learn(samples[start : start + 50], NOW)
        learner.maintain(NOW)
        learner.flush()
    assert store.written_bytes / 10_000 < 250
