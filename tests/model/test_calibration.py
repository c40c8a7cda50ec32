"""Intervals and learned spreads against truths drawn from the prior."""

import numpy as np
import pytest
from learning import NOW, Workers, build_bandit, build_learner, make_constraints, make_sample
from scipy.special import expit

from banditstream.engine.learner import Learner
from banditstream.model import basis

SPREAD = {"root": 1.2, "city": 0.6, "store": 0.4}
POINTS = np.linspace(0, 1, 9)
NOISE = 0.5
LINKS = {
    "real": lambda f: 4 + NOISE * f,
    "positive": lambda f: np.exp(1 + NOISE * f + NOISE**2 / 2),
    "binary": expit,
    "count": np.exp,
}
REWARDS = {
    "real": lambda rng, mean: rng.normal(mean, NOISE),
    "positive": lambda rng, mean: mean * rng.lognormal(-(NOISE**2) / 2, NOISE),
    "binary": lambda rng, mean: rng.random() < mean,
    "count": lambda rng, mean: rng.poisson(mean),
}


def draw_truth(rng, city_count, store_count):
    """Each context's coefficients."""
    factor = np.linalg.cholesky(basis.build_covariance("rbf", 0.3) + 1e-12 * np.eye(basis.SIZE))
    truth = {(): SPREAD["root"] * factor @ rng.normal(size=basis.SIZE)}
    for city in map(str, range(city_count)):
        truth[city,] = truth[()] + SPREAD["city"] * factor @ rng.normal(size=basis.SIZE)
        for store in map(str, range(store_count)):
            truth[city, store] = truth[city,] + SPREAD["store"] * factor @ rng.normal(
                size=basis.SIZE
            )
    return truth


def build_samples(bandit, truth, rng, count, time=NOW):
    leaves, reward_type = [path for path in truth if len(path) == 2], bandit.reward_type
    paths, positions = [leaves[n] for n in rng.integers(len(leaves), size=count)], rng.random(count)
    means = LINKS[reward_type](
        (basis.evaluate(positions) * [truth[path] for path in paths]).sum(axis=1)
    )
    return [
        make_sample(bandit, path, position, REWARDS[reward_type](rng, mean), time=time)
        for path, position, mean in zip(paths, positions.tolist(), means, strict=True)
    ]


@pytest.mark.parametrize(
    "prior", [{"spread": SPREAD, "length_scale": 0.3}, {}], ids=["given", "learned"]
)
@pytest.mark.parametrize("reward_type", LINKS)
def test_intervals_cover_at_every_level(reward_type, prior):
    bandit = build_bandit(levels=["city", "store"], reward_type=reward_type, prior=prior)
    covered = {0: [], 1: [], 2: []}
    for seed in range(100):
        rng, learner = np.random.default_rng(seed), build_learner(bandit)
        truth = draw_truth(rng, 5, 3)
        for count in (40, 360):
            learner.learn(build_samples(bandit, truth, rng, count), NOW)
            learner.maintain(NOW)
        for _ in range(0 if prior else 3):
            learner.maintain(NOW)
        for path in [(), ("0",), ("1",), ("0", "0"), ("2", "1")]:
            curve = learner.predict(path, POINTS, {}, NOW)
            errors = LINKS[reward_type](basis.evaluate(POINTS) @ truth[path]) - curve.mean
            covered[len(path)].append(np.abs(errors) <= 1.645 * curve.sd)
    coverages = [np.mean(is_covered) for is_covered in covered.values()]
    assert coverages == pytest.approx([0.9] * 3, abs=0.05 if prior else 0.07)


@pytest.mark.parametrize("half_life", ["never", "1h"])
@pytest.mark.parametrize("reward_type", ["real", "binary"])
def test_learned_spreads_are_right_with_and_without_decay(reward_type, half_life):
    bandit = build_bandit(levels=["city", "store"], reward_type=reward_type, half_life=half_life)
    rng, learner = np.random.default_rng(0), build_learner(bandit)
    truth = draw_truth(rng, 40, 5)
    for now in NOW + 900 * np.arange(24):
        learner.learn(
            build_samples(bandit, truth, rng, 400 if reward_type == "real" else 1200, now), now
        )
        learner.maintain(now)
        learner.maintain(now)
    spread = learner.describe_prior().spread
    assert [spread["city"], spread["store"]] == pytest.approx([0.6, 0.4], rel=0.2)
    if reward_type == "real":
        assert learner.inspect((), {}, None, now).noise == pytest.approx(NOISE, rel=0.03)


def compute_regrets(workers, seed, round_count, get_peak):
    """Per round of one second. Partitions receive each other's aggregates one round late."""
    bandit, rng, regrets = workers.bandit, np.random.default_rng(seed), []
    constraints = [make_constraints(bandit, (str(shop),)) for shop in range(16)]
    shifts = rng.normal(0, 0.03, len(constraints))
    for index in range(round_count):
        now, actions = NOW + index, np.empty(len(constraints))
        for number, learner in enumerate(workers.learners):
            owned_rows = [
                n
                for n, sample in enumerate(constraints)
                if workers.get_worker_index(sample.key_hash) == number
            ]
            actions[owned_rows] = learner.choose([constraints[n] for n in owned_rows], now)[0]
        workers.exchange(now)
        means = np.exp(-(((actions - get_peak(index) - shifts) / 0.2) ** 2))
        outcomes = zip(constraints, actions, rng.normal(means, 0.3), strict=True)
        workers.learn([make_sample(bandit, o.path, x, y, time=now) for o, x, y in outcomes], now)
        regrets.append(1 - means.mean())
    return np.array(regrets)


def test_decay_finds_a_moved_optimum_far_sooner():
    def measure_regret(half_life):
        workers = Workers(build_bandit(levels=["shop"], half_life=half_life), 1, 1)
        return compute_regrets(workers, 0, 160, lambda index: 0.3 if index < 100 else 0.55)[
            100:
        ].sum()

    assert measure_regret("5s") < measure_regret("never") / 2


def test_pooling_a_second_late_keeps_the_benefit_of_one_partition(monkeypatch):
    def compute_median_regret(partitions):
        bandit = build_bandit(levels=["shop"])
        runs = (Workers(bandit, partitions, partitions, seed=seed) for seed in range(5))
        return np.median(
            [compute_regrets(run, n, 40, lambda _: 0.3).sum() for n, run in enumerate(runs)]
        )

    one_partition_regret, four_partition_regret = compute_median_regret(1), compute_median_regret(4)
    monkeypatch.setattr(Learner, "merge_remote_updates", lambda *_: None)
    assert four_partition_regret < 1.2 * one_partition_regret < compute_median_regret(4)
