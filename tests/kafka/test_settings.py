"""The [kafka] table: its errors, its secrets, and the librdkafka settings that it gives."""

import asyncio
import sys
import tomllib

import pytest
from aiokafka import AIOKafkaClient
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.record.memory_records import MemoryRecords
from click.testing import CliRunner
from confluent_kafka.admin import NewTopic
from service import ONE_ARM

from banditstream.commands.check import command as check_command
from banditstream.kafka.producer import RecordProducer, build_batching_settings
from banditstream.kafka.settings import build_connection_settings, build_consumer_settings
from banditstream.kafka.topics import TopicAdmin
from banditstream_schemas import Config, ConfigError, Kafka
from banditstream_schemas.errors import format_unknown_name

OAUTH = 'sasl = "OAUTHBEARER"\noauth.token_url = "http://127.0.0.1:1"\noauth.client_id = "c"\n'
MSK = 'sasl = "AWS_MSK_IAM"\ntls = true\n'
AVRO = 'encoding = "avro"\n'


def parse_kafka(text):
    return Config.from_dict(tomllib.loads(f"[kafka]\n{text}\n{ONE_ARM}")).kafka


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('"client.rack" = "a"', r"key `client.rack`; librdkafka's settings go in \[kafka.options]"),
        ('client.rack = "a"', r"key `client.rack`; librdkafka's settings go in \[kafka.options]"),
        ('zone = "a"', "unknown key `zone`$"),
        ('compression = "zip"', "not one of: lz4, zstd, gzip, snappy, none"),
        ('sasl = "OAUTHBEARER"', r"\[kafka.oauth] need each other"),
        (OAUTH, "set `client_secret` or BANDITSTREAM_CLIENT_SECRET"),
        (
            OAUTH + 'oauth.client_secrt = "hunter2"',
            "kafka.oauth: .*nearest known is `client_secret`",
        ),
        (OAUTH.replace("http", "file") + 'oauth.client_secret = "hunter2"', "start with https"),
        ('sasl = "AWS_MSK_IAM"', "needs `tls = true`"),
        (MSK, "needs `aws_region`"),
        (AVRO, "`schema_registry` need each other"),
        (AVRO + 'schema_registry = "https://u:hunter2@127.0.0.1"', "must not contain credentials"),
        (AVRO + 'schema_registry = { url = "http://127.0.0.1", username = "u" }', "set both"),
        ('options."sasl.password" = "hunter2"', "cannot set `sasl.password`: set `tls`, `sasl`"),
    ],
)
def test_an_invalid_setting_is_reported_without_its_secret(text, message):
    with pytest.raises(ConfigError, match=message) as caught:
        parse_kafka(text)
    assert "hunter2" not in str(caught.value)


def test_a_name_is_suggested_only_if_it_is_similar():
    assert format_unknown_name("key", "client.rack", ["username"]) == "unknown key `client.rack`"
    assert format_unknown_name("key", "TLS", ["sasl", "tls"]).endswith("nearest known is `tls`")


@pytest.mark.parametrize(
    "name",
    [
        *("acks", "request.required.acks", "topic.acks", "enable.idempotence", "partitioner"),
        *("max.in.flight.requests.per.connection", "delivery.timeout.ms", "transactional.id"),
        *("isolation.level", "enable.auto.commit", "auto.offset.reset", "group.id"),
        *("allow.auto.create.topics", "metadata.broker.list", "default.topic.config.acks"),
    ],
)
def test_an_option_that_a_guarantee_depends_on_is_refused(name):
    with pytest.raises(ConfigError, match=f"cannot set `{name}`"):
        parse_kafka(f"options.{name} = 1")


def test_options_override_each_clients_defaults():
    kafka = parse_kafka('[kafka.options]\nlinger.ms = 7\n"fetch.wait.max.ms" = 9')
    assert build_batching_settings(kafka)["linger.ms"] == 7
    assert build_consumer_settings(kafka)["fetch.wait.max.ms"] == 9


@pytest.mark.parametrize(
    ("option", "error"), [("client.rack", None), ("client.rck", 'property: "client.rck"')]
)
def test_check_has_librdkafka_validate_the_options(tmp_path, option, error):
    (path := tmp_path / "shop.toml").write_text(f'[kafka.options]\n{option} = "a"\n{ONE_ARM}')
    result = CliRunner().invoke(check_command, ["-c", str(path), "--offline"])
    assert error in str(result.exception) if error else result.exit_code == 0


def test_secrets_come_from_the_environment_and_stay_out_of_reprs(monkeypatch):
    monkeypatch.setenv("BANDITSTREAM_CLIENT_SECRET", "hunter22")
    monkeypatch.setenv("BANDITSTREAM_REGISTRY_PASSWORD", "hunter3")
    assert parse_kafka("").secrets == []
    kafka = parse_kafka(OAUTH + AVRO + 'schema_registry = { url = "http://x", username = "u" }')
    assert kafka.secrets == ["hunter22", "hunter3"]
    assert "hunter" not in repr((kafka, kafka.oauth, kafka.registry))


@pytest.mark.parametrize(
    "host", ["b-1.shop.x1.c2.kafka.eu-west-1", "boot-x1.c2.kafka-serverless.eu-west-1"]
)
def test_the_region_is_read_from_an_msk_host_name(host):
    assert parse_kafka(f'{MSK}brokers = "{host}.amazonaws.com:9098"').msk_region == "eu-west-1"


def test_a_missing_msk_extra_is_named(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setitem(sys.modules, "aws_msk_iam_sasl_signer.MSKAuthTokenProvider", None)
    with pytest.raises(ConfigError, match="install the `msk` extra"):
        build_connection_settings(parse_kafka(MSK + 'aws_region = "eu-west-1"'))


@pytest.mark.parametrize(
    ("compression", "codec_id"), [("none", 0), ("gzip", 1), ("snappy", 2), ("lz4", 3), ("zstd", 4)]
)
def test_the_broker_stores_batches_with_the_configured_compression(
    brokers, prefix, compression, codec_id
):
    kafka = Kafka(brokers=brokers, prefix=prefix, compression=compression)
    topic, value, admin = kafka.topic("pool"), b"compressible" * 100, TopicAdmin(kafka)
    admin.admin.create_topics([NewTopic(topic, 1)])[topic].result()
    producer = RecordProducer(kafka)
    producer.send(("pool", 0), b"key", value)
    producer.flush()

    async def fetch_first_batch():
        client = AIOKafkaClient(bootstrap_servers=brokers)
        await client.bootstrap()
        (broker,) = client.cluster.brokers()
        request = FetchRequest(100, 1, 2**20, 0, [(topic, [(0, 0, 2**20)])])
        response = await client.send(broker.nodeId, request)
        await client.close()
        return response.topics[0][1][0][-1]

    data = asyncio.run(fetch_first_batch())
    assert data[22] & 0b111 == codec_id  # The low byte of the record batch's attributes.
    assert [record.value for record in MemoryRecords(data).next_batch()] == [value]
