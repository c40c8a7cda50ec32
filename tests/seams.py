"""Runs the `banditstream` command with named attributes replaced: `seams.py NAMES COMMAND...`."""

import os
import sys
import time
from pathlib import Path

from banditstream.commands import main
from banditstream.engine.learner import Learner
from banditstream.kafka import changelog, compaction, producer
from banditstream.state import cache, id_index
from banditstream_agents import app, fetcher, restorer, stream_task

BUSY_PENDING_COUNT, MAX_INDEXED_COUNT = 100, 300


def replace_attribute(owner, name, value):
    """Fails after a rename, which would otherwise disable the seam."""
    assert hasattr(owner, name), name
    setattr(owner, name, value)


def read_uncommitted():
    replace_attribute(fetcher, "_READ_COMMITTED", 0)


def ignore_fencing():
    replace_attribute(changelog, "check_offset", lambda *_: None)


def lower_thresholds():
    """So that a small load crosses each size at which a worker changes its method."""
    replace_attribute(stream_task, "_BUSY_PENDING_COUNT", BUSY_PENDING_COUNT)
    replace_attribute(id_index, "MAX_MEMORY_ENTRIES", MAX_INDEXED_COUNT)
    replace_attribute(compaction, "MIN_COMPACTION_BYTES", 20_000)
    replace_attribute(cache, "CACHE_BYTES", 500_000)


def block_restore():
    """Partition 0 restores only once the file `release` exists. The group's timeout is short."""
    restore_store = restorer.restore_store

    def restore_later(admin, store, partitions, should_continue):
        while 0 in partitions and not Path("release").exists() and should_continue():
            time.sleep(0.1)
        return restore_store(admin, store, partitions, should_continue)

    restorer.restore_store = restore_later
    replace_attribute(app, "_MAX_POLL_SECONDS", 3)


def exit_before_outcomes():
    """Exit after the first commit that has outcomes, before they are produced."""
    send_batches = producer.PipelinedProducer.send_batches

    def send_or_exit(self, batches):
        batches = list(batches)
        if any(batch.topic == "outcomes" for batch in batches):
            os._exit(1)
        send_batches(self, batches)

    producer.PipelinedProducer.send_batches = send_or_exit


def break_methods(*names):
    """Make these methods of `Learner` raise, for a bandit whose only arm is `broken`."""

    def wrap(method):
        def call(learner, *arguments):
            if learner.state.bandit.arms == ("broken",):
                raise FloatingPointError("injected")
            return method(learner, *arguments)

        return call

    for name in names:
        setattr(Learner, name, wrap(getattr(Learner, name)))


def break_learning():
    break_methods("learn")


def break_decisions():
    break_methods("choose", "select_best_actions")


if __name__ == "__main__":
    for seam in sys.argv.pop(1).split(","):
        globals()[seam]()
    main(prog_name="banditstream")
