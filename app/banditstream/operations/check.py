"""Checks a cluster's topics and stored settings against a configuration."""

import math
from collections.abc import Iterator

from confluent_kafka.admin import ConfigResource  # type: ignore[attr-defined]
from msgspec import Struct

from banditstream.kafka.encoding import get_codec
from banditstream.kafka.fingerprints import list_fingerprint_conflicts
from banditstream.kafka.global_store import open_global_store
from banditstream.kafka.settings import REQUEST_TIMEOUT_SECONDS
from banditstream.kafka.state_loss import StateLostError, require_state_topics
from banditstream.kafka.topics import INPUTS, PARTITIONED, TopicAdmin
from banditstream_schemas import Config


class CheckResult(Struct):
    is_fault: bool
    message: str


def check_cluster(config: Config) -> Iterator[CheckResult]:
    """Raises UserError if the cluster cannot be reached or denies access."""
    kafka, admin = config.kafka, TopicAdmin(config.kafka)
    partition_counts = admin.get_partition_counts()
    for conflict in get_codec(kafka).list_schema_conflicts():
        yield CheckResult(True, conflict)
    try:
        require_state_topics(admin)
    except StateLostError as error:
        yield CheckResult(True, str(error))
        return
    if missing := [kafka.topic(name) for name, count in partition_counts.items() if not count]:
        yield CheckResult(False, f"`banditstream run` will create {', '.join(missing)}")
    yield from _check_settings(
        config, admin, [name for name in partition_counts if partition_counts[name]]
    )
    if missing:
        return
    with open_global_store(admin) as global_store:
        for conflict in list_fingerprint_conflicts(global_store.fingerprints, config.bandits):
            yield CheckResult(True, conflict)
        if global_store.partition_map is None:
            return
        partition_map = global_store.require_partition_map()
        max_count = max(partition_counts[name] for name in PARTITIONED)
    if partition_map.active_migration:
        migration = partition_map.bandit_migration
        effect = f"`{migration.bandit}` has no model" if migration else "workers wait for it"
        yield CheckResult(True, f"`{partition_map.active_migration}` has not finished; {effect}")
    elif max_count > partition_map.partitions:
        hint = f"run `banditstream rescale --partitions {max_count}`"
        yield CheckResult(
            True, f"only {partition_map.partitions} of {max_count} partitions own state; {hint}"
        )
    elif partition_map.partitions != kafka.partitions:
        yield CheckResult(
            False, f"the service has {partition_map.partitions} partitions, not {kafka.partitions}"
        )


def _check_settings(config: Config, admin: TopicAdmin, names: list[str]) -> Iterator[CheckResult]:
    max_window = max(bandit.reward_window for bandit in config.bandits.values())
    for name in names:
        topic = config.kafka.topic(name)
        with admin.translate_errors(f"read the settings of {topic}"):
            (future,) = admin.admin.describe_configs(
                [ConfigResource("topic", topic)], request_timeout=REQUEST_TIMEOUT_SECONDS
            ).values()
            settings = {key: entry.value for key, entry in future.result().items()}
        retention_seconds = int(settings["retention.ms"]) / 1000
        retention_seconds = math.inf if retention_seconds < 0 else retention_seconds
        has_size_limit = int(settings["retention.bytes"]) >= 0
        policy = "compact" if name == "pool" else "delete"
        if settings["cleanup.policy"] != policy:
            yield CheckResult(True, f"{topic} needs cleanup.policy={policy}")
        if name == "changelog" and (retention_seconds < math.inf or has_size_limit):
            yield CheckResult(True, f"{topic} loses state unless retention.ms and .bytes are -1")
        if name in INPUTS and retention_seconds < max_window:
            yield CheckResult(
                True,
                f"{topic} keeps {retention_seconds:g} s, less than a reward window of {max_window}",
            )
        if name == "outcomes" and (
            retention_seconds < config.kafka.outcome_retention or has_size_limit
        ):
            yield CheckResult(True, f"{topic} drops outcomes that backtests and rebuilds will need")
        if name == "rewards" and settings["message.timestamp.type"] != "LogAppendTime":
            yield CheckResult(False, f"{topic} trusts producers' clocks; prefer LogAppendTime")
