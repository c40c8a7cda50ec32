"""Applies a bandit's policy to batches of requests."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from banditstream.model.arrays import Array
from banditstream.model.design import Design
from banditstream.model.posterior import Posterior
from banditstream.policies.action_sets import ActionSet, ActionSetFactory
from banditstream.policies.distribution import (
    Distribution,
    GroupDistribution,
    sample_actions,
    select_best_actions,
)
from banditstream.policies.grouping import RequestGroup, group_requests
from banditstream.policies.policy import Policy
from banditstream.policies.ranking import Rankings
from banditstream_schemas import Bandit
from banditstream_schemas.constraints import ActionConstraints

_MAX_CHUNK_ELEMENTS, _ELEMENTS_PER_BIN = 2_000_000, 20


class PolicyRunner(ABC):
    """A subclass provides the posteriors. Actions are in money."""

    def __init__(
        self, bandit: Bandit, design: Design, policy: Policy, rng: np.random.Generator
    ) -> None:
        self._bandit, self._design, self._policy, self._rng = bandit, design, policy, rng
        self._action_sets = ActionSetFactory(bandit, design)

    @abstractmethod
    def add_position_effects(self, posterior: Posterior, positions: Array) -> None:
        """Shift each row of `posterior`, in place, to its entry of the list `positions` (n,)."""

    @abstractmethod
    def _build_posterior(
        self, rows: Sequence[ActionConstraints], now: float
    ) -> tuple[ActionSet, Posterior]:
        """The feasible actions of `rows`, and the posterior of their expected rewards."""

    def choose(
        self, constraints: Sequence[ActionConstraints], now: float
    ) -> tuple[list[Any], list[Any]]:
        """An action for each request, and its propensity; for one with `count`, a list of each."""
        return sample_actions(
            self._iterate_distributions(constraints, now), len(constraints), self._rng
        )

    def compute_distribution(
        self, constraints: Sequence[ActionConstraints], now: float
    ) -> Distribution:
        """What `choose` samples from. For a list, that is the distribution of its last position."""
        return Distribution(self._iterate_distributions(constraints, now), len(constraints))

    def select_best_actions(
        self, constraints: Sequence[ActionConstraints], now: float
    ) -> list[Any]:
        """The action with the highest mean payoff; for a request with `count`, a list of them."""
        actions: list[Any] = [None] * len(constraints)
        for group, action_set, posterior in self.iterate_posteriors(constraints, now):
            payoffs = action_set.unit_payoffs * posterior.compute_means()
            best_actions = select_best_actions(group, action_set, payoffs)
            for index, action in zip(
                group.get_request_indices().tolist(), best_actions, strict=True
            ):
                actions[index] = action
        return actions

    def iterate_posteriors(
        self, constraints: Sequence[ActionConstraints], now: float
    ) -> Iterator[tuple[RequestGroup, ActionSet, Posterior]]:
        for group in self._group_requests(constraints, len(constraints)):
            yield group, *self._build_posterior(group.constraints, now)

    def get_max_rows(self, bin_count: int) -> int:
        """The size of a chunk. A row has a covariance matrix for its curve, or for each arm."""
        matrix_count = 1 if self._bandit.action else bin_count
        row_elements = matrix_count * self._design.size**2 + bin_count * _ELEMENTS_PER_BIN
        return max(_MAX_CHUNK_ELEMENTS // row_elements, 1)

    def _iterate_distributions(
        self, constraints: Sequence[ActionConstraints], now: float
    ) -> Iterator[GroupDistribution]:
        for group in self._group_requests(constraints, self._policy.max_sharing):
            action_set, posterior = self._build_posterior(group.constraints, now)
            policy, rankings = self._policy, None
            if group.constraints[0].count:
                scores = policy.compute_scores(posterior, action_set, self._rng)
                rankings = Rankings(
                    scores, action_set.candidates, policy.uniform_fraction, self._rng
                )
                positions = np.array([row.position for row in group.constraints])
                probabilities = rankings.compute_probabilities(positions)
                self.add_position_effects(posterior, positions)
            else:
                probabilities = policy.compute_mixture(posterior, action_set, self._rng)
            yield GroupDistribution(group, action_set, posterior, probabilities, rankings)

    def _group_requests(
        self, constraints: Sequence[ActionConstraints], max_sharing: int
    ) -> list[RequestGroup]:
        return group_requests(
            constraints, self._action_sets.get_width, self.get_max_rows, max_sharing
        )
