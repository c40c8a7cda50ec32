"""Every decision closes, on the worker's own classes in this process and real Kafka."""

import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
from service import ONE_ARM, start_task, wait_until

from banditstream.engine.feed.monitor import MAX_SILENCE_SECONDS
from banditstream.engine.learner import Learner
from banditstream.kafka.changelog import Changelog
from banditstream.kafka.global_store import GlobalStore
from banditstream.kafka.records import PartitionRecords, Position
from banditstream.state.store import PAGE, UNIT, build_prefix, scan_pages
from banditstream_agents.health import HealthMonitor
from banditstream_agents.watermarks import EndOffsetSnapshot
from banditstream_agents.worker import Worker
from banditstream_schemas import Request, Reward

DECISION_COUNT = 2500
WINDOW_SECONDS = 100


@pytest.fixture
def deployment(service):
    return service(ONE_ARM.replace("= 1", f"= {WINDOW_SECONDS}"), partitions=1)


@pytest.fixture
def restart_worker(deployment, tmp_path, monkeypatch):
    """Stops the previous worker, restores a new one from the changelog, and returns its task."""
    with ExitStack() as stack:

        def restart(has_crashed=False):
            with monkeypatch.context() as patch:
                if has_crashed:
                    patch.setattr(Changelog, "confirm", lambda _: None)
                stack.close()
            worker = Worker(deployment.config, tmp_path / str(time.monotonic_ns()))
            stack.enter_context(closing(worker))
            start_task(worker)
            return worker.task

        yield restart


def open_decisions(deployment, processor, now):
    records = [
        SimpleNamespace(
            offset=index,
            timestamp=now * 1000,
            value=deployment.codec.encode(Request("b", str(index))),
        )
        for index in range(DECISION_COUNT)
    ]
    processor.process_inputs(
        {("requests", 0): PartitionRecords(records, Position(len(records)))}, now
    )
    processor._changelog.commit({}, await_outputs=True)
    processor._closing_budget = 0


def close_windows(processor, watermark):
    processor.close_windows({0: watermark}, watermark)
    while processor.has_more_to_close:
        processor.close_windows({0: watermark}, watermark)


def list_keys(processor, kind):
    return [
        key
        for entries in scan_pages(processor.state.store, build_prefix(0, kind))
        for key, _ in entries
    ]


def release_pages(processor):
    """Pass the time for which unrewarded pages are retained in case of a reward outage."""
    close_windows(processor, 2 * MAX_SILENCE_SECONDS)


def assert_each_closed_once(deployment, processor):
    assert processor.checkpoints[0].pending == 0
    release_pages(processor)
    assert (processor.checkpoints[0].pending, list_keys(processor, PAGE)) == (0, [])
    ids = [int(outcome.id) for outcome in deployment.read("outcomes")]
    assert sorted(ids) == list(range(DECISION_COUNT))


def test_a_watermark_that_decreases_between_batches_loses_no_decision(deployment, restart_worker):
    processor = restart_worker().processor
    open_decisions(deployment, processor, 1000)
    processor.close_windows({0: 1101}, 1101.0)
    assert 0 < processor.checkpoints[0].pending < DECISION_COUNT
    close_windows(processor, 1099)
    close_windows(processor, 1102)
    assert_each_closed_once(deployment, processor)


def test_a_restore_resends_the_same_bytes_under_another_configuration(deployment, restart_worker):
    """The changelog holds pages, and not these events."""
    bandits = deployment.path.read_text().partition("[bandits")
    open_decisions(deployment, restart_worker().processor, 1000.0)
    actions = [(record.key(), record.value()) for record in deployment.read_records("actions")]
    processor = restart_worker(has_crashed=True).processor
    assert [(r.key(), r.value()) for r in deployment.read_records("actions")] == 2 * actions

    reward = Reward(deployment.codec.action(actions[0][1]).decision_id, 1)
    record = SimpleNamespace(
        offset=0, timestamp=1_001_000, key=None, value=deployment.codec.encode(reward)
    )
    processor.process_inputs({("rewards", 0): PartitionRecords([record], Position(1))}, 1101.0)
    processor.close_windows({0: 1101}, 1101.0)
    outcomes = [(r.headers(), r.value()) for r in deployment.read_records("outcomes")]
    assert deployment.codec.outcome(outcomes[0][1]).status == "rewarded"
    deployment.configure("".join(bandits[1:]) + '\nmissing_reward = "skip"')
    restart_worker(has_crashed=True)
    assert [(r.headers(), r.value()) for r in deployment.read_records("outcomes")] == 2 * outcomes


