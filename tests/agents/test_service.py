"""The service end to end, on real Kafka."""

import json
import math
import shutil
import signal
import subprocess
import time
from contextlib import closing

import msgspec
import pytest
from broker import build_java_command
from confluent_kafka.cimpl import NewPartitions
from service import FIXED_PRIOR, build_pricing_toml, wait_until

from banditstream.kafka.global_store import GlobalStore
from banditstream.kafka.producer import RecordProducer
from banditstream.kafka.topics import TopicAdmin
from banditstream_schemas.keys import build_record_key

STORE = {"region": "east", "city": "boston", "store": "s17"}


def build_request(id, city="boston", **fields):
    context = STORE | {"city": city}
    return {"bandit": "price", "id": str(id), "context": context, "cost": 4, **fields}


def get_statuses(outcomes):
    return {outcome.id: outcome.status for outcome in outcomes}


def test_plain_msgpack_with_another_partitioner_is_answered_and_joined(service):
    deployment = service(build_pricing_toml("6s"), partitions=8).start()
    for index in range(12):
        key = build_record_key("price", deployment.config.bandits["price"], ("east", f"c{index}"))
        deployment.publish(
            "requests", [msgspec.msgpack.encode(build_request(index, f"c{index}"))], key=key
        )
    actions = deployment.read("actions", min_count=12)
    sold = [action for action in actions if int(action.id) % 2]
    deployment.publish(
        "rewards", [{"decision_id": a.decision_id, "reward": 1} for a in sold], key=b"x"
    )

    expected = {str(index): "rewarded" if index % 2 else "defaulted" for index in range(12)}
    assert get_statuses(deployment.read("outcomes", min_count=12)) == expected
    assert any(True for _ in deployment.read_records("forwards"))
    assert deployment.stop("a") == 0


def test_json_from_kafkas_console_producer_is_answered_and_joined(service, kafka_tools):
    deployment = service(
        build_pricing_toml("1h") + 'missing_reward = "skip"', kafka='encoding = "json"'
    ).start()

    def produce_with_console_tool(topic, events):
        broker_options = ["--bootstrap-server", deployment.config.kafka.brokers]
        command = build_java_command(
            "org.apache.kafka.tools.ConsoleProducer", *broker_options, "--topic", topic
        )
        subprocess.run(command, input="\n".join(map(json.dumps, events)), text=True, check=True)

    produce_with_console_tool(
        deployment.config.kafka.topic("requests"), [build_request(i, f"c{i}") for i in range(8)]
    )
    deployment.read("actions", min_count=8)
    actions = [json.loads(record.value()) for record in deployment.read_records("actions")]
    rewards = [{"decision_id": action["decision_id"], "reward": 1} for action in actions]
    produce_with_console_tool(deployment.config.kafka.topic("rewards"), rewards)
    assert get_statuses(deployment.read("outcomes", min_count=8)) == {
        str(i): "rewarded" for i in range(8)
    }


def test_requests_are_answered_however_their_producer_compresses(service):
    deployment = service(build_pricing_toml("1h")).start()
    codecs = ["gzip", "snappy", "lz4", "zstd"]
    for codec in codecs:
        # A batch that compression would not shrink is sent as it is.
        event = build_request(codec, tags={"padding": "x" * 1000})
        deployment.publish("requests", [event], compression=codec)

    assert {action.id for action in deployment.read("actions", min_count=4)} == set(codecs)


