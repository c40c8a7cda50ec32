"""Kafka as lists in memory, behind the interfaces that the changelog and the global store use."""

from collections import defaultdict
from types import SimpleNamespace

from banditstream.kafka import changelog, global_store, producer, restore


class Crash(BaseException):
    """The process dies."""


class MemoryKafka:
    """Serves as the admin client too. After `writes_until_crash` writes, the next raises Crash."""

    def __init__(self, kafka, partition_count, monkeypatch):
        self.kafka, self.partition_count = kafka, partition_count
        self.logs = defaultdict(list)
        self.now, self.writes_until_crash = 1000.0, None
        client = SimpleNamespace(produce=self.produce, flush=lambda _: 0)
        for module in (changelog, producer):
            monkeypatch.setattr(module, "Producer", lambda _: client)
            monkeypatch.setattr(module, "count_partitions", lambda *_: partition_count)
        for module in (global_store, restore):
            monkeypatch.setattr(module, "RecordConsumer", lambda *_: MemoryConsumer(self.logs))
        monkeypatch.setattr(restore, "find_used_partitions", lambda *_: set())

    def append(self, name, partition, key, value):
        log = self.logs[name, partition]
        log.append(
            SimpleNamespace(offset=len(log), timestamp=self.now * 1000, key=key, value=value)
        )
        return log[-1]

    def produce(self, topic, value, key, partition, on_delivery=None, *_):
        if self.writes_until_crash is not None:
            self.writes_until_crash -= 1
            if self.writes_until_crash < 0:
                raise Crash
        record = self.append(topic.rpartition(".")[2], partition, key, value)
        if on_delivery:
            on_delivery(None, to_message(record))

    def get_beginning_offsets(self, keys):
        return dict.fromkeys(keys, 0)

    def get_end_offsets(self, keys):
        return {key: len(self.logs[key]) for key in keys}


class MemoryConsumer:
    def __init__(self, logs):
        self._logs, self._positions = logs, {}

    def assign(self, offsets):
        self._positions = dict(offsets)

    def poll(self, timeout):
        ranges = {key: range(start, len(self._logs[key])) for key, start in self._positions.items()}
        self._positions = {key: offsets.stop for key, offsets in ranges.items()}
        return self.read_ranges(ranges)[0]

    def poll_until(self, end_offsets):
        return [self.poll(0)]

    def read_ranges(self, ranges):
        return [{key: [to_message(self._logs[key][i]) for i in ranges[key]] for key in ranges}]

    def close(self):
        pass


def to_message(record):
    return SimpleNamespace(
        offset=lambda: record.offset, key=lambda: record.key, value=lambda: record.value
    )
