"""A service whose events are in Avro, on real Kafka, with a stand-in for the registry."""

import polars as pl
import pytest
from loopback_servers import SchemaRegistry
from service import ONE_ARM, wait_until

from banditstream.kafka.topics import TopicAdmin

TAGS = {"basket": [1, {"sku": "x"}], "is_new": True}


@pytest.fixture
def registry():
    with SchemaRegistry() as registry:
        yield registry


def test_avro_through_a_crash_and_an_outage_of_the_registry(service, registry, tmp_path):
    deployment = service(ONE_ARM, partitions=2, kafka=registry.build_avro_settings())
    requests_topic = deployment.config.kafka.topic("requests")

    # The outcome is committed but not produced, so the next worker must encode it from its page.
    deployment.use_seams("exit_before_outcomes")
    with deployment.start().create_client() as client:
        client.reward(client.decide("b", tags=TAGS).decision_id, 1)
    assert deployment.workers.pop("a").wait(60) == 1
    assert deployment.read("outcomes") == []
    deployment.use_seams()
    (outcome,) = deployment.start().read("outcomes", min_count=1)
    assert (outcome.status, outcome.tags) == ("rewarded", TAGS)

    fields = {"id": "long", "bandit": "string", "unit": ["null", "string"]}
    valid, invalid = (
        registry.encode_with_own_schema(fields, {"id": 7, "bandit": bandit}, requests_topic)
        for bandit in ("b", "c")
    )
    registry.failure = (503, b"unavailable")
    deployment.publish("requests", [valid], partition=0)
    deployment.publish("requests", [valid, invalid, b"not avro"], partition=1)
    deployment.wait_for_problem("Schema Registry")
    assert (len(deployment.read("actions")), deployment.read("rejected")) == (1, [])
    registry.failure = None
    rejections = deployment.read("rejected", min_count=2)
    assert [(r.id, r.original) for r in rejections] == [("7", invalid), (None, b"not avro")]
    assert "unknown bandit `c`" in rejections[0].reason
    assert "7" in [action.id for action in deployment.read("actions", min_count=2)]
    deployment.read("outcomes", min_count=2)

    deployment.invoke("export", tmp_path / "log.parquet")
    assert sorted(pl.read_parquet(tmp_path / "log.parquet")["status"]) == ["defaulted", "rewarded"]
    deployment.invoke("import", tmp_path / "log.parquet")
    outcomes = deployment.read("outcomes", min_count=4)
    assert sorted(o.reward for o in outcomes if o.status == "observed") == [0, 1]
    wait_until(lambda: not deployment.get_status().problems)
    assert "suits it" in deployment.invoke("check")
    assert registry.PASSWORD not in deployment.read_log("a")


def test_a_client_falls_back_until_it_reaches_the_registry(service, registry):
    deployment = service(ONE_ARM, partitions=1, kafka=registry.build_avro_settings())
    TopicAdmin(deployment.config.kafka).create_topics(deployment.config)
    registry.failure = (503, b"unavailable")
    with deployment.create_client() as client:
        assert client.decide("b", fallback="a", timeout=0.1).decision_id is None
        with pytest.raises(TimeoutError, match="Schema Registry"):
            client.decide("b", timeout=0.1)
        registry.failure = None

        def publish_request():
            client.decide("b", fallback="a", timeout=0.1)
            return list(deployment.read_records("requests"))

        assert deployment.codec.request(wait_until(publish_request)[0].value()).bandit == "b"
