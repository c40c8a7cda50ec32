"""Partitions, restarts, the cache and rescaling change nothing about the posterior."""

import numpy as np
import pytest
from learning import NOW, Workers, build_bandit, build_learner, make_sample, run_maintenance
from pooling_fixtures import (
    ARMS,
    LEVELS,
    PATHS,
    RANGE,
    generate_samples,
    list_actions,
    predict_all,
    predict_on_one_shard,
    repartition_nodes,
)

from banditstream.state import cache
from banditstream.state.store import (
    NODE,
    MemoryStore,
    Shard,
    build_prefix,
    get_prefix_upper_bound,
)


@pytest.mark.parametrize("shard_by", LEVELS)
@pytest.mark.parametrize("settings", [RANGE, ARMS])
def test_pooled_partitions_equal_one_shard(settings, shard_by):
    bandit = build_bandit(levels=LEVELS, shard_by=shard_by, **settings)
    samples = generate_samples(bandit, 400, offset=1e6)
    workers = Workers(bandit, 3, 8)
    for second in range(4):
        workers.learn(samples[second::4][::-1])
        workers.exchange(NOW + second)
    assert (
        np.abs(predict_all(bandit, workers.get_owner) - predict_on_one_shard(bandit, samples)).max()
        < 1e-7
    )

    regrouped = Workers(bandit, 2, 8, workers.store)
    regrouped.exchange(NOW)
    assert (
        np.abs(
            predict_all(bandit, regrouped.get_owner) - predict_on_one_shard(bandit, samples)
        ).max()
        < 1e-7
    )


def test_a_worker_without_samples_starts_from_the_others():
    bandit = build_bandit(levels=LEVELS, **RANGE)
    samples = [make_sample(bandit, ("1", "2", "0"), x, 50 + x * x) for x in np.linspace(0, 1, 20)]
    workers = Workers(bandit, 4, 4)
    workers.learn(samples)
    workers.exchange(NOW)
    assert predict_all(bandit, workers.get_owner) == pytest.approx(
        predict_on_one_shard(bandit, samples)
    )


def test_a_changed_aggregate_is_published_within_a_second_and_only_once():
    bandit = build_bandit(levels=LEVELS, **RANGE)
    learner = build_learner(bandit)
    for now in (NOW, NOW + 0.6):
        learner.learn(generate_samples(bandit, 20), now)
        assert learner.drain_global_updates(now)
    assert not learner.drain_global_updates(NOW + 5)


@pytest.mark.parametrize("settings", [RANGE, ARMS])
def test_a_rescale_keeps_the_posterior(settings):
    bandit = build_bandit(levels=LEVELS, **settings)
    samples, before = generate_samples(bandit, 300), Workers(bandit, 1, 2)
    before.learn(samples)
    store = before.store
    repartition_nodes(store, 5)
    [learner] = Workers(bandit, 1, 5, store).learners
    learner.rebuild_aggregates()
    learner.flush()
    after = Workers(bandit, 5, 5, store)
    after.exchange(NOW)
    assert predict_all(bandit, after.get_owner) == pytest.approx(
        predict_on_one_shard(bandit, samples), abs=1e-7
    )


@pytest.mark.parametrize("reward_type", ["real", "binary"])
@pytest.mark.parametrize("settings", [{}, {"arms": ["a", "b", "c"]}])
def test_restarts_and_evictions_give_the_same_posterior(settings, reward_type, monkeypatch):
    bandit = build_bandit(levels=LEVELS, reward_type=reward_type, half_life="2h", **settings)
    samples = generate_samples(bandit, 200, hours=3)

    def train_and_predict(should_restart):
        shard = Shard(MemoryStore())
        learner = build_learner(bandit, shard)
        for step in range(10):
            learner.learn(samples[step::10], NOW + 60 * step)
            learner.maintain(NOW + 60 * step)
            if should_restart:
                learner.flush()
                learner = build_learner(bandit, shard)
        return predict_all(bandit, lambda _: learner, NOW + 3600)

    uninterrupted = train_and_predict(should_restart=False)
    assert train_and_predict(should_restart=True) == pytest.approx(uninterrupted, abs=1e-7)
    monkeypatch.setattr(cache, "CACHE_BYTES", 20_000)
    assert train_and_predict(should_restart=False) == pytest.approx(uninterrupted, abs=1e-7)


def test_workers_agree_on_the_prior_that_one_shard_learns():
    bandit = build_bandit(levels=LEVELS)
    samples = generate_samples(bandit, 1500)
    single, workers = build_learner(bandit), Workers(bandit, 3, 6)
    single.learn(samples, NOW)
    single.fit_prior(NOW)
    workers.learn(samples)
    for second in range(60):
        workers.exchange(NOW + second)
    assert len({repr(learner.describe_prior()) for learner in workers.learners}) == 1
    assert workers.learners[2].describe_prior().spread == pytest.approx(
        single.describe_prior().spread, rel=0.15
    )


