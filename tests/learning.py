"""Factories of learners and their inputs."""

import numpy as np

from banditstream.engine.estimates import predict_rewards
from banditstream.engine.learner import Learner
from banditstream.model.forest import Marginals
from banditstream.state.sample_table import tabulate_samples
from banditstream.state.store import MemoryStore, Shard
from banditstream_schemas import Config, Request
from banditstream_schemas.constraints import build_constraints
from banditstream_schemas.keys import build_record_key, hash_key, is_salted
from banditstream_schemas.samples import TrainingSample

NAME = "it"
NOW = 1_700_000_000.0
UNIT_RANGE = {"min": 0, "max": 1}


def build_bandit(**settings):
    defaults = {"reward_type": "real", "reward_window": "1m", "half_life": "never"}
    defaults |= {"missing_reward": "skip", "explore_share": 0}
    defaults |= {} if "arms" in settings else {"action": UNIT_RANGE}
    return Config.from_dict({"bandits": {NAME: defaults | settings}}).bandit(NAME)


def build_learner(bandit, shard=None, seed=0):
    return Learner(NAME, bandit, shard or Shard(), np.random.default_rng(seed))


def make_sample(bandit, path, action, reward, *, features=None, time=NOW, exposure=1.0, **fields):
    key_salt = repr((action, reward)) if is_salted(bandit, path) else ""
    key_hash = hash_key(build_record_key(NAME, bandit, path, key_salt))
    return TrainingSample(
        path, key_hash, features or {}, action, float(reward), exposure, time, **fields
    )


def make_constraints(bandit, path=(), **fields):
    context = dict(zip(bandit.levels, path, strict=False))
    return build_constraints(bandit, Request(NAME, "id", context, **fields))


def run_maintenance(learner, now=NOW):
    for _ in range(100):
        learner.maintain(now)


class Workers:
    """Learners that split a store's partitions between them, and pool what they learn."""

    def __init__(self, bandit, count, partitions, store=None, seed=0):
        self.bandit, self.partitions, self.store = bandit, partitions, store or MemoryStore()
        self.table = {}  # the global table
        owned = [frozenset(range(index, partitions, count)) for index in range(count)]
        self.learners = [
            build_learner(bandit, Shard(self.store, subset, partitions), seed * count + index)
            for index, subset in enumerate(owned)
        ]

    def get_worker_index(self, key_hash):
        return key_hash % self.partitions % len(self.learners)

    def get_owner(self, path):
        return self.learners[
            self.get_worker_index(hash_key(build_record_key(NAME, self.bandit, path)))
        ]

    def learn(self, samples, now=NOW):
        for index, learner in enumerate(self.learners):
            learner.learn(
                [sample for sample in samples if self.get_worker_index(sample.key_hash) == index],
                now,
            )
            learner.flush()

    def exchange(self, now):
        table = {}
        for learner in self.learners:
            learner.maintain(now)
            learner.flush()
            table |= learner.drain_global_updates(now)
        self.table |= table
        for learner in self.learners:
            learner.merge_remote_updates(table)


def predict_expected_rewards(learner, constraints, actions, now):
    """The expected reward of each request's action, which is an absolute amount or an arm."""
    samples = []
    for request, action in zip(constraints, actions, strict=True):
        point = action if isinstance(action, str) else action / request.reference
        fields = request.path, 0, request.features, point, 0.0, 1.0, now, request.crossed
        samples.append(TrainingSample(*fields))
    return predict_rewards(learner, tabulate_samples(learner.state.model, samples), now)["mean"]


def compute_marginals(model, query, now):
    """The posterior of the coefficients, with the uncertainty of the period offsets."""
    mean, covariance = model.forest.compute_posteriors(query, now)
    return Marginals(mean, covariance + sum_period_covariances(model, query, slice(None)))


def sum_period_covariances(model, query, groupings):
    """In NumPy, what the kernel of `add_period_covariances` adds."""
    total = np.zeros((1, model.design.size, model.design.size))
    if model.periods:
        identifiers = model.forest.nodes.identifier[model.find_groups(query.anchors)]
        pairs = zip(model.periods.groupings[groupings], identifiers[groupings], strict=True)
        for effects, group_identifiers in pairs:
            if effects:
                total = total + effects.covariances[effects.find_groups(group_identifiers)]
    return total