@pytest.mark.parametrize("crash_count", [1, 2])
def test_a_closed_page_that_is_kept_for_a_resend_does_not_close_again(
    deployment, restart_worker, crash_count
):
    processor = restart_worker().processor
    open_decisions(deployment, processor, 1000.0)
    processor.close_windows({0: 1101}, 1101.0)
    for _ in range(crash_count):
        processor = restart_worker(has_crashed=True).processor
    close_windows(processor, 1102.0)
    records = list(deployment.read_records("outcomes"))
    assert len(records) > DECISION_COUNT
    assert len({(record.headers()[0], record.value()) for record in records}) == DECISION_COUNT
    release_pages(processor)
    store = restart_worker().processor.state.store
    assert not list(store.iterate_applied(build_prefix(0, PAGE), build_prefix(0, PAGE) + b"\xff"))


def test_the_watermark_does_not_decrease_when_a_partition_becomes_busy(restart_worker):
    task = restart_worker()
    task.watermarks.reached_snapshots[0] = EndOffsetSnapshot(1010, 1009, 1, {})
    assert task._get_closing_watermarks() == {0: 1009}
    task.processor.checkpoints[0].pending = 10_001
    assert task._get_closing_watermarks() == {0: 1009}
    task.watermarks.reached_snapshots[0] = EndOffsetSnapshot(1020, 1019, 1, {})
    assert task._get_closing_watermarks() == {0: 1010}


def test_the_watermark_does_not_decrease_when_a_restarted_worker_reports_zero(
    restart_worker, monkeypatch
):
    task = restart_worker()
    monkeypatch.setattr("banditstream_agents.stream_task.MAINTENANCE_INTERVAL_SECONDS", 0)
    reports = [0.0, 1009.0]
    monkeypatch.setattr(GlobalStore, "get_global_watermark", lambda *_: reports.pop())
    task.process_fetch({})
    task.process_fetch({})
    assert (reports, task.watermarks.global_watermark) == ([], 1009)


@pytest.mark.parametrize(
    ("has_more_to_close", "observation_count", "expected"),
    [(False, 0, [0, 0.5, 1]), (True, 0, [0, 1]), (False, 4000, [0, 1])],
)
def test_a_backlog_of_samples_delays_model_maintenance_by_at_most_a_second(
    restart_worker, monkeypatch, has_more_to_close, observation_count, expected
):
    task, times, start = restart_worker(), [], int(time.time()) + 10
    monkeypatch.setattr(Learner, "maintain", lambda _, now: times.append(now - start))
    task.processor.has_more_to_close = has_more_to_close
    for elapsed in (0, 0.5, 1):
        task._maintain_models(start + elapsed, observation_count)
    assert times == expected


def test_closing_keeps_up_with_requests_that_have_units(deployment, restart_worker):
    """The load never pauses, so closing gets only its budget."""
    processor, batch_size = restart_worker().processor, 1000
    for step in range(8):
        now, ids = 1000.0 + step * WINDOW_SECONDS, range(step * batch_size, (step + 1) * batch_size)
        values = [deployment.codec.encode(Request("b", str(id), unit=str(id))) for id in ids]
        records = [SimpleNamespace(offset=0, timestamp=now * 1000, value=value) for value in values]
        fetched = PartitionRecords(records, Position(ids.stop))
        processor.process_inputs({("requests", 0): fetched}, now)
        processor.close_windows({0: now}, now)
    assert processor.checkpoints[0].pending == len(list_keys(processor, UNIT)) == batch_size


def test_a_step_that_hangs_fails_both_probes(deployment, tmp_path):
    with closing(Worker(deployment.config, tmp_path / "state")) as worker:
        start_task(worker)
        health = HealthMonitor(worker)
        wait_until(lambda: health.is_ready)
        worker.step_time -= 20
        health.update()
        assert (health.is_live, health.is_ready) == (True, False)
        assert worker.problem_messages == ["one step has taken over 15 s"]
        worker.step_time -= 300
        assert not health.is_live