def test_invalid_events_are_rejected_and_the_rest_of_their_batch_is_served(service):
    deployment = service(build_pricing_toml("1s")).start()
    observation = build_request("o", time=4.1e9, action=9, reward=1)
    del observation["cost"]
    invalid_events = {
        "requests": {
            b"\xc1": "not a map in msgpack",
            None: "not a map in msgpack",
            json.dumps(build_request("json")).encode(): "not a map in msgpack",
            deployment.codec.encode(build_request("nan", max=float("nan"))): "`max`",
            deployment.codec.encode(build_request("who", bandit="prize")): "unknown bandit `prize`",
            deployment.codec.encode(
                build_request("gap", context={"store": "s"})
            ): "`context` lacks `region`",
            deployment.codec.encode(build_request("reply", reply=99)): "`reply` must be below 4",
            b"x" * 900_000: "the limit is 262,144",
        },
        "rewards": {
            deployment.codec.encode(
                {"decision_id": "000000011:price:x", "reward": 1}
            ): "matches no open",
            deployment.codec.encode({"decision_id": "000000011:price:x", "reward": 7}): "0 or 1",
            deployment.codec.encode(observation): "`time` 4100000000 is in the future",
        },
    }
    deployment.publish(
        "requests",
        [build_request("first"), *invalid_events["requests"], build_request("last")],
        partition=0,
    )
    deployment.publish("rewards", invalid_events["rewards"], partition=1)

    rejections = deployment.read("rejected", min_count=11)
    for topic, events in invalid_events.items():
        topic_rejections = sorted(
            (r for r in rejections if r.topic.endswith(topic)), key=lambda r: r.offset
        )
        for rejection, (data, reason) in zip(topic_rejections, events.items(), strict=True):
            assert reason in rejection.reason
            assert rejection.original == (data or b"")[:262_144]
    assert {"nan", "who", "gap", "reply", "o"} <= {rejection.id for rejection in rejections}
    causes = {"malformed": 4, "unknown_bandit": 1, "too_large": 1, "unmatched": 1, "invalid": 4}
    wait_until(lambda: deployment.get_metric("a", "rejections_total") == causes, 5)
    # Nothing more is published: the windows must close on an idle stream.
    assert get_statuses(deployment.read("outcomes", min_count=2)) == {
        "first": "defaulted",
        "last": "defaulted",
    }


def test_a_backlog_of_rewards_keeps_windows_open(service):
    deployment = service(build_pricing_toml("5s")).start()
    with deployment.create_client() as client:
        early, late = (client.decide("price", STORE, cost=4, id=id) for id in ("early", "late"))
    decision_time = time.time()
    deployment.stop("a", signal.SIGKILL)
    # The reward waits behind a backlog, on a partition that must forward it.
    other_partition = (int(early.decision_id[:8], 16) + 1) % 4
    backlog = [b"junk"] * 30_000
    reward = {"decision_id": early.decision_id, "reward": 1}
    deployment.publish("rewards", [*backlog, reward], partition=other_partition)
    time.sleep(max(0, decision_time + 5.1 - time.time()))
    deployment.publish("rewards", [{"decision_id": late.decision_id, "reward": 1}])

    deployment.start()
    assert get_statuses(deployment.read("outcomes", min_count=2)) == {
        "early": "rewarded",
        "late": "defaulted",
    }


def test_restarts_keep_the_posterior_and_the_pending_decisions(service):
    settings = build_pricing_toml("7d") + 'missing_reward = "skip"\nhalf_life = "never"\n'
    deployment = service(settings + FIXED_PRIOR).start()
    with deployment.create_client() as client:
        decisions = client.decide_many([build_request(i, f"c{i % 5}") for i in range(103)])
        for decision in decisions[3:]:
            client.reward(decision.decision_id, decision.action < 15)
    deployment.read("outcomes", min_count=100)

    for number, should_delete_state in enumerate([False, True]):
        before = deployment.wait_for_stable_posterior("price", "east", "c1", "s17")
        exit_code = deployment.stop("a", signal.SIGKILL if should_delete_state else signal.SIGTERM)
        assert exit_code == (-signal.SIGKILL if should_delete_state else 0)
        if should_delete_state:
            shutil.rmtree(deployment.directory / "a")
        deployment.start()
        assert deployment.wait_for_stable_posterior("price", "east", "c1", "s17") == pytest.approx(
            before, abs=1e-6
        )
        assert sum(row.pending for row in deployment.get_status().partitions) == 103
        with deployment.create_client() as client:
            assert client.decide_many([build_request(number, f"c{number}")]) == [decisions[number]]
            client.reward_many([{"decision_id": decisions[number].decision_id, "reward": 1}] * 2)
        assert (
            get_statuses(deployment.read("outcomes", min_count=101 + number))[str(number)]
            == "rewarded"
        )
    assert len(deployment.read("outcomes")) == 102


def test_a_changed_configuration_is_accepted_or_refused_by_name(service):
    deployment = service(build_pricing_toml("1h")).start()
    with deployment.create_client() as client:
        decision = client.decide("price", STORE, cost=4, id="1")
    deployment.stop("a")

    deployment.configure(build_pricing_toml("1h").replace("30.0", "40.0"))
    for command in ("run", "check"):
        result = deployment.run(command, check=False)
        assert result.returncode == 1
        assert "banditstream rebuild price" in result.stdout + result.stderr
        assert "Traceback" not in result.stderr

    deployment.configure('encoding = "json"\n' + build_pricing_toml("1h"))
    assert 'encoding = "msgpack"' in deployment.run("run", check=False).stderr

    deployment.configure(
        build_pricing_toml("2h").replace("0.5", "0.25") + 'policy = "bayes_ucb"\nhalf_life = "1d"'
    )
    with deployment.start().create_client() as client:
        assert client.decide("price", STORE, cost=4, id="1") == decision
    assert "suits it" in deployment.run("check").stdout


