"""The migration of format 1's pending decisions, each under its own key, to pages."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import batched, chain

from banditstream.state.pages import Columns, JoinedReward, JoinState, Page, paginate
from banditstream.state.pending import PendingStore
from banditstream.state.store import PREFIX_BYTES, TIMER, Store, build_prefix, scan_pages
from banditstream.state.timers import ExpiringRecord, deserialize_timer, load_records
from banditstream_schemas import Request
from banditstream_schemas.events import Source
from banditstream_schemas.versioned import Deserializer

DECISION = b"d"
_KEYS_PER_COMMIT = 5000


class Decision(ExpiringRecord):
    request: Request
    decision_id: str
    action: float | str
    propensity: float
    source: Source
    holdout: float
    time: float
    config_version: str
    rewards: tuple[JoinedReward, ...] = ()
    applied_action: float | str | None = None
    is_withdrawn: bool = False
    answer_count: int = 1
    late_answer_ids: tuple[str, ...] = ()
    is_finalized: bool = False


_deserialize_decision = Deserializer(Decision)


def migrate_decisions(store: Store, partitions: Collection[int]) -> Iterator[None]:
    """Rewrite the decisions in steps, yielding whenever the caller should commit.

    Each step is complete in itself, so an interrupted migration resumes where it stopped.
    """
    unmigrated = [p for p in partitions if any(scan_pages(store, build_prefix(p, DECISION), 1))]
    pending = PendingStore(store, unmigrated)
    for partition in unmigrated:
        for keys in batched(_iterate_keys(store, partition), _KEYS_PER_COMMIT, strict=False):
            if decisions := load_records(store, keys, _deserialize_decision):
                for page in _build_pages(partition, decisions):
                    pending.append(page)
                store.write(dict.fromkeys(decisions))
                yield


def _iterate_keys(store: Store, partition: int) -> Iterator[bytes]:
    """First in the timers' order, which fills pages; then any decision that has no timer."""
    prefix = build_prefix(partition, DECISION)
    for _, value in chain.from_iterable(scan_pages(store, build_prefix(partition, TIMER), 100)):
        keys = (key for _, key in deserialize_timer(value).entries)
        yield from (key for key in keys if key[:PREFIX_BYTES] == prefix)
    yield from (key for key, _ in chain.from_iterable(scan_pages(store, prefix)))


def _build_pages(partition: int, decisions: Mapping[bytes, Decision]) -> Iterator[Page]:
    groups: dict[tuple[str, float, float, str], list[Decision]] = defaultdict(list)
    for decision in decisions.values():
        header = decision.request.bandit, decision.time, decision.deadline, decision.config_version
        groups[header].append(decision)
    for header, group in groups.items():
        for page_rows, serialized in paginate([row.request for row in group], 0, len(group)):
            rows = group[page_rows]
            columns = Columns(
                *header,
                [row.request.id for row in rows],
                [row.key_hash for row in rows],
                [row.action for row in rows],
                [row.propensity for row in rows],
                [row.source for row in rows],
                [row.holdout for row in rows],
                serialized,
            )
            page = Page(partition, columns)
            decision_ids = columns.format_decision_ids()
            join_states = enumerate(map(_build_join_state, rows, decision_ids, strict=True))
            page.join_states = {row: state for row, state in join_states if state != JoinState()}
            yield page


def _build_join_state(decision: Decision, derived_id: str) -> JoinState:
    return JoinState(
        decision.rewards,
        decision.applied_action,
        decision.is_withdrawn,
        decision.answer_count,
        decision.late_answer_ids,
        decision.is_finalized,
        None if decision.decision_id == derived_id else (decision.decision_id, decision.time),
    )
