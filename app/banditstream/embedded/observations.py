"""Learning from rows, each counted once as `import` would."""

from functools import partial

import numpy as np
import polars as pl

from banditstream.embedded.frames import raise_row_error
from banditstream.embedded.tabulation import tabulate_rows, validate_rows
from banditstream.engine.state import State
from banditstream.files.column_mapping import Field, list_feature_fields, list_sample_fields
from banditstream.files.digests import compute_digests, number_duplicates
from banditstream.files.observations import build_observations
from banditstream.model.arrays import Array
from banditstream.model.compilation import kernel
from banditstream.state.keys import ROW_DIGESTS
from banditstream_schemas import Bandit
from banditstream_schemas.samples import check_observation

_FNV_BASIS, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)


def list_fields(bandit: Bandit) -> dict[str, Field]:
    fields = list_sample_fields(bandit) | {"id": Field("text"), "time": Field("time")}
    return fields | list_feature_fields("arm_features", bandit.arm_features)


def observe_rows(state: State, name: str, rows: pl.DataFrame, now: float) -> pl.DataFrame:
    if rows.is_empty():
        return pl.DataFrame(schema={"is_new": pl.Boolean})
    learner = state.learners[name]
    timed_rows = rows.with_columns(time=pl.coalesce("^time$", pl.lit(now)))
    validate = partial(check_observation, state.bandits[name], now=now)
    validate_rows(timed_rows, partial(build_observations, name), validate)

    key = learner.state.keys.build_partition_key(0, ROW_DIGESTS)
    known = np.frombuffer(state.store.get([key])[0] or b"", "<u8")
    is_new, known = _find_new_rows(rows.drop("line", "problem"), known)
    if is_new.any():
        new_rows = rows.filter(is_new)
        table = tabulate_rows(learner.state.model, new_rows, now)
        for cell, error in learner.admit_contexts(table.cells).items():
            raise_row_error(new_rows["line"][int((table.cell_indices == cell).argmax())], error)
        learner.learn_table(table, now)
        state.store.write({key: known.tobytes()})
    return pl.DataFrame({"is_new": is_new})


def _find_new_rows(rows: pl.DataFrame, known: Array) -> tuple[Array, Array]:
    """Which rows are not among the sorted digests `known`; and those digests with theirs.

    A row with neither `id` nor `time` is always new, since nothing tells it from another.
    """
    has_id, has_time = (
        rows[name].is_not_null().to_numpy() if name in rows else np.zeros(rows.height, bool)
        for name in ("id", "time")
    )
    if has_id.any():
        rows = rows.with_columns(id=_hash_ids(rows["id"]))
    digests = compute_digests(rows)
    digests += number_duplicates(digests) * ~has_id
    is_new, tracked = ~(has_id | has_time), np.flatnonzero(has_id | has_time)
    digests, first_rows = np.unique(digests[tracked], return_index=True)
    indices = known.searchsorted(digests)
    is_unknown = indices == known.searchsorted(digests, side="right")
    is_new[tracked[first_rows[is_unknown]]] = True
    return is_new, np.insert(known, indices[is_unknown], digests[is_unknown])


def _hash_ids(ids: pl.Series) -> pl.Series:
    """As numbers, for which `compute_digests` needs no Python object each."""
    content = np.frombuffer(ids.str.join("").item().encode(), np.uint8)
    lengths = ids.str.len_bytes().fill_null(0).to_numpy().astype(np.intp)
    return pl.Series(_hash_texts(content, lengths)).set(ids.is_null(), None)


@kernel
def _hash_texts(content: Array, lengths: Array) -> Array:
    """FNV-1a of each consecutive run of `content`, folded into the 53 bits that a float holds."""
    hashes, start = np.empty(len(lengths)), 0
    for index in range(len(lengths)):
        digest = _FNV_BASIS
        for byte in content[start : start + lengths[index]]:
            digest = (digest ^ np.uint64(byte)) * _FNV_PRIME
        hashes[index] = (digest ^ digest << np.uint64(53)) >> np.uint64(11)
        start += lengths[index]
    return hashes
