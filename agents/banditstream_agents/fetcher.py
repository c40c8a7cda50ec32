"""Fetches committed records from explicit offsets, over an aiokafka client's connections.

It replaces aiokafka's fetcher, for three reasons. That one prefetches, so a batch misses the
records that arrive while the previous batch is processed. It long-polls without the partitions that
have buffered records, which then wait for that poll to expire. And it runs Python for each record.
"""

import asyncio
import logging
import random
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any

from aiokafka import AIOKafkaClient, TopicPartition, errors
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord
from aiokafka.record.memory_records import MemoryRecords

from banditstream.kafka.records import PartitionRecords, Position, Record, count_events
from banditstream_agents.offset_lookup import find_resume_offsets

log = logging.getLogger(__name__)

MAX_FETCH_RECORDS = 4000

_READ_COMMITTED = 1
_LOG_APPEND_TIME = 1
_MAX_RESPONSE_BYTES = 4 * 2**20
_MAX_PARTITION_BYTES = 2**20
_LONG_POLL_MS = 500  # Adds no latency: the broker responds as soon as any partition has a record.
_MIN_RESPONSE_WAIT_SECONDS = 0.002
_RETRY_BACKOFF_SECONDS = 0.1


class _PartitionBuffer:
    """One partition's record batches from a fetch response, decoded on demand."""

    def __init__(self, position: Position, data: bytes, aborted: Iterable[tuple[int, int]]) -> None:
        """`aborted` has the producer ID and first offset of each aborted transaction in `data`."""
        self.position = position
        self._batches = MemoryRecords(data)
        self._aborted_transactions = sorted(aborted, key=lambda item: item[1], reverse=True)
        self._aborted_producers: set[int] = set()
        self._decoded: list[Record] = []
        self._decoded_end_offset = position.offset

    def __bool__(self) -> bool:
        return bool(self._decoded) or self._batches.has_next()

    def take_records(self, limit: int) -> PartitionRecords:
        """Remove records of about `limit` events. `position` also passes markers and aborts."""
        records, (offset, append_time) = self._decoded, self.position
        while len(records) < limit and self._batches.has_next():
            batch = self._batches.next_batch()
            if not batch.validate_crc():
                raise errors.CorruptRecordException(f"invalid CRC at offset {batch.base_offset}")
            if not batch.is_transactional or self._is_committed_data(batch):
                if batch.base_offset >= offset:
                    records += batch
                else:
                    records += [record for record in batch if record.offset >= offset]
            self._decoded_end_offset = batch.next_offset
            has_append_time = batch.timestamp_type == _LOG_APPEND_TIME
            append_time = max(append_time, batch.max_timestamp) if has_append_time else 0
        if count_events(records[:limit]) > limit:
            totals = list(accumulate(count_events([record]) for record in records[:limit]))
            limit = bisect_left(totals, limit) + 1
        self._decoded = records[limit:]
        offset = self._decoded[0].offset if self._decoded else self._decoded_end_offset
        self.position = Position(offset, append_time)
        return PartitionRecords(records[:limit], self.position)

    def _is_committed_data(self, batch: Any) -> bool:
        """Must be called for every transactional batch, in offset order."""
        transactions = self._aborted_transactions
        while transactions and transactions[-1][1] <= batch.base_offset:
            self._aborted_producers.add(transactions.pop()[0])
        if batch.is_control_batch:
            if any(ControlRecord.parse(record.key) == ABORT_MARKER for record in batch):
                self._aborted_producers.discard(batch.producer_id)
            return False
        return batch.producer_id not in self._aborted_producers


class _Gap:
    """The buffer of a partition whose log has lost records, and resumes at `resume_offset`."""

    def __init__(self, position: Position, resume_offset: int) -> None:
        self.position = position
        self._resume_offset = resume_offset

    def __bool__(self) -> bool:
        return self.position.offset != self._resume_offset

    def take_records(self, limit: int) -> PartitionRecords:
        self.position = self.position._replace(offset=self._resume_offset)
        return PartitionRecords((), self.position, after_loss=True)


