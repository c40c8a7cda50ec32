"""Decisions from copied posteriors, against those of the learner that they were copied from."""

import random
import time

import numpy as np
import pytest

from banditstream import Config, Engine
from banditstream.engine.learner import Learner
from banditstream.kafka.posteriors import PosteriorResponse, ResponseAssembler, split_response
from banditstream.local import model_copy
from banditstream.local.copy_learner import CopyLearner, load_kernels
from banditstream.local.model_copy import ModelCopy, build_last_substitute
from banditstream.local.refresh import ROUND_SECONDS, RefreshPlanner
from banditstream.state import posteriors
from banditstream.state.store import Shard
from banditstream_schemas import Request, UserError
from banditstream_schemas.validation import EventValidator

NOW = 1000.0
ARMS = list("abcde")
RANGE = {"min": 5.0, "max": 30.0, "step": 0.5}
FEATURES = {"age": {"min": 18, "max": 90}, "device": {"values": ["phone", "pc"], "default": "pc"}}
COMMON = {"levels": ["region", "store"], "reward_type": "binary", "reward_window": 10}
AGE = {"features": {"age": 30}}
LENGTHS = {arm: {"length": index} for index, arm in enumerate([*ARMS, "new"])}
CASES = {
    "margin": ({"action": RANGE, "payoff": "margin"}, {"cost": 9.0, "max": 22.0}),
    "listed amounts": ({"action": RANGE}, {"allowed": [7.0, 9.5, 12.0]}),
    "rounded": (
        {"action": {"min": 5.0, "max": 30.0, "round_to": 0.05}, "features": FEATURES},
        AGE | {"min": 6.02},
    ),
    "real": ({"action": RANGE, "reward_type": "real", "missing_reward": 0}, {}),
    "crossed": ({"action": RANGE, "reward_type": "count", "crossed": [["brand"]]}, {}),
    "ucb": ({"action": RANGE, "policy": "bayes_ucb"}, {}),
    "arms": ({"arms": ARMS, "features": FEATURES}, AGE),
    "list": ({"arms": ARMS}, {"count": 3, "allowed": ["e", "a", "c", "b"]}),
    "beta": ({"arms": ARMS, "levels": []}, {"allowed": ["d", "b", "a"]}),
    "ucb1": ({"arms": ARMS, "policy": "ucb1"}, {}),
    "open beta": ({"arms": "open", "levels": []}, {"allowed": ["d", "new", "a"]}),
    "arm features": (
        {"arms": "open", "arm_features": {"length": {"min": 0, "max": 5}}, "features": FEATURES},
        AGE | {"allowed": ["d", "new", "a"], "arm_features": LENGTHS},
    ),
}


def build_context(bandit, region, store):
    names = {"region": f"r{region}", "store": f"s{store}", "brand": f"b{store % 2}"}
    return {level: names[level] for level in bandit.all_levels}


def train_engine(settings, store_count=6):
    engine, rng = Engine(Config.from_dict({"bandits": {"b": COMMON | settings}})), random.Random(0)
    bandit, observations = engine.config.bandits["b"], []
    for index in range(60 * store_count):
        store = rng.randrange(store_count)
        action = rng.uniform(8, 20) if bandit.action else rng.choice(ARMS)
        observations.append(
            {
                "bandit": "b",
                "id": str(index),
                "time": NOW,
                "context": build_context(bandit, store % 2, store),
                "features": {"age": rng.uniform(18, 90)} if bandit.features else {},
                "arm_features": {action: LENGTHS[action]} if bandit.arm_features else {},
                "action": action,
                "reward": rng.random() < 0.2 + 0.1 * (store % 6),
            }
        )
    engine.observe(observations, now=NOW)
    return engine


def load_contexts(copy, learner, contexts):
    """Through the records of the answers topic."""
    assembler = ResponseAssembler()
    for block in learner.export_posteriors(contexts, NOW):
        records = split_response(PosteriorResponse("", "b", {}, 0, 0.0, block=block))
        *incomplete, response = [assembler.add_record(*record) for record in records.items()]
        assert not any(incomplete)
        copy.update("b", response.block, time.monotonic())


def load_missing(copy, learner):
    load_contexts(copy, learner, [context for _, context in copy.missing])


def create_copy(engine, max_count=100):
    copy = ModelCopy(engine.config.bandits, max_count, max_age=1.0)
    load_missing(copy, engine.learners["b"])
    return copy


@pytest.mark.parametrize(("settings", "fields"), CASES.values(), ids=CASES)
def test_a_copy_draws_exactly_what_the_learner_draws(settings, fields):
    engine = train_engine(settings)
    bandit, learner = engine.config.bandits["b"], engine.learners["b"]
    copy, validator = create_copy(engine), EventValidator(engine.config.bandits, 1)
    load_kernels(bandit)
    local = CopyLearner(bandit, lambda context: copy.get_entry("b", context), None)
    contexts = [build_context(bandit, store % 2, store) for store in range(8)]
    for seed, context in enumerate([*contexts, {}] * 2):
        request = [validator.validate_request(Request("b", "1", context, **fields)).constraints]
        load_contexts(copy, learner, [(request[0].path, request[0].crossed)])
        learner._rng, local._rng = np.random.default_rng(seed), np.random.default_rng(seed)
        assert local.choose(request, NOW) == learner.choose(request, NOW)
        assert local.select_best_actions(request, NOW) == learner.select_best_actions(request, NOW)
    assert not copy.miss_count