@pytest.mark.parametrize("worker_count", [1, 2])
def test_learning_continues_after_a_rebalance_between_rounds(worker_count):
    bandit = build_bandit(levels=LEVELS)
    samples, spreads = generate_samples(bandit, 1500), []
    for is_interrupted in (False, True):
        workers = Workers(bandit, 2, 4)
        workers.learn(samples)
        workers.exchange(NOW)
        if is_interrupted:
            table, workers = workers.table, Workers(bandit, worker_count, 4, workers.store)
            for learner in workers.learners:
                learner.merge_remote_updates(table)
        for second in range(1, 40):
            workers.exchange(NOW + second)
        spreads.append(workers.learners[0].describe_prior().spread)
    assert spreads[1] == pytest.approx(spreads[0], rel=0.1)


def test_the_statistics_of_workers_that_have_left_expire():
    bandit = build_bandit(arms=["a"], levels=["store"], half_life="1h")
    rng = np.random.default_rng(0)

    def learn_spread(workers, spread, now):
        levels = rng.normal(0, spread, 200)
        rows = [(str(store), rng.normal(levels[store])) for store in range(200) for _ in range(30)]
        workers.learn([make_sample(bandit, (store,), "a", y, time=now) for store, y in rows], now)
        for second in range(40):
            workers.exchange(now + second)
        return workers.learners[0].describe_prior().spread["store"]

    before = Workers(bandit, 8, 8)
    assert learn_spread(before, 2, NOW) == pytest.approx(2, rel=0.15)
    after = Workers(bandit, 2, 8, before.store)
    for learner in after.learners:
        learner.merge_remote_updates(before.table)
    assert learn_spread(after, 0.2, NOW + 40 * 3600) == pytest.approx(0.2, rel=0.25)


class CountingStore(MemoryStore):
    write_count = 0

    def write(self, changes):
        self.write_count += 1
        super().write(changes)


def test_an_idle_learner_writes_nothing():
    bandit = build_bandit(levels=LEVELS, reward_type="binary", half_life="1h")
    store = CountingStore()
    learner = build_learner(bandit, Shard(store))
    learner.learn(generate_samples(bandit, 200), NOW)
    run_maintenance(learner)
    learner.flush()
    learner.drain_global_updates(NOW)
    before = store.write_count
    for now in (NOW + 1, NOW + 1e5):
        learner.predict(PATHS[3], [0.5], {}, now)
        learner.maintain(now)
        learner.flush()
        assert not learner.drain_global_updates(now)
    assert store.write_count == before


@pytest.mark.parametrize("settings", [{}, {"arms": ["a", "b", "c"]}])
def test_contexts_that_have_decayed_away_leave_the_store(settings):
    bandit = build_bandit(levels=LEVELS, half_life="1h", **settings)
    shard, later = Shard(), NOW + 30 * 3600
    learner = build_learner(bandit, shard)
    learner.learn(generate_samples(bandit, 200), NOW)
    learner.learn(
        [make_sample(bandit, ("x", "y", "z"), list_actions(bandit)[0], 1, time=later)], later
    )
    run_maintenance(learner, later)
    learner.flush()
    stored = shard.store.scan(
        build_prefix(0, NODE), get_prefix_upper_bound(build_prefix(0, NODE)), 1000
    )
    assert len(stored) == (4 if bandit.arms else 2)  # with the two contexts' main effects
    assert learner.list_contexts((), "", 10) == [("x",)]
    assert learner.inspect((), {}, None, later).own_evidence == pytest.approx(1)


@pytest.mark.parametrize(
    "change",
    [
        {"half_life": "1d"},
        {"policy": "bayes_ucb"},
        {"payoff": "margin"},
        {"action": {"min": 0, "max": 1, "step": 0.1}},
        {"prior": {"spread": dict.fromkeys(["root", *LEVELS], 3), "length_scale": 0.5}},
    ],
)
def test_stored_evidence_follows_new_settings(change):
    old, new = (build_bandit(levels=LEVELS, **RANGE | overrides) for overrides in ({}, change))
    shard, samples = Shard(), generate_samples(old, 200)
    learner = build_learner(old, shard)
    learner.learn(samples, NOW)
    run_maintenance(learner)
    learner.flush()
    learner = build_learner(new, shard)
    run_maintenance(learner)
    assert predict_all(new, lambda _: learner) == pytest.approx(
        predict_on_one_shard(new, samples), abs=1e-7
    )
