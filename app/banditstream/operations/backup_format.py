"""A backup's directory: `manifest.json`, which is written last, and four files of batches.

Each of those is a Zstandard stream of versioned MessagePack records, each after its 4-byte length.
Nothing in them depends on the partition count, the encoding or a Schema Registry.
"""

import fcntl
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from banditstream.kafka.records import SourceRecord
from banditstream.state.pages import Columns, JoinState
from banditstream_schemas import Outcome, UserError
from banditstream_schemas.keys import ContextPath
from banditstream_schemas.versioned import Deserializer, VersionedRecord, serialize

FORMAT = 1
MANIFEST_NAME = "manifest.json"

_PARTIAL_MANIFEST_NAME = "manifest.partial"
_LENGTH_BYTES = 4
_MAX_BATCH_BYTES = 2**20


class StateBatch(VersionedRecord):
    """Store keys and values: models, reward feeds, units and observation ids."""

    items: list[tuple[bytes, bytes]]


class DecisionBatch(VersionedRecord):
    items: list[tuple[Columns, dict[int, JoinState]]]


class OutcomeBatch(VersionedRecord):
    """Every revision, in order of `closed_at`."""

    items: list[Outcome]


class InputBatch(VersionedRecord):
    """Rewards, observations and local decisions that the state lacks."""

    items: list[SourceRecord]


type Batch = StateBatch | DecisionBatch | OutcomeBatch | InputBatch

_FILE_NAMES: dict[type[VersionedRecord], str] = {
    StateBatch: "state.zst",
    DecisionBatch: "decisions.zst",
    OutcomeBatch: "outcomes.zst",
    InputBatch: "inputs.zst",
}


class Pause(Struct):
    bandit: str
    path: ContextPath
    paused: bool


class _Header(Struct):
    format: int


class Manifest(_Header):
    """`bandits` has each one's table of the configuration. `pauses` are in order of publication."""

    id: str
    time: float
    bandits: dict[str, dict[str, Any]]
    pauses: list[Pause]
    retention_start: float | None
    pending_count: int
    outcome_count: int
    input_count: int
    bandits_with_lost_ids: list[str] = []
    sha256: dict[str, str] = {}

    def describe(self) -> str:
        return (
            f"{', '.join(self.bandits) or 'no bandit'} (pending decisions: {self.pending_count:,}; "
            f"outcomes: {self.outcome_count:,}; unread events: {self.input_count:,})"
        )


def batch_by_size[Item](
    items: Iterable[Item], get_size: Callable[[Item], int]
) -> Iterator[list[Item]]:
    """Lists of about a mebibyte."""
    batch: list[Item] = []
    byte_count = 0
    for item in items:
        batch.append(item)
        if (byte_count := byte_count + get_size(item)) >= _MAX_BATCH_BYTES:
            yield batch
            batch, byte_count = [], 0
    if batch:
        yield batch


class BackupWriter:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def write_items(self, batch_class: type[Batch], items: Iterable[Any]) -> int:
        """Returns their count."""
        item_count = 0
        with (self._directory / _FILE_NAMES[batch_class]).open("wb") as file:
            with zstd.open(file, "wb") as stream:
                stream.write(b"")  # A stream without a frame would be invalid.
                for batch in batch_by_size(map(serialize, items), len):
                    raw_items: list[Any] = list(map(msgspec.Raw, batch))
                    record = serialize(batch_class(raw_items))
                    stream.write(len(record).to_bytes(_LENGTH_BYTES) + record)
                    item_count += len(batch)
            file.flush()
            os.fsync(file.fileno())
        return item_count

    def write_manifest(self, manifest: Manifest) -> None:
        """This completes the backup, atomically."""
        manifest.sha256 = {n: _hash_file(self._directory / n) for n in _FILE_NAMES.values()}
        partial_path = self._directory / _PARTIAL_MANIFEST_NAME
        with partial_path.open("wb", buffering=0) as file:
            file.write(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
            os.fsync(file.fileno())
        partial_path.rename(self._directory / MANIFEST_NAME)


@contextmanager
def create_backup(directory: Path) -> Iterator[BackupWriter]:
    """`directory` must be new, empty, or hold only the files of an interrupted backup."""
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        with ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(directory, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            names = {path.name for path in directory.iterdir()}
            for name in sorted(names - {*_FILE_NAMES.values(), _PARTIAL_MANIFEST_NAME}):
                content = "a backup" if MANIFEST_NAME in names else f"`{name}`"
                raise UserError(f"{directory} already holds {content}; name a new directory")
            yield BackupWriter(directory)
            os.fsync(descriptor)
    except BlockingIOError:
        raise UserError(f"another backup is writing to {directory}") from None
    except OSError as error:
        raise UserError(f"cannot write a backup to {directory}: {error.strerror}") from error


class BackupReader:
    """Its constructor verifies every file."""

    def __init__(self, directory: Path) -> None:
        self._directory, path = directory, directory / MANIFEST_NAME
        if not path.exists():
            raise UserError(f"{directory} has no {MANIFEST_NAME}, so it is no complete backup")
        try:
            data = path.read_bytes()
            if (version := msgspec.json.decode(data, type=_Header).format) != FORMAT:
                raise UserError(f"{directory} is in format {version}; this release reads {FORMAT}")
            self.manifest = msgspec.json.decode(data, type=Manifest)
            for name in _FILE_NAMES.values():
                if _hash_file(directory / name) != self.manifest.sha256.get(name):
                    raise UserError(f"{directory / name} is corrupt: its SHA-256 differs")
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise UserError(f"{path} is corrupt: {error}") from error
        except OSError as error:
            raise UserError(f"cannot read {error.filename}: {error.strerror}") from error

    def read_batches[Record: Batch](self, batch_class: type[Record]) -> Iterator[Record]:
        deserialize = Deserializer(batch_class)
        with zstd.open(self._directory / _FILE_NAMES[batch_class]) as stream:
            while length := stream.read(_LENGTH_BYTES):
                yield deserialize(stream.read(int.from_bytes(length)))


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
