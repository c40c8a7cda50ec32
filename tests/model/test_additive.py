"""The sum of all effects against one dense Gaussian process."""

from itertools import chain, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from learning import NOW, Workers, build_bandit, build_learner, make_sample

from banditstream.model import period_variances
from banditstream.model.chains import SHAPE_STEP
from banditstream.model.defaults import Defaults
from banditstream.model.periods import PERIOD_SECONDS
from banditstream.state import maintenance

ARMS = ["x", "y", "z"]
DESIGNS = [
    (["store"], [["brand"]]),
    (["region", "store"], [["brand"]]),
    (["store"], [["category", "brand"]]),
    (["store"], [["brand"], ["device"]]),
    ([], [["brand"]]),
]
PERIOD_COUNT = 6


class RandomDesign:
    """Samples of random contexts, some of which stop early, with a shock for each brand and day."""

    def __init__(self, seed, levels, crossed, has_arms, sample_count=150):
        rng, self.hierarchies = np.random.default_rng(seed), [levels, *crossed]
        names = ["root", *chain(*self.hierarchies), *["interaction"] * bool(levels)]
        prior = {"spread": {name: rng.uniform(0.3, 1.2) for name in names}, "length_scale": 0.4}
        actions = {"arms": ARMS} if has_arms else {"prior": prior}
        self.bandit = build_bandit(levels=levels, crossed=crossed, half_life="36500d", **actions)
        self.actions = ARMS if has_arms else [0.1, 0.5, 0.9]
        shocks, self.trials = rng.normal(0, 0.5, (3, PERIOD_COUNT)), []
        for day in np.sort(rng.integers(PERIOD_COUNT, size=sample_count)).tolist():
            path, *crossed_paths = (
                self.draw_path(rng, hierarchy) for hierarchy in self.hierarchies
            )
            action = str(rng.choice(ARMS)) if has_arms else rng.random()
            level = sum(0.5 * int(name) for names in (path, *crossed_paths) for name in names)
            reward = rng.normal(
                7 + level + shocks[int(crossed_paths[0][0]) if crossed_paths[0] else 0, day]
            )
            time = NOW + day * PERIOD_SECONDS
            self.trials.append(
                make_sample(
                    self.bandit, path, action, reward, time=time, crossed=tuple(crossed_paths)
                )
            )
        self.now = NOW + PERIOD_COUNT * PERIOD_SECONDS
        known = [(sample.path, sample.crossed) for sample in self.trials[:6]]
        unseen = [("new",) * len(hierarchy) for hierarchy in self.hierarchies]
        self.contexts = [*known, (unseen[0], known[0][1]), (known[0][0], tuple(unseen[1:]))]

    @staticmethod
    def draw_path(rng, levels):
        length = len(levels) - (rng.random() < 0.1)
        return tuple(map(str, rng.integers(3, size=max(length, 0))))

    def solve(self, model):
        """The means and sds of `contexts` x `actions`, with the variances that `model` has."""
        queries = [
            (*context, action, None) for context, action in product(self.contexts, self.actions)
        ]
        samples = [(t.path, t.crossed, t.action, t.time // PERIOD_SECONDS) for t in self.trials]
        covariance = self.build_covariance(model, samples + queries)
        observed, queried = slice(len(samples)), slice(len(samples), None)
        ages = self.now - np.array([sample.time for sample in self.trials])
        inverse = np.linalg.inv(
            covariance[observed, observed] + np.diag(2 ** (ages / self.bandit.half_life))
        )
        rewards = np.array([sample.reward for sample in self.trials])
        cross = covariance[queried, observed]
        constant = inverse.sum(axis=0) @ rewards / inverse.sum()  # which has a flat prior
        residuals, loadings = rewards - constant, 1 - (cross @ inverse).sum(axis=1)
        noise = residuals @ inverse @ residuals / (len(samples) - 3)
        variances = np.diag(covariance[queried, queried] - cross @ inverse @ cross.T)
        sds = np.sqrt(noise * (variances + loadings**2 / inverse.sum()))
        return constant + cross @ inverse @ residuals, sds

    def build_covariance(self, model, points):
        def compute_equality_matrix(keys):
            return np.array([[a is not None and a == b for b in keys] for a in keys])

        def get_node(point, name):
            [(index, levels)] = [pair for pair in enumerate(self.hierarchies) if name in pair[1]]
            path, length = (point[0], *point[1])[index], levels.index(name) + 1
            return path[:length] if len(path) >= length else None

        def is_complete(point):
            return list(map(len, (point[0], *point[1]))) == list(map(len, self.hierarchies))

        has_arms, count = bool(self.bandit.arms), len(points)
        positions = np.array([0.0 if has_arms else point[2] for point in points])
        rows = model.design.build_rows(positions, np.empty((count, 0)))
        same_arm = compute_equality_matrix([point[2] if has_arms else "" for point in points])
        levels = {
            name: compute_equality_matrix([get_node(p, name) for p in points])
            for name in self.bandit.all_levels
        }
        total = np.zeros((count, count))
        for (role, name), covariance in zip(
            model.effects.tiers, model.tiers.covariances, strict=True
        ):
            same = same_arm if role in ("root", "level", "interaction") else 1
            if role == "interaction":
                same = same * compute_equality_matrix(
                    [point[:2] if is_complete(point) else None for point in points]
                )
            total += same * levels.get(name, 1) * (rows @ covariance @ rows.T)

        days = [point[3] for point in points]
        today = max(filter(None, days))
        ages = np.array([today - (day or today) for day in days])
        shared_steps, same_day = np.minimum.outer(ages, ages), compute_equality_matrix(days)
        level_shock, shape_shock, level_step, shape_step = Defaults.period_variances
        factors, _ = period_variances.build_factors(
            model.family.build_drift_covariance(model.tiers)
        )
        shapes = rows @ factors[SHAPE_STEP].T
        total += (shape_shock * same_day + shape_step * shared_steps) * (shapes @ shapes.T)
        for same in [1, *levels.values(), *[same_arm] * has_arms]:
            total += same * (level_shock * same_day + level_step * shared_steps)
        return total


@pytest.fixture(scope="module", autouse=True)
def _fixed_variances():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Defaults, "period_strength", 1e14)
        patch.setattr(Defaults, "period_degrees_of_freedom", 1e14)
        patch.setattr(Defaults, "drift_half_life", np.inf)
        patch.setattr(Defaults, "min_retention", 1.0)
        patch.setattr(Defaults, "period_variances", (0.4**2, 0.02, 0.01, 0.01))
        patch.setattr(maintenance, "_CONVERGENCE_TOLERANCE", 1e-6)
        patch.setattr(maintenance, "_MAX_ITERATIONS", 1000)
        yield


def predict_all(design, get_learner):
    curves = [
        get_learner(path).predict(path, design.actions, {}, design.now, crossed)
        for path, crossed in design.contexts
    ]
    return np.concatenate(curves, axis=1)


@settings(max_examples=14, phases=["generate"])
@given(st.integers(0, 10**6), st.sampled_from(DESIGNS), st.booleans())
def test_crossed_designs_with_period_effects_equal_a_dense_solve(seed, hierarchies, has_arms):
    design = RandomDesign(seed, *hierarchies, has_arms)
    learner = build_learner(design.bandit)
    learner.state.model.family.is_fixed = True
    learner.learn(design.trials, design.now)
    learner.fit_prior(design.now)
    means, sds = predict_all(design, lambda _: learner)
    dense_means, dense_sds = design.solve(learner.state.model)
    assert means == pytest.approx(dense_means, abs=1e-4)
    assert sds == pytest.approx(dense_sds, rel=0.25)


@pytest.mark.parametrize("has_arms", [False, True])
def test_three_workers_approach_the_dense_solve(has_arms, monkeypatch):
    monkeypatch.setattr(maintenance, "_TOLERANCE", 1e-4)
    design = RandomDesign(0, *DESIGNS[1], has_arms)
    workers = Workers(design.bandit, 3, 6)
    for learner in workers.learners:
        learner.state.model.family.is_fixed = True
    workers.learn(design.trials, design.now)
    for second in range(80):
        workers.exchange(design.now + second)
    means, sds = predict_all(design, workers.get_owner)
    dense_means, dense_sds = design.solve(workers.learners[0].state.model)
    assert np.abs((means - dense_means) / dense_sds).max() < 0.05
    assert sds == pytest.approx(dense_sds, rel=0.25)