@pytest.mark.parametrize("case", ["margin", "arms", "crossed"])
def test_a_substitute_has_the_posterior_of_a_new_context(case):
    engine = train_engine(CASES[case][0])
    bandit, learner, copy = engine.config.bandits["b"], engine.learners["b"], create_copy(engine)
    crossed = (("b1",),) * len(bandit.crossed)
    known_contexts, cursor = learner.scan_contexts(b"", 0)
    assert (len(known_contexts), cursor) == (6, b"")
    copy.add_known("b", known_contexts)
    load_missing(copy, learner)
    for path in (("r1", "new"), ("new", "new")):
        (block,) = learner.export_posteriors([(path, crossed)], NOW)
        substitute = copy.get_entry("b", (path, crossed))
        np.testing.assert_allclose(np.frombuffer(substitute.values), np.frombuffer(block.values[0]))
        assert ("b", (path, crossed)) in copy.missing
    assert copy.miss_count == 2


def test_a_listing_has_pages_and_a_large_response_has_chunks(monkeypatch):
    monkeypatch.setattr(posteriors, "_KEYS_PER_SCAN", 7)
    monkeypatch.setattr("banditstream.state.records._CHUNK_BYTES", 500)
    engine = train_engine({"arms": ARMS})
    learner, copy, cursors = engine.learners["b"], create_copy(engine), [b""]
    while len(cursors) == 1 or cursors[-1]:
        contexts, cursor = learner.scan_contexts(cursors[-1], 0)
        copy.add_known("b", contexts)
        cursors.append(cursor)
    load_missing(copy, learner)
    assert len(cursors) > 4
    assert {(f"r{store % 2}", f"s{store}") for store in range(6)} < {c[0] for _, c in copy.entries}


def test_a_shard_exports_only_its_own_contexts():
    bandit = Config.from_dict({"bandits": {"b": COMMON | {"arms": ARMS}}}).bandits["b"]
    contexts = [(("r", str(store)), ()) for store in range(20)]
    first, second = (
        Learner("b", bandit, Shard(owned=frozenset({p}), partitions=2), None)
        .export_posteriors(contexts, NOW)[0]
        .contexts
        for p in range(2)
    )
    assert sorted(first + second) == sorted(contexts)


def test_arms_beyond_the_size_limit(monkeypatch):
    monkeypatch.setattr(posteriors, "MAX_CONTEXT_BYTES", 4 * 8 * 8)
    with pytest.raises(UserError, match="the arms of one context take over"):
        create_copy(train_engine({"arms": ARMS}))
    engine = train_engine({"arms": "open"})
    event = {"bandit": "b", "id": "z", "time": NOW + 9, "action": "z", "reward": 1}
    engine.observe([event], now=NOW + 9)
    (entry,) = create_copy(engine).entries.values()
    assert (len(entry.header.arm_rows), "z" in entry.header.arm_rows) == (4, True)


@pytest.mark.parametrize("limit", ["count", "bytes"])
def test_the_least_recently_used_context_is_evicted(limit, monkeypatch):
    engine = train_engine({"action": RANGE})
    copy = create_copy(engine, max_count=3 if limit == "count" else 100)
    if limit == "bytes":
        monkeypatch.setattr(model_copy, "MAX_BYTES", 4 * copy.byte_count)
    for name in "abcad":
        copy.get_entry("b", ((name,), ()))
        load_contexts(copy, engine.learners["b"], [((name,), ())])
    load_contexts(copy, engine.learners["b"], [(("of another client",), ())])
    last = build_last_substitute(engine.config.bandits["b"])
    assert {context[0] for _, context in copy.entries} == {("a",), ("c",), ("d",), last[0]}
    for index in range(1000):
        copy.get_entry("b", ((str(index), "s"), ()))
    assert len(copy.missing) <= 101


def test_refreshes_reach_every_context_and_throttle_an_unresponsive_partition():
    engine = train_engine({"action": RANGE})
    copy = create_copy(engine, max_count=3000)
    contexts = {(("r", str(store)), ()) for store in range(3000)}
    load_contexts(copy, engine.learners["b"], list(contexts))
    planner = RefreshPlanner(engine.config.bandits, copy, "client", interval=1.0)
    planner.set_partition_count(2)
    start, queries = time.monotonic(), {0: [], 1: []}
    for now in start + ROUND_SECONDS * np.arange(200):
        for query in planner.plan_queries(now):
            queries[query.partition].append(query)
        planner.record_response(PosteriorResponse("client", "b", {}, 0, now), now)
    learner = Learner("b", engine.config.bandits["b"], Shard(partitions=2), None)
    owned = [c for block in learner.export_posteriors(contexts, NOW) for c in block.contexts]
    requested = [context for query in queries[0] for context in query.contexts]
    assert set(owned) <= set(requested)
    assert len(requested) < 3 * len(owned)  # A sweep of this many takes over 4 of the 10 seconds.
    late_queries = [query for query in queries[1] if query.sent_at > queries[1][0].sent_at + 0.6]
    assert 3 < len(late_queries) < 8
    assert not any(query.contexts for query in late_queries)
    planner.record_response(PosteriorResponse("client", "b", {}, 1, late_queries[0].sent_at), now)
    assert any(query.contexts for query in planner.plan_queries(now + 5) if query.partition == 1)
