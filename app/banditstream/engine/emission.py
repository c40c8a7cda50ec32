"""From a page's rows to outcomes, and from outcomes to model updates."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from banditstream.engine.outcomes import build_closing, build_outcomes
from banditstream.engine.state import State
from banditstream.state.columns import gather
from banditstream.state.pages import JoinState, Page
from banditstream_schemas import Bandit, InvalidEvent, Outcome
from banditstream_schemas.samples import (
    TrainingSample,
    build_sample_changes,
    build_trusted_samples,
)


def emit_outcomes(state: State, page_rows: Mapping[Page, list[int] | None], now: float) -> None:
    """Give these rows of each page (None for all) their outcomes, and learn from the outcomes."""
    samples: dict[str, list[TrainingSample]] = defaultdict(list)
    unvalidated = []
    for page, rows in page_rows.items():
        if rows == []:
            continue
        columns, bandit = page.columns, state.bandits.get(page.columns.bandit)
        outcomes = build_outcomes(page, closing := build_closing(bandit, page, rows, now))
        state.outcomes[page.partition].append(state.build_outcome_batch(outcomes, (page, closing)))
        if bandit and _is_validated(page, bandit) and columns.bandit not in state.deferred_bandits:
            key_hashes = columns.key_hashes if rows is None else gather(columns.key_hashes, rows)
            samples[columns.bandit] += build_trusted_samples(bandit, outcomes, key_hashes)
        else:
            unvalidated.append((page.partition, outcomes))
    _learn_or_defer(state, unvalidated, now)
    state.update_models(samples, now)


def emit_revisions(state: State, updates: Mapping[Page, dict[int, JoinState]], now: float) -> None:
    """Give rows that have had their outcome these join states, and the next revision."""
    batches = []
    for page, join_states in updates.items():
        if rows := list(join_states):
            previous_states = page.select_join_states(rows)
            page.join_states |= {
                row: replace(join_state, revision=join_state.revision + 1)
                for row, join_state in join_states.items()
            }
            closing = build_closing(state.bandits[page.columns.bandit], page, rows, now)
            closing.previous_states = previous_states
            batches.append((page.partition, outcomes := build_outcomes(page, closing)))
            state.outcomes[page.partition].append(
                state.build_outcome_batch(outcomes, (page, closing))
            )
    _learn_or_defer(state, batches, now)


def _learn_or_defer(state: State, batches: list[tuple[int, list[Outcome]]], now: float) -> None:
    """Each batch has the outcomes of one page."""
    ready = []
    for partition, outcomes in batches:
        if outcomes[0].bandit in state.deferred_bandits:
            state.deferred_outcomes += [(partition, outcome) for outcome in outcomes]
        else:
            ready.append((partition, outcomes))
    learn_outcomes(state, ready, now)


def learn_outcomes(
    state: State, batches: Iterable[tuple[int, Sequence[Outcome]]], now: float
) -> None:
    """Learn from outcomes of any configuration, given with the partition that holds them."""
    samples: dict[str, list[TrainingSample]] = defaultdict(list)
    for partition, outcomes in batches:
        for outcome in outcomes:
            bandit = state.bandits.get(outcome.bandit)
            if not (changes := build_compatible_changes(bandit, outcome) if bandit else []):
                continue
            if (owner := changes[0].key_hash % state.shard.partitions) == partition:
                samples[outcome.bandit] += changes
            else:  # A rebuild has given its context another owner.
                state.repartitioned_outcomes.append((partition, owner, outcome))
    state.update_models(samples, now)


def build_compatible_changes(bandit: Bandit, outcome: Outcome) -> list[TrainingSample]:
    """Empty for an outcome of a configuration that is incompatible with `bandit`."""
    try:
        return build_sample_changes(bandit, outcome)
    except InvalidEvent:
        return []


def _is_validated(page: Page, bandit: Bandit) -> bool:
    """Whether the page's requests and actions were validated under this `bandit`."""
    applied_actions = {join_state.applied_action for join_state in page.join_states.values()}
    return page.columns.config_version == bandit.version and applied_actions <= {None}
