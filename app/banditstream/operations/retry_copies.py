"""Copies of pending decisions, on the partitions that get their retries under a new Kafka key.

A decision stays where its rewards go. Its copy only answers retries, and has no outcome.
"""

from contextlib import suppress

from banditstream.kafka.outbox import Outbox
from banditstream.kafka.records import SourceRecord
from banditstream.state.columns import gather, group_indices
from banditstream.state.pages import Columns, JoinState, Page
from banditstream.state.pending import PendingStore
from banditstream_schemas import Bandit, InvalidEvent
from banditstream_schemas.constraints import build_constraints
from banditstream_schemas.versioned import Deserializer, VersionedRecord, serialize


class RetryCopy(VersionedRecord):
    columns: Columns
    join_states: dict[int, JoinState]


deserialize_retry_copy = Deserializer(RetryCopy)


def forward_retry_copies(page: Page, bandit: Bandit, partition_count: int, outbox: Outbox) -> None:
    key_hashes = {}
    for row, request in enumerate(() if page.is_closed else page.requests):
        with suppress(InvalidEvent):  # A retry of it would be rejected anyway.
            key_hashes[row] = build_constraints(bandit, request).key_hash
    owners = [key_hash % partition_count for key_hash in key_hashes.values()]
    for owner, positions in group_indices(owners).items():
        if owner != page.partition:
            rows = gather(list(key_hashes), positions)
            columns = page.select_rows(rows, owner).copy_serialized().columns
            columns.key_hashes = [key_hashes[row] for row in rows]
            join_states = {
                index: JoinState(is_finalized=True, original=page.get_origin(row))
                for index, row in enumerate(rows)
            }
            value = serialize(RetryCopy(columns, join_states))
            source = SourceRecord("copies", page.partition, -1, columns.time, value)
            outbox.forward(page.partition, owner, source)


def store_retry_copy(pending: PendingStore, partition: int, copy: RetryCopy) -> None:
    """Skips the rows whose request ids `partition` already has."""
    page, ids = Page(partition, copy.columns, copy.join_states), copy.columns.request_ids
    matches = pending.find([partition] * len(ids), [copy.columns.bandit] * len(ids), ids)
    if rows := [row for row in range(len(ids)) if row not in matches]:
        pending.append(page.select_rows(rows, partition))
