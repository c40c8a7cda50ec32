"""Samples over three levels, and the learners' posteriors of them."""

import numpy as np
from learning import NOW, build_learner, make_sample

from banditstream.state.store import NODE, build_prefix, get_node_key_hash

LEVELS = ["region", "city", "store"]
FIXED_PRIOR = {"spread": {"root": 2, "region": 1, "city": 0.7, "store": 0.5}}
ARMS = {"arms": ["a", "b", "c"], "prior": FIXED_PRIOR}
RANGE = {"prior": FIXED_PRIOR | {"length_scale": 0.3}}
PATHS = [(), ("1",), ("1", "2"), ("1", "2", "0"), ("0", "new"), ("new", "new", "new")]


def list_actions(bandit):
    return list(bandit.arms or (0.0, 0.4, 1.0))


def generate_samples(bandit, count, seed=0, offset=0.0, short_path_fraction=0.1, hours=0):
    rng = np.random.default_rng(seed)
    samples = []
    for _ in range(count):
        names = rng.integers([3, 5, 4])
        depth = rng.integers(3) if rng.random() < short_path_fraction else 3
        position = rng.random()
        action = bandit.arms[int(3 * position)] if bandit.arms else position
        reward = rng.normal(np.sin(names @ [1.0, 2.3, 0.4]) + position)
        reward = reward > 0.5 if bandit.reward_type == "binary" else offset + reward
        path, time = tuple(map(str, names[:depth])), NOW - 3600 * hours * rng.random()
        samples.append(make_sample(bandit, path, action, reward, time=time))
    return samples


def predict_all(bandit, get_learner, now=NOW):
    return np.array([get_learner(p).predict(p, list_actions(bandit), {}, now) for p in PATHS])


def predict_on_one_shard(bandit, samples):
    learner = build_learner(bandit)
    learner.learn(samples, NOW)
    return predict_all(bandit, lambda _: learner)


def repartition_nodes(store, partition_count):
    """Move each node record to its partition among `partition_count`, as a rescale does."""
    for key, value in store.copy_entries().items():
        if key[2:3] == NODE:
            new_key = build_prefix(get_node_key_hash(key) % partition_count) + key[2:]
            store.write({key: None} | {new_key: value})
