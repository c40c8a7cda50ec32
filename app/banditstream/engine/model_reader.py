"""Queries on one bandit's model."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple, override

import numpy as np

from banditstream.engine.inspection import inspect_context
from banditstream.engine.policy_runner import PolicyRunner
from banditstream.model import basis
from banditstream.model.arrays import Array
from banditstream.model.evidence import WEIGHT_SUM
from banditstream.model.posterior import (
    BetaPosterior,
    CurvePosterior,
    GaussianArmPosterior,
    Posterior,
)
from banditstream.policies.action_sets import ActionSet, Choice, EnumeratedActions
from banditstream.policies.policy import Policy, limit_extrapolation
from banditstream.state.contexts import find_contexts, find_excess_contexts, get_context_limit
from banditstream.state.keys import Context
from banditstream.state.model_state import ModelState
from banditstream.state.posteriors import PosteriorBlock, export_posteriors, scan_contexts
from banditstream.state.queries import query_arms, query_coefficients, query_curves
from banditstream_schemas import Bandit, InvalidEvent, Prior
from banditstream_schemas.constraints import ActionConstraints
from banditstream_schemas.events import Features
from banditstream_schemas.features import read_features
from banditstream_schemas.inspection import Inspection
from banditstream_schemas.keys import ContextPath
from banditstream_schemas.samples import TrainingSample

_get_context = attrgetter("path", "crossed")


class Curve(NamedTuple):
    """The posterior of the expected reward of each action."""

    mean: Array
    sd: Array


class ModelReader(PolicyRunner):
    """Reads the model in `state`, for the policy, for predictions and for inspection."""

    def __init__(
        self, bandit: Bandit, state: ModelState, policy: Policy, rng: np.random.Generator
    ) -> None:
        super().__init__(bandit, state.model.design, policy, rng)
        self.state = state

    def predict(
        self,
        path: ContextPath,
        actions: Sequence[Choice],
        features: Features | None,
        now: float,
        crossed: tuple[ContextPath, ...] = (),
        arm_features: Sequence[Features] = (),
    ) -> Curve:
        """Actions are in the range's own units. An arm without `arm_features` keeps its last."""
        if not len(actions):
            return Curve(np.empty(0), np.empty(0))
        context = path, crossed
        posterior = self._query_posterior(
            [context], [features or {}], [actions], now, [arm_features]
        )
        mean, sd = posterior.compute_moments()
        return Curve(mean[0], sd[0])

    def compute_log_likelihoods(self, samples: Sequence[TrainingSample], now: float) -> Array:
        """The log density of each sample's reward, before any of them is learned."""
        densities, max_rows = np.empty(len(samples)), self.get_max_rows(1)
        outcomes = np.array([(sample.reward, sample.exposure) for sample in samples], float)
        for start in range(0, len(samples), max_rows):
            chunk = samples[rows := slice(start, start + max_rows)]
            features, actions = [s.features for s in chunk], [[s.action] for s in chunk]
            posterior = self._query_posterior(map(_get_context, chunk), features, actions, now)
            self.add_position_effects(posterior, np.array([s.position for s in chunk]))
            densities[rows] = posterior.compute_log_density(*outcomes[rows].T[:, :, None])[:, 0]
        return densities

    def inspect(
        self,
        path: ContextPath,
        features: Features | None,
        cost_or_value: float | None,
        now: float,
        crossed: tuple[ContextPath, ...] = (),
    ) -> Inspection:
        """Features that are left out take their default, or else their middle or first value."""
        defaults: Features = {
            name: spec.values[0] if spec.values else ((spec.min or 0) + (spec.max or 0)) / 2
            for name, spec in self._bandit.features.items()
        }
        context = path, crossed
        features = defaults | read_features(self._bandit.features, features or {})
        inspection = inspect_context(self.state.cache, context, features, cost_or_value, now)
        inspection.delay = self.state.feed_report.describe_delay()
        return inspection

    def list_contexts(self, parent: ContextPath, containing: str, limit: int) -> list[ContextPath]:
        return find_contexts(self.state.cache, 0, parent, containing, limit)

    def list_crossed_contexts(
        self, hierarchy_index: int, parent: ContextPath, containing: str, limit: int
    ) -> list[ContextPath]:
        """Like `list_contexts`, for the hierarchy `bandit.crossed[hierarchy_index]`."""
        return find_contexts(self.state.cache, hierarchy_index + 1, parent, containing, limit)

    def scan_contexts(self, cursor: bytes, partition: int) -> tuple[list[Context], bytes]:
        return scan_contexts(self.state.cache, cursor, partition)

    def export_posteriors(self, contexts: Sequence[Context], now: float) -> list[PosteriorBlock]:
        return list(export_posteriors(self.state.cache, contexts, now))

    def measure_evidence(self, now: float) -> float:
        """The sum of the decayed weights of all contexts' samples."""
        model = self.state.cache.model
        return float(model.forest.get_statistics([model.root], now)[0, WEIGHT_SUM])

    def describe_prior(self) -> Prior:
        """The prior in use, in the configuration's terms."""
        return self.state.model.describe_prior()

    def admit_contexts(
        self, events: Sequence[ActionConstraints | TrainingSample]
    ) -> dict[int, InvalidEvent]:
        """By index, the events refused because they would add a replicated context too many."""
        cache = self.state.cache
        max_added = len(events) * (len(self._bandit.all_levels) - 1 + bool(self._bandit.crossed))
        if cache.replicated_context_count + max_added <= get_context_limit(cache):
            return {}
        distinct = list(dict.fromkeys(contexts := list(map(_get_context, events))))
        errors = {distinct[i]: error for i, error in find_excess_contexts(cache, distinct).items()}
        return {i: errors[c] for i, c in enumerate(contexts if errors else ()) if c in errors}

    @override
    def add_position_effects(self, posterior: Posterior, positions: Array) -> None:
        if isinstance(posterior, GaussianArmPosterior | BetaPosterior):
            posterior.add_offsets(self.state.model.position_effects[positions])

    @override
    def _build_posterior(
        self, rows: Sequence[ActionConstraints], now: float
    ) -> tuple[ActionSet, Posterior]:
        cache, now = self.state.cache, self.state.model.forest.quantize_time(now)
        action_set, contexts = self._action_sets.build_action_set(rows), map(_get_context, rows)
        features = [row.features for row in rows]
        if self._bandit.action is None:
            assert isinstance(action_set, EnumeratedActions)
            arm_features = [row.arm_features for row in rows]
            return action_set, self._query_posterior(
                contexts, features, action_set.lists, now, arm_features
            )
        curves = query_coefficients(cache, contexts, features, now)
        limit_extrapolation(action_set, curves)
        return action_set, CurvePosterior(curves, action_set.lookup_basis)

    def _query_posterior(
        self,
        contexts: Iterable[Context],
        features: Sequence[Features],
        actions: Sequence[Sequence[Choice]],
        now: float,
        arm_features: Sequence[Sequence[Features]] = (),
    ) -> Posterior:
        if self._bandit.action is None:
            return query_arms(self.state.cache, contexts, features, actions, now, arm_features)  # type: ignore[arg-type]
        rows = basis.evaluate(self._design.get_positions(np.array(actions, float)))
        return query_curves(self.state.cache, contexts, features, rows, now)
