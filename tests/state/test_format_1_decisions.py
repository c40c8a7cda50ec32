"""After an upgrade, pending decisions give the answers and outcomes that the first release gave."""

import gzip
from pathlib import Path

import msgspec
import pytest
from format_1_events import CONFIG, run_second_half

from banditstream import Engine
from banditstream.engine.state import State
from banditstream.state import format_1_decisions
from banditstream.state.format_1_decisions import DECISION, migrate_decisions
from banditstream.state.store import TIMER, MemoryStore, Shard

FIXTURE = Path(__file__).with_name("format-1-decisions.msgpack.gz")


@pytest.mark.parametrize("has_timers", [True, False])
def test_an_interrupted_migration_keeps_every_decision(monkeypatch, has_timers):
    monkeypatch.setattr(format_1_decisions, "_KEYS_PER_COMMIT", 30)
    records, expected = msgspec.msgpack.decode(gzip.decompress(FIXTURE.read_bytes()))
    store = MemoryStore()
    store.write({key: value for key, value in records.items() if has_timers or key[2:3] != TIMER})
    restart_count = 0
    while next(migrate_decisions(store, [0]), "finished") != "finished":
        restart_count += 1
    assert restart_count == 5
    assert not [key for key in store._values if key[2:3] == DECISION]

    engine = Engine(CONFIG)
    engine._state = State(CONFIG, Shard(store), seed=0)
    assert run_second_half(engine) == expected
    assert len(expected[2]) == 106
