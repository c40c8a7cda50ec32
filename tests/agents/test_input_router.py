from types import SimpleNamespace

import msgspec
import pytest

from banditstream import Config
from banditstream.kafka.outbox import Outbox
from banditstream.kafka.records import (
    Checkpoint,
    PartitionRecords,
    Position,
    RepartitionBatch,
    SourceRecord,
)
from banditstream_agents.input_router import InputRouter
from banditstream_agents.roster import BanditRoster
from banditstream_schemas import InvalidEvent, Observation
from banditstream_schemas.codec import Codec
from banditstream_schemas.observations import COLUMNS_KEY, ObservationColumns
from banditstream_schemas.validation import EventValidator
from banditstream_schemas.versioned import serialize

BANDITS = {"b": {"arms": ["a"], "reward_type": "binary", "reward_window": 1}}


def test_a_forward_that_is_sent_again_is_read_once():
    def build_record(source, sequence):
        request = serialize({"bandit": "b", "id": f"{source}.{sequence}"})
        value = serialize(
            RepartitionBatch(source, sequence, [SourceRecord("requests", source, 0, 0.0, request)])
        )
        return SimpleNamespace(key=None, value=value)

    config = Config.from_dict({"bandits": BANDITS})
    outbox, validator = Outbox(Codec(), "shop", 3), EventValidator(config.bandits, partitions=1)
    router = InputRouter(Codec(), validator, BanditRoster(config), outbox, None, now=0.0)
    records = [
        build_record(*arguments) for arguments in [(1, 4), (1, 9), (2, 4), (1, 4), (1, 9), (1, 10)]
    ]
    router.read(("forwards", 0), PartitionRecords(records, Position(6)), Checkpoint())
    assert [request.id for request in router.requests.batch.requests] == [
        "1.4",
        "1.9",
        "2.4",
        "1.10",
    ]


def route_columns(value, partition_count):
    """Reads one record of columns on partition 0."""
    outbox = Outbox(Codec(), "shop", partition_count)
    config = Config.from_dict({"bandits": BANDITS})
    validator = EventValidator(config.bandits, partition_count)
    router = InputRouter(Codec(), validator, BanditRoster(config), outbox, None, now=0.0)
    record = SimpleNamespace(offset=7, timestamp=0, key=COLUMNS_KEY, value=value)
    router.read(("rewards", 0), PartitionRecords([record], Position(8)), Checkpoint())
    return router, outbox


def list_rejections(outbox):
    batches = [batch for batch in outbox.seal({0: Checkpoint()})[0] if batch.topic == "rejected"]
    return [Codec().rejection(value) for batch in batches for value in batch.values]


def build_observations(rewards):
    return [
        Observation(bandit="b", id=str(index), time=0, action="a", reward=reward)
        for index, reward in enumerate(rewards)
    ]


def test_a_row_of_columns_is_forwarded_or_rejected_as_an_observation():
    observations = build_observations([1] * 20)
    router, outbox = route_columns(serialize(ObservationColumns.from_events(observations)), 2)
    owned = [observations[int(id)] for id in router.observations.batch.ids]
    forwarded = [Codec().observation(source.value) for source in outbox.forwards[0, 1]]
    assert owned and forwarded
    assert sorted(owned + forwarded, key=lambda event: int(event.id)) == observations
    router.observations.reject(1, InvalidEvent("refused"))
    (rejection,) = list_rejections(outbox)
    assert (Codec().observation(rejection.original), rejection.offset) == (owned[1], 7)


def test_an_invalid_row_of_columns_is_rejected_alone():
    columns = ObservationColumns.from_events(build_observations([1, 2, 0]))
    router, outbox = route_columns(serialize(columns), 1)
    assert router.observations.batch.ids == ["0", "2"]
    assert [rejection.id for rejection in list_rejections(outbox)] == ["1"]


@pytest.mark.parametrize(
    "change", [{"times": [0]}, {"context_indices": [0, 2]}, {"ids": []}, {"rewards": None}]
)
def test_malformed_columns_are_rejected(change):
    fields = msgspec.to_builtins(ObservationColumns.from_events(build_observations([1, 0])))
    router, outbox = route_columns(serialize(fields | change), 1)
    assert (router.observations.batch.ids, outbox.rejection_counts) == ([], {"malformed": 1})
