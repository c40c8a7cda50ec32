"""The rows of an import that the workers rejected."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from banditstream.kafka.consumer import RecordConsumer
from banditstream.kafka.encoding import get_codec
from banditstream.kafka.topics import TopicAdmin, TopicPartitionKey
from banditstream_schemas import InvalidEvent


class RejectedRows(NamedTuple):
    row_count: int = 0
    first_reason: str = ""


def get_rejected_offsets(admin: TopicAdmin) -> dict[TopicPartitionKey, int]:
    """The end offsets of the rejected topic."""
    partition_count = admin.get_partition_counts(["rejected"])["rejected"]
    return admin.get_end_offsets(("rejected", index) for index in range(partition_count))


def count_rejected_rows(
    admin: TopicAdmin, start_offsets: Mapping[TopicPartitionKey, int], digests: NDArray[np.uint64]
) -> RejectedRows:
    """Count the rejections from `start_offsets` on whose `id` has one of `digests`."""
    ranges = {
        key: range(start_offsets.get(key, 0), end_offset)
        for key, end_offset in get_rejected_offsets(admin).items()
    }
    sorted_digests = np.sort(digests)
    codec, row_count, first_reason = get_codec(admin.kafka), 0, ""
    with closing(RecordConsumer(admin.kafka)) as consumer:
        for batch in consumer.read_ranges(ranges):
            rejections = []
            for record in chain.from_iterable(batch.values()):
                with suppress(InvalidEvent):  # A record that no worker wrote.
                    rejections.append(codec.rejection(record.value() or b""))
            is_imported = match_ids([rejection.id for rejection in rejections], sorted_digests)
            for rejection in compress(rejections, is_imported):
                row_count, first_reason = row_count + 1, first_reason or rejection.reason
    return RejectedRows(row_count, first_reason)


def match_ids(ids: Sequence[str | None], sorted_digests: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """Whether each id is DIGEST-NUMBER, as `History` writes it, with one of `sorted_digests`."""
    prefixes = pl.Series(ids, dtype=pl.String).str.extract(r"^(\d+)-\d+$")
    parsed = prefixes.cast(pl.UInt64, strict=False)
    digests = parsed.fill_null(0).to_numpy()
    nearest = sorted_digests.take(sorted_digests.searchsorted(digests), mode="clip")
    return np.where(parsed.is_null().to_numpy(), False, nearest == digests)