class RecordFetcher:
    """Keeps at most one request in flight to each broker, for all the partitions that it leads."""

    def __init__(self, client: AIOKafkaClient) -> None:
        self._client = client
        self._requests: dict[int, asyncio.Task[None]] = {}
        self._buffers: dict[TopicPartition, _PartitionBuffer | _Gap] = {}
        # A position is checked against the log on each new connection, and after any error.
        self._verified_connections: dict[TopicPartition, object] = {}
        self._blocked_since: dict[tuple[TopicPartition, int], float] = {}

    def list_open_transactions(self, min_age: float) -> list[tuple[TopicPartition, int]]:
        """The partitions and offsets at which one has blocked reading for `min_age` seconds."""
        limit = time.monotonic() - min_age
        return [key for key, since in self._blocked_since.copy().items() if since < limit]

    def close(self) -> None:
        for request in self._requests.values():
            request.cancel()

    async def fetch_records(
        self, positions: Mapping[TopicPartition, Position], timeout: float
    ) -> dict[TopicPartition, PartitionRecords]:
        """Return up to MAX_FETCH_RECORDS that follow `positions`, or none after `timeout` seconds.

        No position is remembered, so a caller that discards the result can fetch it again.
        """
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout
        self._collect_responses(positions)
        if self._send_requests(positions):
            deadline = max(deadline, loop.time() + _MIN_RESPONSE_WAIT_SECONDS)
        while not self._buffers and (remaining := deadline - loop.time()) > 0:
            if self._requests:
                await asyncio.wait(
                    self._requests.values(), timeout=remaining, return_when=asyncio.FIRST_COMPLETED
                )
            else:
                await asyncio.sleep(min(remaining, _RETRY_BACKOFF_SECONDS))
            self._collect_responses(positions)
            if not self._buffers:
                self._send_requests(positions)

        fetched, remaining_count = {}, MAX_FETCH_RECORDS
        for topic_partition, buffer in self._buffers.items():
            fetched[topic_partition] = buffer.take_records(remaining_count)
            remaining_count -= count_events(fetched[topic_partition].records)
            if remaining_count <= 0:
                break
        return fetched

    def _collect_responses(self, positions: Mapping[TopicPartition, Position]) -> None:
        """Raise any request's fatal error, and keep only the buffers that are at `positions`."""
        for broker_id in [broker_id for broker_id, task in self._requests.items() if task.done()]:
            self._requests.pop(broker_id).result()
        self._buffers = {
            topic_partition: buffer
            for topic_partition, buffer in self._buffers.items()
            if buffer and buffer.position == positions.get(topic_partition)
        }
        self._blocked_since = {
            (key, offset): since
            for (key, offset), since in self._blocked_since.items()
            if key in positions and positions[key].offset == offset
        }

    def _send_requests(self, positions: Mapping[TopicPartition, Position]) -> bool:
        """Send a request to each leader that has none in flight and no buffer. True if any."""
        get_leader = self._client.cluster.leader_for_partition
        busy_brokers = {*self._requests, *map(get_leader, self._buffers)}
        positions_by_broker: dict[int, dict[TopicPartition, Position]] = defaultdict(dict)
        for topic_partition, position in positions.items():
            if (broker_id := get_leader(topic_partition)) in (None, -1):
                self._client.force_metadata_update()
            elif broker_id not in busy_brokers:
                positions_by_broker[broker_id][topic_partition] = position
        for broker_id, broker_positions in positions_by_broker.items():
            request = self._fetch_from_broker(broker_id, broker_positions)
            self._requests[broker_id] = asyncio.create_task(request)
        return bool(positions_by_broker)

    async def _fetch_from_broker(
        self, broker_id: int, positions: Mapping[TopicPartition, Position]
    ) -> None:
        """Run one request. A failure is retried by a later request, unless access was denied."""
        try:
            if not await self._buffer_gaps(broker_id, positions):
                response = await self._client.send(broker_id, _build_fetch_request(positions))
                self._buffer_response(response, positions)
        except errors.TopicAuthorizationFailedError:
            raise
        except errors.KafkaError as error:
            log.warning("cannot fetch from broker %d: %s", broker_id, error)
            self._verified_connections.clear()
            self._client.force_metadata_update()
            if not self._buffers:
                await asyncio.sleep(_RETRY_BACKOFF_SECONDS)

    async def _buffer_gaps(
        self, broker_id: int, positions: Mapping[TopicPartition, Position]
    ) -> bool:
        """Check the positions that are not yet verified. True if any must move."""
        if (connection := await self._client._get_conn(broker_id)) is None:
            raise errors.NodeNotReadyError
        unverified = {
            key: position
            for key, position in positions.items()
            if self._verified_connections.get(key) is not connection
        }
        has_gap = False
        for key, offset in (await find_resume_offsets(self._client, broker_id, unverified)).items():
            if gap := _Gap(positions[key], offset):
                self._buffers[key], has_gap = gap, True
            else:
                self._verified_connections[key] = connection
        return has_gap

    def _buffer_response(self, response: Any, positions: Mapping[TopicPartition, Position]) -> None:
        """Buffer each partition's records, and then raise the error of one that failed."""
        failure = None
        # Version 11 adds a field between the aborted transactions and the records.
        aborted_index = -3 if response.API_VERSION >= 11 else -2
        for topic, partitions in response.topics:
            for fields in partitions:
                partition, error_code, high_watermark, last_stable_offset = fields[:4]
                key = TopicPartition(topic, partition)
                if error_code:
                    failure = errors.for_code(error_code)(f"{topic} partition {partition}")
                elif data := fields[-1]:
                    aborted = fields[aborted_index] or ()
                    self._buffers[key] = _PartitionBuffer(positions[key], data, aborted)
                elif positions[key].offset == last_stable_offset < high_watermark:
                    self._blocked_since.setdefault((key, last_stable_offset), time.monotonic())
        if failure:
            raise failure


def _build_fetch_request(positions: Mapping[TopicPartition, Position]) -> FetchRequest:
    """The order is random, since a broker fills the response in order until its size limit."""
    topics = defaultdict(list)
    for (topic, partition), position in random.sample(list(positions.items()), len(positions)):
        topics[topic].append((partition, position.offset, _MAX_PARTITION_BYTES))
    return FetchRequest(
        max_wait_time=_LONG_POLL_MS,
        min_bytes=1,
        max_bytes=_MAX_RESPONSE_BYTES,
        isolation_level=_READ_COMMITTED,
        topics=list(topics.items()),
    )
