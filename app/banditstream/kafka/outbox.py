"""The outputs of one batch, grouped by the partition whose changelog entry holds them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from banditstream.engine.outcomes import OutcomeBatch
from banditstream.engine.request_processor import Answers
from banditstream.kafka.derivations import AnsweredRows
from banditstream.kafka.producer import RecordBatch
from banditstream.kafka.records import Checkpoint, RepartitionBatch, SourceRecord
from banditstream.state.columns import gather, group_indices
from banditstream.state.pending import build_page_key
from banditstream_schemas import InvalidEvent, Rejection
from banditstream_schemas.codec import MAX_EVENT_BYTES, Codec
from banditstream_schemas.errors import Cause
from banditstream_schemas.validation import RequestBatch
from banditstream_schemas.versioned import serialize

_MAX_BUNDLE_BYTES = 256 * 1024


class Outbox:
    def __init__(self, codec: Codec, prefix: str, partition_count: int) -> None:
        self._codec = codec
        self._prefix = prefix
        self.partition_count = partition_count
        self.rejection_counts: Counter[Cause] = Counter()
        self._outputs: dict[int, list[RecordBatch]] = defaultdict(list)
        self._batches: dict[tuple[int, str, int], RecordBatch] = {}
        self.forwards: dict[tuple[int, int], list[SourceRecord]] = defaultdict(list)

    def add_actions(self, requests: RequestBatch, answers: Answers) -> None:
        encode = self._codec.encode
        for page, page_indices in answers.new_pages:
            values = list(map(encode, page.build_actions()))
            groups = group_indices([request.reply for request in page.requests])
            is_whole = len(groups) == 1 and not page.columns.positions
            for reply, rows in groups.items():
                rows = rows if is_whole else [row for row in rows if not page.get_position(row)]
                indices = page_indices if is_whole else gather(page_indices, rows)
                batch = RecordBatch(
                    "actions",
                    page.partition if reply is None else reply,
                    values if is_whole else gather(values, rows),
                    gather(requests.keys, indices),
                    page_key=build_page_key(page),
                    derivation=serialize(AnsweredRows(None if is_whole else rows)),
                )
                self._outputs[page.partition].append(batch)
        for index, action in answers.build_retry_actions().items():
            partition, reply = requests.partitions[index], requests.requests[index].reply
            batch = self._get_batch(partition, "actions", partition if reply is None else reply)
            batch.keys.append(requests.keys[index])
            batch.values.append(encode(action))

    def reject(self, partition: int, source: SourceRecord, error: InvalidEvent) -> None:
        event_id, reply = self._codec.read_id_and_reply(source.value)
        target = reply if reply is not None and 0 <= reply < self.partition_count else partition
        name = "rewards" if source.topic == "decisions" else source.topic
        topic, original = f"{self._prefix}.{name}", source.value[:MAX_EVENT_BYTES]
        rejection = Rejection(
            str(error), event_id, topic, source.partition, source.offset, original
        )
        self.rejection_counts[error.cause] += 1
        self._get_batch(partition, "rejected", target).values.append(self._codec.encode(rejection))

    def forward(self, partition: int, owner: int, event: SourceRecord) -> None:
        self.forwards[partition, owner].append(event)

    def add_outcomes(
        self, partition: int, checkpoint: Checkpoint, batches: Iterable[OutcomeBatch]
    ) -> None:
        for _, values, _, source in batches:
            batch = RecordBatch("outcomes", partition, values, sequence=checkpoint.sequence + 1)
            if source:
                batch.page_key, batch.derivation = build_page_key(source[0]), serialize(source[1])
            checkpoint.sequence += len(values)
            self._outputs[partition].append(batch)

    def seal(self, checkpoints: dict[int, Checkpoint]) -> dict[int, list[RecordBatch]]:
        for (partition, owner), inputs in self.forwards.items():
            checkpoint = checkpoints[partition]
            for bundle in split_into_bundles(inputs):
                checkpoint.sequence += 1
                forward = RepartitionBatch(partition, checkpoint.sequence, bundle)
                self._get_batch(partition, "forwards", owner).values.append(serialize(forward))
        return self._outputs

    def _get_batch(self, partition: int, topic: str, target: int) -> RecordBatch:
        batch = self._batches.get((partition, topic, target))
        if batch is None:
            batch = self._batches[partition, topic, target] = RecordBatch(topic, target)
            self._outputs[partition].append(batch)
        return batch


def split_into_bundles(inputs: Iterable[SourceRecord]) -> Iterator[list[SourceRecord]]:
    """Groups that each fit a Kafka record."""
    bundle: list[SourceRecord] = []
    size = 0
    for event in inputs:
        if size > _MAX_BUNDLE_BYTES:
            yield bundle
            bundle, size = [], 0
        bundle.append(event)
        size += len(event.value) + 40
    yield bundle
