"""Short runs of the fault harness. `make faults` is the long one."""

import pytest
from broker import Cluster
from forking import ForkedProcess
from harness import Harness, Plan

FAULT_KINDS = ("kills", "freezes", "leader_kills", "broker_freezes", "follower_stalls", "bursts")


def test_no_event_is_lost_or_duplicated(kafka_tools, tmp_path):
    plan = Plan(decisions=10_000, rescale=12, ticks_per_batch=5, **dict.fromkeys(FAULT_KINDS, 1))
    with Cluster(tmp_path / "kafka") as cluster:
        counts = Harness(plan, tmp_path, cluster.address, "faults", cluster).run()
    assert counts["decisions"] >= 10_000
    assert counts["rewarded decisions"] > 2_000
    assert counts["local decisions"] > 2_000
    assert counts["rewards ahead of their decision"] > 500


def test_the_harness_detects_a_missing_guard(brokers, prefix, tmp_path):
    plan = Plan(decisions=500, without="read_committed", **dict.fromkeys(FAULT_KINDS, 0))
    with pytest.raises(AssertionError, match="actions and requests do not match"):
        Harness(plan, tmp_path, brokers, prefix, process_class=ForkedProcess).run()
