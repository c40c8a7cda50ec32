"""Models that the first release stored open with the same curves.

The fixture has the two partitions of seven bandits after two weeks of simulated samples, and what
that release predicted from them. It is never regenerated.
"""

import gzip
from pathlib import Path

import msgspec
import numpy as np
import pytest
from learning import NAME, Workers, build_bandit, make_sample
from pooling_fixtures import repartition_nodes

from banditstream.state.format_1 import copy_prior_records
from banditstream.state.store import (
    MemoryStore,
    get_key_partition,
)

FIXTURE = Path(__file__).with_name("format-1-models.msgpack.gz")
CASES = msgspec.msgpack.decode(gzip.decompress(FIXTURE.read_bytes()))


def open_workers(case, worker_count):
    store = MemoryStore()
    store.write(case["store"])
    return Workers(build_bandit(**case["settings"]), worker_count, 2, store)


def predict_all(workers, case):
    paths, arguments = map(tuple, case["paths"]), (case["actions"], case["features"], case["now"])
    return np.array([workers.get_owner(path).predict(path, *arguments) for path in paths])


@pytest.mark.parametrize("worker_count", [1, 2])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_curves_stay_within_a_fraction_of_their_intervals(case, worker_count):
    workers, now = open_workers(case, worker_count), case["now"]
    for second in range(20):
        workers.exchange(now + second / 100 + (second > 0) * 0.5 * second)
    curves, stored = predict_all(workers, case), np.array(case["curves"])
    assert np.abs((curves - stored)[:, 0] / stored[:, 1]).max() < 0.5
    assert curves[:, 1] == pytest.approx(stored[:, 1], rel=0.25)
    weight = workers.learners[0].inspect((), {}, None, now).own_evidence
    assert weight == pytest.approx(case["weight"], rel=1e-3)
    assert {value[1] for value in workers.store._values.values()} == {2}
    assert all(workers.table[tuple(address)] is None for address in case["pool"])
    reopened = Workers(workers.bandit, 1, 2, workers.store)
    assert predict_all(reopened, case) == pytest.approx(curves, rel=1e-3)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_migrated_model_continues_to_learn(case):
    workers = open_workers(case, 1)
    path, action, now = tuple(case["paths"][-1]), case["actions"][0], case["now"] + 86_400
    before = predict_all(workers, case)[-1, 0, 0]
    reward = (
        1
        if workers.bandit.reward_type == "binary"
        else round(before + 100 * ("real" in case["name"]) + 1)
    )
    sample = make_sample(
        workers.bandit, path, action, reward, features=case["features"], time=case["now"]
    )
    workers.learn([sample] * 200, now)
    workers.exchange(now)
    assert before < predict_all(workers, case)[-1, 0, 0] < reward * 1.3


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_rescale_that_committed_on_some_partitions_can_be_run_again(case):
    store, bandit = MemoryStore(), build_bandit(**case["settings"])
    store.write(case["store"])
    copy_prior_records(store, NAME, 5)
    repartition_nodes(store, 5)
    uncommitted = {
        key: value for key, value in store._values.items() if get_key_partition(key) >= 2
    }
    for is_interrupted in (True, False):
        workers = Workers(bandit, 1, 5, store)
        workers.learners[0].rebuild_aggregates()
        workers.learners[0].flush()
        if is_interrupted:
            store.write(
                {key: None for key in store._values if get_key_partition(key) >= 2} | uncommitted
            )
    curves, stored = predict_all(workers, case), np.array(case["curves"])
    assert np.abs((curves - stored)[:, 0] / stored[:, 1]).max() < 0.5
