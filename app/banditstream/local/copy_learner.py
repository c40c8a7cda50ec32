"""The engine's policies, applied to copied posteriors, one request at a time."""

from collections.abc import Callable, Sequence
from typing import Any, override

import numpy as np

from banditstream.engine.policy_runner import PolicyRunner
from banditstream.local.model_copy import Entry, Header
from banditstream.model.arm_prediction import ArmMoments, build_gaussian_arms
from banditstream.model.arrays import Array
from banditstream.model.design import Design
from banditstream.model.likelihoods import LIKELIHOODS
from banditstream.model.model import is_bernoulli
from banditstream.model.posterior import BetaPosterior, CurvePosterior, Curves, Posterior
from banditstream.model.prediction import apply_features
from banditstream.policies import POLICIES
from banditstream.policies.action_sets import ActionSet
from banditstream.policies.policy import limit_extrapolation
from banditstream.state.keys import NO_ARM, Context
from banditstream.state.posteriors import RowLayout, Unpacker
from banditstream_schemas import Bandit
from banditstream_schemas.constraints import ActionConstraints
from banditstream_schemas.events import Features

_FIRST_ROW = np.zeros(1, np.intp)


class CopyLearner(PolicyRunner):
    """Each call takes one request."""

    def __init__(
        self, bandit: Bandit, get_entry: Callable[[Context], Entry], rng: np.random.Generator
    ) -> None:
        super().__init__(bandit, Design(bandit), POLICIES[bandit.policy](bandit), rng)
        self._get_entry = get_entry
        self.layout = RowLayout(bandit, self._design)
        self._is_bernoulli = is_bernoulli(bandit)
        # Reused, since making arrays costs more than the arithmetic on them.
        self._unpack_curve = self.layout.build_unpacker(_FIRST_ROW)
        self._variates = np.empty((2, 1))
        self._named_arms: tuple[dict[str, int], ActionSet, Unpacker] | None = None

    @override
    def choose(
        self, constraints: Sequence[ActionConstraints], now: float
    ) -> tuple[list[Any], list[Any]]:
        if constraints[0].count:
            return super().choose(constraints, now)
        action_set, posterior = self._build_posterior(constraints, now)
        probabilities = self._policy.compute_mixture(posterior, action_set, self._rng)
        variates = self._rng.random(out=self._variates)
        return action_set.sample_actions(probabilities, _FIRST_ROW, variates)

    @override
    def add_position_effects(self, posterior: Posterior, positions: Array) -> None:
        """They shift all arms alike, so no choice depends on them."""

    @override
    def _build_posterior(
        self, rows: Sequence[ActionConstraints], now: float
    ) -> tuple[ActionSet, Posterior]:
        """The posterior is valid until the next call."""
        (request,) = rows
        entry = self._get_entry((request.path, request.crossed))
        if self._bandit.action is None:
            return self._build_arm_posterior(request, entry)
        action_set, header = self._action_sets.build_action_set(rows), entry.header
        means, covariances, weights, intervals = self._unpack_curve(entry.values)
        curves = Curves(
            header.likelihood,
            means,
            covariances,
            _FIRST_ROW,
            weights,
            intervals,
            header.total_weight,
        )
        if request.features:
            curves = apply_features(
                curves, self._design.request_encoder.encode_row(request.features)
            )
        limit_extrapolation(action_set, curves)
        return action_set, CurvePosterior(curves, action_set.lookup_basis)

    def _build_arm_posterior(
        self, request: ActionConstraints, entry: Entry
    ) -> tuple[ActionSet, Posterior]:
        design, rows_by_arm = self._design, entry.header.arm_rows
        if request.allowed is None:
            action_set, unpack = self._get_named_arms(request, rows_by_arm)
            fields = unpack(entry.values)
        else:
            action_set = self._action_sets.build_action_set([request])
            table = np.frombuffer(entry.values).reshape(-1, self.layout.width)
            fields = self.layout.unpack(table.take(_find_rows(request.allowed, rows_by_arm), 0))
        if self._is_bernoulli:
            return action_set, BetaPosterior(np.array(fields)[:, None])
        columns, arm_count = design.request_encoder.encode_row(request.features), len(fields[0])
        if request.arm_features:
            arm_columns = design.arm_encoder.encode(request.arm_features)
            columns = design.join_columns(columns.repeat(arm_count, axis=0), arm_columns)
        return action_set, build_gaussian_arms(
            design,
            entry.header.likelihood,
            ArmMoments(*fields),
            arm_count,
            _FIRST_ROW,
            columns[None],
        )

    def _get_named_arms(
        self, request: ActionConstraints, rows_by_arm: dict[str, int]
    ) -> tuple[ActionSet, Unpacker]:
        if self._named_arms is None or self._named_arms[0] is not rows_by_arm:
            unpack = self.layout.build_unpacker(_find_rows(self._bandit.arms or (), rows_by_arm))
            self._named_arms = rows_by_arm, self._action_sets.build_action_set([request]), unpack
        return self._named_arms[1:]


def _find_rows(arms: Sequence[Any], rows_by_arm: dict[str, int]) -> Array:
    """An arm that the entry lacks gets the first row, that of a new arm."""
    return np.array([rows_by_arm.get(arm, 0) for arm in arms])


def load_kernels(bandit: Bandit) -> None:
    """Decide once from a dummy posterior, so that no call has to wait for a compilation."""
    header = Header(0.0, LIKELIHOODS[bandit.reward_type](), 1.0, {NO_ARM: 0})
    learner = CopyLearner(bandit, lambda _: entry, np.random.default_rng())
    entry = Entry(header, bytearray(np.ones(learner.layout.width).data), 0, 0.0)
    features, arm_features = (
        Features({name: next(iter(spec.values), 0.0) for name, spec in declared.items()})
        for declared in (bandit.features, bandit.arm_features)
    )
    request = ActionConstraints((), b"", 0, features)
    request.arm_features = [arm_features] if arm_features else []
    if span := bandit.action:
        request.low, request.high, request.stop = span.min, span.max, len(span.grid) or 1
        learner.choose([request], 0.0)
    request.allowed = [span.min] if span else [NO_ARM]
    learner.choose([request], 0.0)