def test_expired_input_is_reported_and_the_rest_is_served(service):
    deployment = service(build_pricing_toml("3s"))
    admin = TopicAdmin(deployment.config.kafka)
    admin.create_topics(deployment.config)
    deployment.publish("requests", map(build_request, range(5)), partition=2)
    admin.delete_records(("requests", 2), 3)
    wait_until(lambda: admin.get_beginning_offsets([("requests", 2)])["requests", 2] == 3)

    deployment.start()
    assert {action.id for action in deployment.read("actions", min_count=2)} == {"3", "4"}
    assert [r.reason for r in deployment.read("rejected")] == [
        "offsets 0 to 2 expired before they were read"
    ]
    assert "offsets 0 to 2 expired" in deployment.read_log("a")


def test_a_waiting_worker_reports_its_backlog_and_nothing_stale(service):
    deployment = service(build_pricing_toml("1h"), partitions=2).start()
    wait_until(lambda: deployment.get_metric("a", "dead_reward_feeds") == {"price": 0})
    with closing(
        GlobalStore(TopicAdmin(deployment.config.kafka), RecordProducer(deployment.config.kafka))
    ) as global_store:
        global_store.publish(
            msgspec.structs.replace(
                global_store.partition_map, active_migration="banditstream rescale"
            )
        )
        global_store.catch_up()
    wait_until(lambda: deployment.get_metric("a", "partitions") == {"": 0})
    deployment.publish("requests", map(build_request, range(7)))
    wait_until(lambda: deployment.get_metric("a", "lag") == {"": 7}, 10)
    assert deployment.get_metric("a", "dead_reward_feeds") == {}
    assert math.isnan(deployment.get_metric("a", "closing_delay_seconds")[""])


@pytest.mark.parametrize("topics", [["requests"], ["requests", "rewards", "forwards"]])
def test_manually_added_partitions_only_forward(service, topics):
    deployment = service(build_pricing_toml("1h"), partitions=2).start()
    requests = [build_request(i, f"c{i}") for i in range(20)]
    with deployment.create_client() as client:
        decisions = client.decide_many(requests)
    admin = TopicAdmin(deployment.config.kafka)
    new_partitions = [NewPartitions(deployment.config.kafka.topic(topic), 5) for topic in topics]
    for future in admin.admin.create_partitions(new_partitions).values():
        future.result()
    wait_until(lambda: len(deployment.get_status().partitions) == 5)
    deployment.wait_until_serving()

    with deployment.create_client() as client:
        assert client.decide_many(requests, timeout=30) == decisions
    assert "rescale --partitions 5" in deployment.run("check", check=False).stdout
    deployment.run("rescale", "--partitions", 5)
    with deployment.create_client() as client:
        assert client.decide_many(requests, timeout=30) == decisions
    assert "cannot remove" in deployment.run("rescale", "--partitions", 3, check=False).stderr


def test_many_long_named_arms_can_be_inspected_and_retired(service):
    arms = json.dumps([f"{number:080d}" for number in range(10_000)])
    wide_bandit = f'[bandits.wide]\narms = {arms}\nreward_type = "binary"\nreward_window = 1\n'
    deployment = service(build_pricing_toml("3s") + wide_bandit, partitions=1).start()
    assert len(deployment.inspect("wide").actions) == 5000
    deployment.stop("a")
    deployment.configure(build_pricing_toml("3s"))
    assert "--retire wide" in deployment.run("rescale", "--partitions", 2, check=False).stderr
    deployment.run("rescale", "--partitions", 1, "--retire", "wide")
    deployment.run("rescale", "--partitions", 3)


def test_a_slow_rebalance_does_not_start_another(service):
    deployment = service(build_pricing_toml("1h")).start("a", "b")
    deployment.environment["BANDITSTREAM_SESSION_SECONDS"] = "8"
    deployment.start("c").stop("c", signal.SIGKILL)
    deployment.start("d")  # The others wait in the rebalance until c's session ends.
    assert "IllegalGeneration" not in deployment.read_log("a") + deployment.read_log("b")
