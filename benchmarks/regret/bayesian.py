"""`bayesianbandits`, on the stacked sparse design that its hierarchical models use.

It is given more than its own agents would take: the payoff is worked out from a model of the
outcome, rewards are standardised, a round has many posterior draws rather than one, and the search
may narrow those draws. A list is the top of one draw, and its positions have a weight each.
"""

import bayesianbandits as bb
import numpy as np
from bayesianbandits._sparse_bayesian_linear_regression import SparseSolver, solver
from scipy import sparse, special

from banditstream.simulation.stacked import LENGTH_SCALE, StackedDesign

ACTION_COUNT = 64
FREQUENCY_COUNT = 6
DRAW_COUNT = 16
LINKS = {"binary": "logit", "count": "log"}


def build_grid(scenario):
    """The values of each setting. The first is the library's default, where it has one."""
    estimators = ["nig", "eb-normal"]
    if scenario.bandit.reward_type in LINKS:
        estimators = ["glm", "glm-rvga", "eb-glm", *estimators]
    return {
        "estimator": estimators,
        "below_root": [1, 0.5, 0.25, 0.1],
        "precision": [1, 0.1, 0.3, 3, 10],
        "draw_scale": [1, 0.5, 0.25],
        "length_scale": [LENGTH_SCALE, 0.1, 0.4] if scenario.bandit.action else [None],
        "half_life": [None, 0.5, 0.15, 0.05],  # as a fraction of the run
        "arm_scale": [1, 0.5, 0.25, 0] if scenario.bandit.arm_features else [None],
        "feature_scale": [1, 0.5, 2] if scenario.bandit.arm_features else [None],
    }


def build_basis(environment, actions, length_scale, arm_scale, feature_scale):
    constant = np.ones(len(actions))
    if environment.bandit.arm_features:
        own, shared = arm_scale * np.eye(len(actions)), feature_scale * environment.arm_columns
        return np.column_stack([constant, own, shared])
    if environment.arms:
        return np.column_stack([constant, np.eye(len(actions))])
    # Frequencies at even quantiles follow the RBF kernel much better than random ones.
    quantiles = 0.5 + (np.arange(FREQUENCY_COUNT) + 0.5) / (2 * FREQUENCY_COUNT)
    positions = environment.to_positions(actions)
    angles = np.outer(positions, special.ndtri(quantiles) / length_scale)
    fourier_features = np.hstack([np.cos(angles), np.sin(angles)]) / np.sqrt(FREQUENCY_COUNT)
    return np.column_stack([constant, 2 * positions - 1, fourier_features])


def build_estimator(name, precision, link, rng):
    common = {"sparse": True, "random_state": rng}
    match name:
        case "nig":
            return bb.NormalInverseGammaRegressor(lam=float(precision), **common)
        case "eb-normal":
            return bb.EmpiricalBayesNormalRegressor(precision, **common)
        case "glm":
            return bb.BayesianGLM(precision, link=link, **common)
        case "glm-rvga":
            approximator = bb.RVGAApproximator()
            return bb.BayesianGLM(precision, link=link, approximator=approximator, **common)
        case "eb-glm":
            return bb.EmpiricalBayesGLM(precision, link=link, **common)


class Agent:
    def __init__(
        self, episode, estimator, below_root, precision, draw_scale, half_life, **basis_settings
    ):
        if solver is not SparseSolver.CHOLMOD:
            raise SystemExit("bayesianbandits has no CHOLMOD here: see benchmarks/README.md")
        environment = episode.environment
        actions = environment.list_candidate_actions(ACTION_COUNT)
        basis = build_basis(environment, actions, **basis_settings)
        self.design = StackedDesign(environment, actions, basis, below_root)
        self.link = LINKS[environment.bandit.reward_type] if "glm" in estimator else None
        self.is_log_normal = environment.bandit.reward_type == "positive"
        self.model = build_estimator(estimator, precision, self.link, episode.build_agent_rng())
        self.draw_scale = draw_scale
        self.forgetting = half_life and bb.StabilizedForgetting(
            0.5 ** (1 / (half_life * len(episode.rounds)))
        )
        self.position_count = environment.scenario.list_length
        width = self.design.width + max(self.position_count - 1, 0)
        self.identity = sparse.eye_array(width, format="csc")
        self.standardization = None

    def choose(self, batch, now):
        # Predictions for the identity matrix are the weights: far cheaper than a row per action.
        weights = self.model.sample(self.identity, size=DRAW_COUNT)
        if self.link:
            weights = (special.logit if self.link == "logit" else np.log)(weights).clip(-36, 36)
        weights = self.model.coef_ + self.draw_scale * (weights - self.model.coef_)
        weights = weights[np.arange(len(batch)) % DRAW_COUNT, : self.design.width]
        curves = self.design.compute_curves(batch, weights)
        if self.standardization:
            curves = self.standardization[0] + self.standardization[1] * curves
        if self.link == "logit":
            curves = special.expit(curves)
        elif self.link == "log" or self.is_log_normal:
            curves = np.exp(curves.clip(max=50))
        return self.design.select_best_actions(batch, curves)

    def learn(self, batch, actions, rewards, now):
        if not self.link:
            rewards = np.log(rewards) if self.is_log_normal else rewards
            self.standardization = self.standardization or (rewards.mean(), rewards.std() or 1)
            rewards = (rewards - self.standardization[0]) / self.standardization[1]
        if self.forgetting:
            self.model.decay(self.forgetting)
        self.model.partial_fit(self.build_rows(batch, actions), rewards.T.ravel())

    observe = learn

    def build_rows(self, batch, actions):
        """For lists, all the rows of one position after another."""
        if not self.position_count:
            return self.design.build_rows(batch, actions)
        rows = sparse.vstack([self.design.build_rows(batch, column) for column in actions.T])
        positions = np.eye(self.position_count)[:, 1:].repeat(len(batch), axis=0)
        return sparse.hstack([rows, sparse.csc_array(positions)], format="csc")


build_agent = Agent
