"""From observations to model updates, each counted once."""

import zlib
from collections.abc import Iterable, Sequence
from itertools import batched, repeat
from operator import add

from msgspec.structs import replace

from banditstream.engine.outcomes import build_template
from banditstream.engine.state import RejectCallback, State
from banditstream.state.columns import gather, group_indices
from banditstream.state.store import OBSERVATION, Store, build_bandit_prefix
from banditstream.state.timers import ExpiringRecord, load_records
from banditstream_schemas import Bandit, InvalidEvent, Outcome
from banditstream_schemas.constraints import compute_payoff
from banditstream_schemas.samples import TrainingSample
from banditstream_schemas.validation import ObservationBatch
from banditstream_schemas.versioned import Deserializer, serialize

RETENTION_HALF_LIVES = 20
"""An observation's id is deleted once its weight has decayed to a millionth."""
_OUTCOMES_PER_BATCH = 256


class DeduplicationRecord(ExpiringRecord):
    """An observation has been counted."""

    checksum: int
    covers_time: bool = False
    """Whether `checksum` also covers the time and the exposure, which format 1 left out."""


_deserialize_record = Deserializer(DeduplicationRecord)


def build_observation_keys(
    partitions: Iterable[int], bandits: Iterable[str], observation_ids: Iterable[str]
) -> list[bytes]:
    prefixes = map(build_bandit_prefix, partitions, repeat(OBSERVATION), bandits, strict=False)
    return list(map(add, prefixes, map(str.encode, observation_ids), strict=True))


def compute_checksum(sample: TrainingSample, *further_values: float) -> int:
    values = sample.path, sample.action, sample.reward, *sample.crossed, *further_values
    return zlib.crc32(serialize((*values, sample.position) if sample.position else values))


def build_deduplication_records(
    bandits: Iterable[Bandit], samples: Iterable[TrainingSample], now: float
) -> list[DeduplicationRecord]:
    return [
        DeduplicationRecord(
            sample.key_hash,
            now + RETENTION_HALF_LIVES * bandit.half_life,
            compute_checksum(sample, sample.time, sample.exposure),
            True,
        )
        for bandit, sample in zip(bandits, samples, strict=True)
    ]


def observe(state: State, batch: ObservationBatch, now: float, reject: RejectCallback) -> None:
    names, samples, bandits = batch.bandits, batch.samples, state.bandits
    keys = build_observation_keys(batch.partitions, names, batch.ids)
    records = build_deduplication_records([bandits[name] for name in names], samples, now)
    new_indices, repeats = deduplicate(state.store, keys, records, samples, reject)
    admitted = state.admit_contexts(samples, names, new_indices, repeats, reject)

    for name, indices in admitted.items():
        state.timers.put_with_expiry({keys[index]: records[index] for index in indices})
        for partition, positions in group_indices(gather(batch.partitions, indices)).items():
            for chunk in batched(gather(indices, positions), _OUTCOMES_PER_BATCH, strict=False):
                outcomes = _build_outcomes(batch, chunk, bandits[name], now)
                state.outcomes[partition].append(state.build_outcome_batch(outcomes))
    state.update_models({name: gather(samples, indices) for name, indices in admitted.items()}, now)


def deduplicate(
    store: Store,
    keys: list[bytes],
    records: list[DeduplicationRecord],
    samples: list[TrainingSample],
    reject: RejectCallback,
) -> tuple[list[int], dict[int, int]]:
    """Reject conflicting observations, and drop those that an earlier batch counted.

    Returns the indices of new observations, and for each repeat of one the index of that one.
    """
    known = load_records(store, keys, _deserialize_record)
    if not known and len(set(keys)) == len(keys):
        return list(range(len(keys))), {}
    first_indices: dict[bytes, int] = {}
    repeats: dict[int, int] = {}
    for index, key in enumerate(keys):
        if key not in known:
            known[key], first_indices[key] = records[index], index
        elif known[key].checksum != (
            records[index].checksum if known[key].covers_time else compute_checksum(samples[index])
        ):
            reject(index, InvalidEvent("`id` belongs to another observation", "id_taken"))
        elif key in first_indices:
            repeats[index] = first_indices[key]
    return list(first_indices.values()), repeats


def _build_outcomes(
    batch: ObservationBatch, indices: Sequence[int], bandit: Bandit, now: float
) -> list[Outcome]:
    template = build_template(batch.bandits[indices[0]], bandit.version, now, now, "observed")
    outcomes = []
    for index in indices:
        sample, action = batch.samples[index], batch.actions[index]
        outcome = replace(
            template,
            id=batch.ids[index],
            context=batch.contexts[index],
            features=sample.features,
            reference=batch.references[index],
            tags=batch.tags[index],
            action=action,
            applied_action=action,
            reward=sample.reward,
            exposure=batch.exposures[index],
            time=sample.time,
        )
        outcome.position = batch.positions[index]
        if sample.arm_features:
            outcome.arm_features = {str(action): sample.arm_features}
        outcome.payoff = compute_payoff(bandit, outcome, action, sample.reward)
        outcomes.append(outcome)
    return outcomes
