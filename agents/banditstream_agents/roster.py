"""Which bandits a worker serves, and how far. One bandit's failure stops no other.

A model that raises is *suspended*: it answers as if paused, from its last snapshot. If that raises
too it is *unreadable*, and only a request's `baseline` can be answered. Neither loses a sample.
"""

import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from banditstream.engine.action_selection import get_feasible_baseline
from banditstream.engine.learner import Learner
from banditstream.engine.suspended_learner import SuspendedLearner
from banditstream.kafka.migration_records import BanditMigration
from banditstream.state.rocksdb import is_storage_error
from banditstream.state.store import Shard
from banditstream_schemas import Bandit, Config, InvalidEvent, Request, UserError
from banditstream_schemas.errors import format_unknown_name
from banditstream_schemas.events import UNAVAILABLE
from banditstream_schemas.samples import TrainingSample
from banditstream_schemas.versioned import CorruptRecordError

_RETRY_SECONDS = 600


class ModelError(Exception):
    """Caused by an exception in the model of `bandit`. The batch must not be committed."""

    def __init__(self, bandit: str, cause: Exception) -> None:
        super().__init__(f"{type(cause).__name__}: {str(cause)[:300]}")
        self.bandit = bandit


class ModelFailure(NamedTuple):
    reason: str
    time: float
    is_readable: bool


def _call_model(bandit: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        is_refusal = isinstance(error, UserError) and not isinstance(error, CorruptRecordError)
        if is_refusal or is_storage_error(error):
            raise
        raise ModelError(bandit, error) from error


class _GuardedLearner:
    """A proxy whose methods raise ModelError."""

    def __init__(self, bandit: str, learner: object) -> None:
        self._bandit, self._learner = bandit, learner

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = partial(_call_model, self._bandit, getattr(self._learner, name))
        setattr(self, name, method)
        return method


class _AbsentLearner(SuspendedLearner):
    """The learner of a bandit whose model is being replaced. It never accesses the store."""

    def __init__(self) -> None:
        self._reader = None

    def __getattr__(self, name: str) -> object:
        raise UserError("`rebuild` is replacing the bandit's model")

    def learn(self, samples: Sequence[TrainingSample], now: float) -> None:
        """Only provisional samples get here, and a rebuilt model has none of earlier decisions."""


class BanditRoster:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.failures: dict[str, ModelFailure] = {}
        self.migrating_bandits: frozenset[str] = frozenset()
        """Those whose model must stay closed."""
        self.migration: BanditMigration | None = None
        """The one that the owned partitions must begin."""
        self._bandits = config.bandits
        self._unlisted: Collection[str] = ()
        """The service's bandits that `config` lacks. They take no requests, and close decisions."""

    def set_bandits(self, bandits: dict[str, Bandit]) -> None:
        """`bandits` are the service's, which a rebuild or `retire` may have changed."""
        self._bandits, self._unlisted = bandits, bandits.keys() - self.config.bandits.keys()

    def list_outdated_settings(self) -> Iterator[str]:
        """A message for each bandit that is not served as `config` defines it."""
        for name, bandit in self.config.bandits.items():
            if name not in self._bandits:
                yield f"`{name}` was retired; remove it from the file, or a restart adds it again"
            elif self._bandits[name] is not bandit:
                yield f"`{name}` has its rebuild's settings; restart with the rebuild's file"

    def build_served_config(self) -> Config:
        return Config(kafka=self.config.kafka, bandits=self._bandits)

    def record_interruption(self, migration: BanditMigration) -> None:
        """`migration` has left its bandit's model incomplete, so that is never retried."""
        bandit = migration.bandit
        reason = f"`{migration.command}` was interrupted, and must be run again"
        self.migrating_bandits |= {bandit}
        self.failures = self.failures | {bandit: ModelFailure(reason, math.inf, is_readable=False)}

    def record_failure(self, error: ModelError) -> None:
        """Raises `error` if its bandit's model is already unreadable."""
        previous = self.failures.get(error.bandit)
        if previous and not previous.is_readable:
            raise error
        failure = ModelFailure(
            f"its model raised {error}", time.monotonic(), is_readable=previous is None
        )
        self.failures = self.failures | {error.bandit: failure}

    def is_retry_due(self) -> bool:
        return any(time.monotonic() > f.time + _RETRY_SECONDS for f in self.failures.values())

    def create_learner(
        self, name: str, bandit: Bandit, shard: Shard, rng: np.random.Generator
    ) -> Learner:
        if name in self.migrating_bandits:
            return cast(Learner, _AbsentLearner())
        create: Callable[..., object] = Learner
        if failure := self.failures.get(name):
            create = partial(SuspendedLearner, is_readable=failure.is_readable)
        learner = _call_model(name, create, name, bandit, shard, rng)
        return cast(Learner, _GuardedLearner(name, learner))

    def check_requests(self, requests: Iterable[Request]) -> None:
        """Raise InvalidEvent for one that this worker cannot answer, however valid it is."""
        for request in requests if self._unlisted or self.failures else ():
            name = request.bandit
            if name in self._unlisted:
                reason = format_unknown_name("bandit", name, self.config.bandits)
                raise InvalidEvent(reason, "unknown_bandit")
            failure = self.failures.get(name)
            if (
                failure
                and not failure.is_readable
                and name in self._bandits
                and get_feasible_baseline(self._bandits[name], request) is None
            ):
                reason = f"without a `baseline`, since the model of `{name}` has failed"
                raise InvalidEvent(f"{UNAVAILABLE} {reason}", "model_failed")
