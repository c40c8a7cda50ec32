"""History from files, as observations for the rewards topic."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from banditstream.files.column_mapping import (
    ColumnMapping,
    Field,
    list_feature_fields,
    list_sample_fields,
)
from banditstream.files.columns import (
    get_column,
    get_mappings,
    get_positions,
    index_distinct_rows,
    index_mappings,
    map_distinct_rows,
    select_prefixed,
)
from banditstream.files.digests import compute_digests, number_duplicates
from banditstream.files.events import BadRows, ContextNames, filter_valid_rows
from banditstream.files.outcomes import is_export
from banditstream.files.repeats import RepeatFilter
from banditstream.files.revisions import REVISION_FIELDS, RevisionFilter
from banditstream.files.rows import Rows
from banditstream.files.spool import Spool
from banditstream.files.tables import BLOCK_ROWS
from banditstream.kafka.encoding import get_codec
from banditstream_schemas import Bandit, Config, Observation
from banditstream_schemas.codec import MAX_EVENT_BYTES
from banditstream_schemas.keys import build_record_key, get_context_path, hash_key
from banditstream_schemas.observations import MAX_RECORD_ROWS, ObservationColumns
from banditstream_schemas.samples import LEARNED_STATUSES, check_observation


class ImportRecord(NamedTuple):
    """`value` is encoded `ObservationColumns`, whose rows all belong to `partition`."""

    partition: int
    row_count: int
    value: bytes


_VALUE_FIELDS = ("time", "action", "reward", "reference", "exposure")
_RUN_ROWS = 500_000


@dataclass
class ImportSummary:
    """Statistics of the valid rows.

    `evidence` is the sum of their weights after decay. `actions` has the minimum and the maximum,
    `outside` counts the actions outside the bandit's range, and `names` the names at each level.
    """

    rows: int = 0
    evidence: float = 0.0
    first_time: float = math.inf
    last_time: float = -math.inf
    mean_reward: float = 0.0
    actions: list[Any] = field(default_factory=list)
    outside: int = 0
    names: dict[str, int] = field(default_factory=dict)

    def add(self, block: pl.DataFrame, bandit: Bandit, now: float) -> None:
        times = block["time"].to_numpy()
        self.rows += block.height
        self.evidence += float(np.exp2(np.minimum(times - now, 0) / bandit.half_life).sum())
        self.first_time = min(self.first_time, float(times.min()))
        self.last_time = max(self.last_time, float(times.max()))
        self.mean_reward += float((block["reward"] - self.mean_reward).sum()) / self.rows
        actions = [*self.actions, *block.select(pl.min("action"), high=pl.max("action")).row(0)]
        self.actions = [min(actions), max(actions)]
        if limits := bandit.action:
            points = block["action"] / (block["reference"] if limits.relative else 1)
            self.outside += int((~points.round(9).is_between(limits.min, limits.max)).sum())


class History:
    """The rows of an import. They are spooled to disk until all have been validated.

    A row's id is a digest of its values, and its number among the rows with that digest. So it
    survives renaming, sorting, appending and a change of format, yet identical rows all count.
    """

    def __init__(self, config: Config, name: str, bad_rows: BadRows, now: float) -> None:
        self._name, self._bandit = name, config.bandit(name)
        self._encode = get_codec(config.kafka).encode
        self._bad_rows, self._now = bad_rows, now
        self._blocks, self._unlearned_count = Spool(), 0
        self._digests = [np.empty(0, np.uint64)]
        self.summary = ImportSummary()

    def read_files(
        self, paths: Sequence[Path], mapping: ColumnMapping, advance: Callable[[int], None]
    ) -> None:
        """Validate and spool every row. `advance` is called with each block's row count."""
        names, repeats = ContextNames(), RepeatFilter()
        exports = [path for path in paths if is_export(path, mapping)]
        tables = [Rows(path, mapping, self._list_fields(path in exports)) for path in paths]
        revisions = RevisionFilter(exports, mapping)
        for rows in tables:
            for block in rows:
                advance(block.height)
                block = repeats.drop_repeats(self._select_samples(revisions.drop_replaced(block)))
                if block.is_empty():
                    continue
                valid = filter_valid_rows(
                    block,
                    partial(build_observations, self._name),
                    self._validate,
                    rows.format_location,
                    self._bad_rows,
                ).drop("line", "problem")
                if valid.height:
                    self.summary.add(valid, self._bandit, self._now)
                    names.add(valid)
                    self._digests.append(compute_digests(valid))
                    self._blocks.append(valid)
        self.summary.names = names.summarize(self._bad_rows.report_progress)
        repeats.report(self._bad_rows.report_progress)
        if self._unlearned_count:
            reason = "that were never learned, or name an arm that the bandit no longer has"
            self._bad_rows.report_progress(
                f"Skipped {self._unlearned_count:,} exported rows {reason}"
            )
        self._bad_rows.raise_if_failed(self.summary.rows)

    def iterate_records(self, partition_count: int) -> Iterator[list[ImportRecord]]:
        """Encode the spooled rows, a block at a time, with each context's rows close together.

        A worker fits a context again as its rows arrive, so it does least if they come at once.
        """
        for rows in self._iterate_runs():
            if (contexts := select_prefixed(rows, "context")).width:
                rows = rows[np.argsort(index_distinct_rows(contexts)[1], kind="stable")]
            for block in rows.iter_slices(BLOCK_ROWS):
                yield list(self._encode_block(block, partition_count))

    def _iterate_runs(self) -> Iterator[pl.DataFrame]:
        """The spooled rows with their ids, about _RUN_ROWS at a time."""
        digests = self.get_digests()
        self._digests = [digests]
        id_parts = pl.DataFrame({"digest": digests, "number": number_duplicates(digests)})
        blocks, row_count = [], 0
        for index in range(len(self._blocks)):
            block = self._blocks[index]
            ids = id_parts[: block.height].select(pl.format("{}-{}", "digest", "number"))
            id_parts, row_count = id_parts[block.height :], row_count + block.height
            blocks.append(block.with_columns(id=ids.to_series()))
            if row_count >= _RUN_ROWS or id_parts.is_empty():
                yield pl.concat(blocks, how="diagonal")
                blocks, row_count = [], 0

    def get_digests(self) -> NDArray[np.uint64]:
        return np.concatenate(self._digests)

    def close(self) -> None:
        self._blocks.close()

    def _list_fields(self, is_exported: bool) -> dict[str, Field]:
        fields = list_sample_fields(self._bandit) | {"id": Field("text")}
        fields |= list_feature_fields("arm_features", self._bandit.arm_features)
        if is_exported:
            fields |= REVISION_FIELDS
            fields["reward"] = fields["reward"]._replace(may_be_blank=True)
            fields |= {"status": Field("text", required=True), "applied_action": fields["action"]}
        return fields

    def _select_samples(self, block: pl.DataFrame) -> pl.DataFrame:
        """Of an export, the rows that the service would learn, with the actions that it would."""
        if "status" not in block:
            return block
        is_learned = pl.col("status").is_in(LEARNED_STATUSES)
        if arms := self._bandit.named_arms:
            is_learned &= pl.col("applied_action").is_in(arms)
        samples = block.filter(is_learned | pl.col("problem").is_not_null())
        self._unlearned_count += block.height - samples.height
        return samples.with_columns(action="applied_action").drop("status", "applied_action")

    def _validate(self, observation: Observation) -> None:
        check_observation(self._bandit, observation, self._now)

    def _encode_block(self, block: pl.DataFrame, partition_count: int) -> Iterator[ImportRecord]:
        partitions = np.array(self._hash_keys(block)) % partition_count
        block = block[np.argsort(partitions, kind="stable")]
        contexts, context_indices = index_mappings(block, "context")
        columns = ObservationColumns(
            self._name,
            get_column(block, "id"),
            get_column(block, "time"),
            contexts,
            context_indices,
            get_mappings(block, "features"),
            get_column(block, "action"),
            get_column(block, "reward"),
            get_column(block, "reference"),
            get_column(block, "exposure"),
            positions=get_positions(block) if "position" in block else [],
            arm_features=get_mappings(block, "arm_features") if self._bandit.arm_features else [],
        )
        start = 0
        for partition, count in enumerate(np.bincount(partitions).tolist()):
            stop, row_count = start + count, MAX_RECORD_ROWS
            while start < stop:
                rows = columns.slice_rows(slice(start, min(start + row_count, stop)))
                if len(value := self._encode(rows)) > MAX_EVENT_BYTES and row_count > 1:
                    row_count //= 2
                else:
                    yield ImportRecord(partition, len(rows.ids), value)
                    start += len(rows.ids)

    def _hash_keys(self, block: pl.DataFrame) -> list[int]:
        name, bandit = self._name, self._bandit
        prefixes = block.select(f"context.{level}" for level in bandit.levels[: bandit.shard_depth])
        if prefixes.is_empty() or any(names.has_nulls() for names in prefixes):
            return [
                hash_key(build_record_key(name, bandit, get_context_path(bandit, context), id))
                for context, id in zip(get_mappings(block, "context"), block["id"], strict=True)
            ]
        return map_distinct_rows(
            prefixes,
            lambda paths: [hash_key(build_record_key(name, bandit, path)) for path in paths.rows()],
        )


def build_observations(name: str, block: pl.DataFrame) -> list[Observation]:
    return [
        Observation(
            bandit=name,
            id="-",
            context=context,
            features=features,
            position=position,
            arm_features={str(values[1]): arm_features} if arm_features else {},
            **dict(zip(_VALUE_FIELDS, values, strict=True)),
        )
        for context, features, position, arm_features, *values in zip(
            get_mappings(block, "context"),
            get_mappings(block, "features"),
            get_positions(block),
            get_mappings(block, "arm_features"),
            *(get_column(block, name) for name in _VALUE_FIELDS),
            strict=True,
        )
    ]
