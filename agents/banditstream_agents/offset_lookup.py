"""Offsets in a leader's whole log, including the records that its followers still lack.

librdkafka can ask only for those below the high watermark.
"""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from aiokafka import AIOKafkaClient, TopicPartition, errors
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.offset import OffsetRequest

from banditstream.kafka.records import Position

_LATEST, _EARLIEST = -1, -2
# A broker applies the high watermark only to replica ID -1, and lets a follower answer only -2.
_REPLICA_ID = -3
_READ_UNCOMMITTED = 0
_CONNECTION_GROUP = 2  # A connection of its own, since a long poll would delay the response.
_MAX_CLOCK_SKEW_MS = 60_000


class _Match(NamedTuple):
    timestamp: int
    offset: int  # -1 if no record is as late as the time that was asked for.


async def fetch_log_end_offsets(
    client: AIOKafkaClient, keys: Iterable[TopicPartition]
) -> dict[TopicPartition, int]:
    """The offsets that follow every record to which a leader has given an append time."""
    by_leader: dict[int, dict[TopicPartition, int]] = defaultdict(dict)
    for key in keys:
        if (broker_id := client.cluster.leader_for_partition(key)) in (None, -1):
            raise errors.LeaderNotAvailableError(f"{key.topic} partition {key.partition}")
        by_leader[broker_id][key] = _LATEST
    results = await asyncio.gather(*(_list_offsets(client, *item) for item in by_leader.items()))
    await asyncio.gather(*(_confirm_leader(client, *item) for item in by_leader.items()))
    return {key: match.offset for result in results for key, match in result.items()}


async def find_resume_offsets(
    client: AIOKafkaClient, broker_id: int, positions: Mapping[TopicPartition, Position]
) -> dict[TopicPartition, int]:
    """Each partition's first unread offset: its position's, unless the log has lost records."""
    times = {key: time_ms + 1 for key, (_, time_ms) in positions.items() if time_ms}
    # The end comes before the search, so that a record appended in between is not skipped.
    starts, ends, later_records = [
        await _list_offsets(client, broker_id, timestamps)
        for timestamps in (
            dict.fromkeys(positions, _EARLIEST),
            dict.fromkeys(positions, _LATEST),
            times,
        )
    ]
    offsets = {
        key: min(max(position.offset, starts[key].offset), ends[key].offset)
        for key, position in positions.items()
    }
    # A time in the future is from a producer's clock, before the topic had LogAppendTime.
    max_time = time.time() * 1000 + _MAX_CLOCK_SKEW_MS
    for key, match in later_records.items():
        if 0 <= match.offset < offsets[key] and match.timestamp < max_time:
            offsets[key] = match.offset
    if truncated := [key for key in offsets if offsets[key] < positions[key].offset]:
        await _confirm_leader(client, broker_id, truncated)
    return offsets


async def _confirm_leader(
    client: AIOKafkaClient, broker_id: int, keys: Collection[TopicPartition]
) -> None:
    """Ask another broker. One that was frozen still claims its partitions, with old offsets."""
    if not (others := [b.nodeId for b in client.cluster.brokers() if b.nodeId != broker_id]):
        return
    request = MetadataRequest(list({key.topic for key in keys}), allow_auto_topic_creation=False)
    response = await client.send(random.choice(others), request, group=_CONNECTION_GROUP)
    leaders = {
        (topic, partition): leader
        for _, topic, _, partitions in response.topics
        for _, partition, leader, *_ in partitions
    }
    for key in keys:
        if leaders.get(key) != broker_id:
            client.force_metadata_update()
            raise errors.NotLeaderForPartitionError(f"{key.topic} partition {key.partition}")


async def _list_offsets(
    client: AIOKafkaClient, broker_id: int, timestamps: Mapping[TopicPartition, int]
) -> dict[TopicPartition, _Match]:
    if not timestamps:
        return {}
    topics = defaultdict(list)
    for (topic, partition), timestamp in timestamps.items():
        topics[topic].append((partition, timestamp))
    request = OffsetRequest(_REPLICA_ID, _READ_UNCOMMITTED, list(topics.items()))
    response = await client.send(broker_id, request, group=_CONNECTION_GROUP)
    matches = {}
    for topic, partitions in response.topics:
        for partition, error_code, timestamp, offset, *_ in partitions:
            if error_code:
                raise errors.for_code(error_code)(f"{topic} partition {partition}")
            matches[TopicPartition(topic, partition)] = _Match(timestamp, offset)
    return matches
