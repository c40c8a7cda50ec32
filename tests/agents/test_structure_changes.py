"""`rebuild --set` and `retire` change one bandit while another serves."""

import threading
from contextlib import closing, contextmanager

import pytest
from logs import build_bandit
from service import COUNTRIES, ONE_ARM, STORES, Killed, kill_at_call, posteriors_match, wait_until

from banditstream import Engine
from banditstream.engine.fingerprint import compute_schema_fingerprint
from banditstream.kafka.fingerprints import list_fingerprint_conflicts
from banditstream.kafka.global_store import GlobalStore
from banditstream.kafka.producer import RecordProducer
from banditstream.kafka.queries import Inspector
from banditstream.kafka.restore import restore_store
from banditstream.kafka.topics import TopicAdmin
from banditstream.operations.bandit_migration import MigrationCoordinator
from banditstream.operations.new_levels import find_missing_top_level
from banditstream.state.store import FEED, MODEL, NODE
from banditstream.state.temporary_store import open_temporary_store


@contextmanager
def assert_uninterrupted_service(deployment):
    """Assert that the policy answers every request to the bandit `b` meanwhile."""
    sources, is_stopped = [], threading.Event()

    def send_requests():
        while not is_stopped.wait(0.2):
            sources.append(client.decide("b", timeout=30, fallback="a").source)

    with deployment.create_client() as client:
        (thread := threading.Thread(target=send_requests)).start()
        try:
            yield
        finally:
            is_stopped.set()
            thread.join()
    assert set(sources) == {"policy"}


def test_a_new_top_level_needs_a_name_and_stops_no_other_bandit(service, monkeypatch):
    deployment = service(STORES + ONE_ARM, partitions=3).start()
    requests = [
        {"bandit": "dose", "id": str(n), "context": {"store": f"s{n % 4}"}} for n in range(40)
    ]
    history = [r | {"time": 0, "action": n % 11, "reward": n % 3} for n, r in enumerate(requests)]
    with deployment.create_client() as client:
        client.observe(history)
        decisions = client.decide_many(requests)
    deployment.read("outcomes", min_count=40)

    deployment.configure(COUNTRIES + ONE_ARM)
    check_output = deployment.invoke("check", exit_code=1)
    assert "`levels` as store, not country, store;" in check_output
    assert "`shard_by` as store, not store" not in check_output
    refusal = deployment.invoke("rebuild", "dose", exit_code=1)
    assert "40 outcomes lack the top level `country`" in refusal and "--set country=NAME" in refusal
    assert "unknown level" in deployment.invoke("rebuild", "dose", "--set", "x=us", exit_code=1)
    assert "invalid name" in deployment.invoke("rebuild", "dose", "--set", "country=", exit_code=1)

    with assert_uninterrupted_service(deployment):
        with monkeypatch.context() as patch, pytest.raises(Killed):
            kill_at_call(patch, MigrationCoordinator, "convert_pages", 1)
            deployment.invoke("rebuild", "dose", "--set", "country=us")
        deployment.wait_for_problem("`banditstream rebuild dose` was interrupted")
        with deployment.create_client() as client:
            assert client.decide("b", timeout=30).source == "policy"
            assert client.decide("dose", baseline=3, timeout=30).action == 3
            assert client.decide("dose", fallback=1, timeout=30).is_fallback
            client.reward_many({"decision_id": d.decision_id, "reward": 1} for d in decisions[:20])
        deployment.invoke("rebuild", "dose", "--set", "country=us")
        deployment.wait_for_problem("`dose` has its rebuild's settings")

    # A worker may still restart with the earlier file.
    deployment.stop("a")
    deployment.configure(STORES + ONE_ARM)
    deployment.start().configure(COUNTRIES + ONE_ARM)
    with deployment.create_client() as client:
        client.reward_many({"decision_id": d.decision_id, "reward": 1} for d in decisions[20:])
        assert client.decide("dose", {"country": "fr", "store": "s1"}).source == "policy"
    history += [
        request | {"id": f"d{decision.id}", "time": 0, "action": decision.action, "reward": 1}
        for request, decision in zip(requests, decisions, strict=True)
    ]
    engine = Engine(deployment.config)
    engine.observe([row | {"context": {"country": "us"} | row["context"]} for row in history])
    with Inspector(deployment.config) as inspector:
        for path in [(), ("us",), ("us", "s1"), ("fr",)]:
            wait_until(
                lambda path=path: posteriors_match(inspector, engine, "dose", path, atol=1e-6), 20
            )


