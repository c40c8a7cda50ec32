"""Compiles the kernels, or loads them from Numba's cache."""

import numpy as np
from msgspec.structs import replace

from banditstream.engine.learner import Learner
from banditstream.model.periods import PERIOD_SECONDS
from banditstream.state.hash_table import HashTable
from banditstream.state.store import Shard
from banditstream_schemas import Bandit, Feature, Range
from banditstream_schemas.constraints import ActionConstraints
from banditstream_schemas.events import Features
from banditstream_schemas.samples import TrainingSample
from banditstream_schemas.values import Duration

_RANGE = Bandit(
    levels=("store",),
    crossed=(("brand",),),
    features={"age": Feature(min=0.0, max=1.0)},
    action=Range(min=0.0, max=1.0),
    reward_type="count",
    reward_window=Duration(1),
)
_GAUSSIAN_ARMS = replace(_RANGE, action=None, arms=("a", "b"))
_BETA_ARMS = Bandit(arms=("a", "b"), reward_type="binary", reward_window=Duration(1))


def compile_kernels() -> None:
    """Run small bandits that use every kernel, so that no request has to wait for one."""
    for bandit in (_RANGE, _GAUSSIAN_ARMS, _BETA_ARMS):
        _run_bandit(bandit)
    _run_bandit(replace(_BETA_ARMS, policy="epsilon_greedy"))
    table, hashes = HashTable(), np.arange(1000, dtype=np.uint32)  # enough to make it grow
    table.insert(hashes, 1.0, 0, 0.0)
    table.find(hashes, 0.0)


def _run_bandit(bandit: Bandit) -> None:
    shards = Shard(), Shard(owned=frozenset({1}), partitions=2)
    learner, remote = (
        Learner("warm_up", bandit, shard, np.random.default_rng(0)) for shard in shards
    )
    path, crossed = ("a",) * len(bandit.levels), (("b",),) * len(bandit.crossed)
    features: Features = dict.fromkeys(bandit.features, 0.5)
    request = ActionConstraints(path, b"", 0, features, high=1.0, crossed=crossed)
    for now in (0.0, float(PERIOD_SECONDS)):
        [action], _ = learner.choose([request], now)
        learner.learn([TrainingSample(path, 0, features, action, 1.0, 1.0, now, crossed)], now)
        learner.maintain(now)
    learner.choose([request], now)
    remote.merge_remote_updates(learner.drain_global_updates(now))
    learner.flush()
    Learner("warm_up", bandit, shards[0], np.random.default_rng(0)).choose([request], now)
