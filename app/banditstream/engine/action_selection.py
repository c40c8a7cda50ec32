"""Whether the policy, a holdout or a pause determines each request's action."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from banditstream.engine.policy_runner import PolicyRunner
from banditstream.state.columns import gather
from banditstream.state.pauses import Pauses
from banditstream_schemas import Bandit, Request
from banditstream_schemas.constraints import ActionConstraints, is_within_limits
from banditstream_schemas.events import Source
from banditstream_schemas.keys import is_in_holdout

Choices = tuple[list[Any], list[Any], list[Source], list[float]]
"""The columns `actions`, `propensities`, `sources` and `holdouts`.

A request with `count` has a list in each of the first two.
"""


class PolicyState(Protocol):
    """The part of a `State` that choosing needs. A `LocalClient` has no other."""

    bandits: dict[str, Bandit]
    pauses: Pauses

    @property
    def learners(self) -> Mapping[str, PolicyRunner]: ...


def choose_actions(
    state: PolicyState,
    name: str,
    requests: Sequence[Request],
    constraints: Sequence[ActionConstraints],
    now: float,
) -> Choices:
    """Draw from the policy, except where a holdout or a pause dictates the action."""
    bandit, learner, count = state.bandits[name], state.learners[name], len(requests)
    sources: list[Source] = ["policy"] * count
    holdouts = [0.0] * count
    if not bandit.holdout and not state.pauses.has_rules(name):
        return (*learner.choose(constraints, now), sources, holdouts)

    actions: list[Any] = [0.0] * count
    propensities: list[Any] = [[1.0] * row.count or 1.0 for row in constraints]
    policy_rows, greedy_rows = [], []
    for row, request in enumerate(requests):
        baseline = get_feasible_baseline(bandit, request)
        if state.pauses.is_paused(name, constraints[row].path):
            sources[row] = "paused"
        elif baseline is not None and bandit.holdout and not request.shadow:
            holdouts[row] = bandit.holdout
            if is_in_holdout(name, request.unit or request.id, bandit.holdout):
                sources[row] = "holdout"
        if sources[row] == "policy":
            policy_rows.append(row)
        elif baseline is None:
            greedy_rows.append(row)
        else:
            actions[row] = _complete_list(bandit, constraints[row], baseline)
    if policy_rows:
        draws = learner.choose(gather(constraints, policy_rows), now)
        for row, action, propensity in zip(policy_rows, *draws, strict=True):
            actions[row], propensities[row] = action, propensity
    if greedy_rows:
        greedy_actions = learner.select_best_actions(gather(constraints, greedy_rows), now)
        for row, action in zip(greedy_rows, greedy_actions, strict=True):
            actions[row] = action
    return actions, propensities, sources, holdouts


def _complete_list(bandit: Bandit, constraints: ActionConstraints, baseline: float | str) -> object:
    """A baseline's list continues with the allowed arms in their given order."""
    if not constraints.count:
        return baseline
    arms = dict.fromkeys([baseline, *(constraints.allowed or bandit.arms or ())])
    return list(arms)[: constraints.count]


def get_feasible_baseline(bandit: Bandit, request: Request) -> float | str | None:
    baseline = request.baseline
    return (
        baseline if baseline is not None and is_within_limits(bandit, request, baseline) else None
    )