@pytest.mark.parametrize(
    ("levels", "crossed", "context", "expected"),
    [
        (["country", "store"], [], ["store"], "country"),
        (["region"], [], ["store"], "region"),
        (["store"], [["category", "brand"]], ["store", "brand"], "category"),
        (["region", "city", "store"], [], ["region", "store"], None),
        (["store"], [["brand"]], ["brand"], None),
        (["store"], [], [], None),
        ([], [], ["store"], None),
    ],
)
def test_a_missing_top_level_is_found_in_old_contexts(levels, crossed, context, expected):
    bandit = build_bandit(arms=["a"], levels=levels, crossed=crossed)
    assert find_missing_top_level(bandit, dict.fromkeys(context, "name")) == expected


def list_stored_kinds(deployment, bandit):
    """Of the bandit's records in the changelog, and in the pool."""
    admin = TopicAdmin(deployment.config.kafka)
    with open_temporary_store() as store:
        restore_store(admin, store, [0, 1], lambda: True)
        keys = [key for partition in (0, 1) for key, _ in store.iterate_partition(partition)]
    kinds = {key[2:3] for key in keys if key[3:].startswith(f"{bandit}\0".encode())}
    with closing(GlobalStore(admin, RecordProducer(admin.kafka))) as global_store:
        names = {
            *global_store.fingerprints,
            *global_store.definitions,
            *(key.bandit for key in global_store.aggregates),
        }
    return kinds | ({"pool"} if bandit in names else set())


def test_a_retired_bandit_leaves_no_model_and_a_rebuild_restores_it(service):
    deployment = service(STORES + ONE_ARM, partitions=2).start()
    with deployment.create_client() as client:
        client.reward(client.decide("dose", {"store": "s"}).decision_id, 1)
    deployment.invoke("pause", "dose")
    wait_until(lambda: list_stored_kinds(deployment, "dose") == {FEED, MODEL, NODE, "pool"})
    assert "nearest known is `dose`" in deployment.invoke("retire", "doze", exit_code=1)

    with assert_uninterrupted_service(deployment):
        assert "Remove it from" in deployment.invoke("retire", "dose")
        deployment.wait_for_problem("`dose` was retired")
    assert list_stored_kinds(deployment, "dose") == set()
    assert deployment.get_status().paused == []
    deployment.publish("requests", [{"bandit": "dose", "id": "1"}])
    assert "unknown bandit `dose`" in deployment.read("rejected", min_count=1)[0].reason

    deployment.invoke("rescale", "--partitions", 2, "--retire", "b")
    assert list_stored_kinds(deployment, "b") == set()
    deployment.wait_for_problem("`b` was retired")
    deployment.invoke("rebuild", "dose")
    wait_until(lambda: deployment.inspect("dose", "s").own_evidence == pytest.approx(1))


def test_a_conflict_is_given_in_the_configurations_terms():
    stored = {"b": compute_schema_fingerprint(build_bandit(arms=["a"], levels=["region"]))}
    conflicts = list_fingerprint_conflicts(stored, {"b": build_bandit(arms=["a"])})
    assert [conflict.partition(" with ")[2].partition(";")[0] for conflict in conflicts] == [
        "`levels` as region, not none",
        "`shard_by` as region, not none",
    ]
