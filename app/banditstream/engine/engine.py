"""The in-process API: events in, and actions and outcomes out."""

import logging
import math
import os
import time
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn, Self

from msgspec.structs import replace

from banditstream.engine.engine_file import EngineFile, decode_file, encode_file, write_atomically
from banditstream.engine.engine_records import EngineRecords, drain_records, restore_state
from banditstream.engine.image import compute_source_digest, decode_image, encode_image
from banditstream.engine.learner import Learner
from banditstream.engine.model_reader import Curve
from banditstream.engine.observation_processor import observe
from banditstream.engine.request_processor import decide
from banditstream.engine.reward_join import join
from banditstream.engine.state import State
from banditstream.engine.window_expiry import close_windows
from banditstream.state.columns import gather
from banditstream.state.memory_pending import MemoryPendingStore
from banditstream.state.pauses import get_pause_path
from banditstream.state.store import Shard
from banditstream_schemas import Action, Config, InvalidEvent, Observation, Outcome, Request, Reward
from banditstream_schemas.codec import Codec
from banditstream_schemas.config import DEFAULT_PATH
from banditstream_schemas.constraints import check_action, find_coercions
from banditstream_schemas.features import check_features, list_arm_features
from banditstream_schemas.inspection import FeedAlarm
from banditstream_schemas.keys import ContextPath, get_context_path, get_crossed_paths
from banditstream_schemas.validation import EventValidator
from banditstream_schemas.versioned import Deserializer, serialize

log = logging.getLogger(__name__)

_MAX_CLOSINGS_PER_BATCH = 50_000
_SAVED_ATTRIBUTES = "_state", "_validator", "_last_update_time", "learners"

Fields = Mapping[str, Any]
Names = Mapping[str, str]


class Engine:
    """The service's own logic on one shard that owns every context, with no broker.

    Events are dicts or structs. If one is bad, its whole call raises InvalidEvent and changes
    nothing. `now` is Unix seconds, and defaults to the wall clock.
    """

    def __init__(self, config: Config, seed: int | None = None) -> None:
        self.config = config
        self._state = State(config, Shard(), seed, MemoryPendingStore())
        self._validator = EventValidator(config.bandits, partitions=1)
        self._codec = Codec()
        self._last_update_time = 0.0
        self.learners: Mapping[str, Learner] = self._state.learners

    @classmethod
    def from_file(
        cls, path: str | os.PathLike[str] = DEFAULT_PATH, seed: int | None = None
    ) -> Self:
        return cls(Config.from_file(path), seed)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The engine that `save` wrote. EngineFileError if the file is not a whole one."""
        return cls._from_bytes(Path(path).read_bytes(), str(path))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole state and the bandits' settings, atomically. `kafka` is left out."""
        write_atomically(Path(path), self._to_bytes())

    def __copy__(self) -> Self:
        """Independent of this engine, like a deep copy."""
        return self._from_image(self.config, self._encode_image())

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._from_bytes, (self._to_bytes(), "the pickled engine")

    def decide(
        self, requests: Iterable[Request | Fields], now: float | None = None
    ) -> list[Action]:
        """Answer the requests, in order."""
        decoded = self._codec.request.decode_all(self._codec.encode_inputs(requests))
        batch = self._validator.validate_requests(decoded)
        actions = decide(self._state, batch, resolve_time(now), _raise_error).index_actions()
        return gather(actions, range(len(decoded)))

    def reward(self, rewards: Iterable[Reward | Fields], now: float | None = None) -> None:
        """Credit rewards to open decisions, or replace earlier rewards."""
        now, values = resolve_time(now), self._codec.encode_inputs(rewards)
        if values:
            decoded = self._codec.reward.decode_all(values)
            batch = self._validator.validate_rewards(decoded, [now] * len(decoded))
            join(self._state, batch, now, _raise_error)

    def observe(
        self, observations: Iterable[Observation | Fields], now: float | None = None
    ) -> None:
        """Learn at once from evidence that no decision led to."""
        now, values = resolve_time(now), self._codec.encode_inputs(observations)
        decoded = self._codec.observation.decode_all(values)
        observe(self._state, self._validator.validate_observations(decoded, now), now, _raise_error)
        self._maintain(now)

    def advance(self, now: float | None = None) -> list[Outcome]:
        """Close the windows that have ended. Returns every outcome since the last call."""
        now = resolve_time(now)
        while close_windows(self._state, {0: now}, now, _MAX_CLOSINGS_PER_BATCH):
            pass
        self._maintain(now)
        batches = self._state.outcomes.pop(0, [])
        return [outcome for batch in batches for outcome in batch.events]

    def fit_prior(self, now: float | None = None) -> None:
        """Run the prior's learning, which is otherwise gradual, to convergence.

        It weighs the evidence as of the last `advance` or `observe`, unless given `now`.
        """
        now = self._last_update_time if now is None else resolve_time(now)
        for learner in self.learners.values():
            learner.fit_prior(now)

    def predict(
        self,
        bandit: str,
        context: Names | None,
        actions: Iterable[float | str],
        features: Mapping[str, float | str] | None = None,
        now: float | None = None,
        arm_features: Mapping[str, Mapping[str, float | str]] | None = None,
    ) -> Curve:
        """The posterior of the expected reward. On a relative range, actions are multiples.

        An arm that `arm_features` leaves out has those of its samples, or else an average arm's.
        """
        fields = {"context": context or {}, "features": features or {}, "allowed": list(actions)}
        fields["arm_features"] = arm_features or {}
        query = self._codec.encode_input({"bandit": bandit, "id": "predict", **fields})
        request = self._codec.request(query)
        settings = self._validator.get_bandit(bandit)
        request = replace(request, **find_coercions(settings, request))
        check_features(settings.features, request.features)
        for action in request.allowed or ():
            check_action(settings, action, "actions")
        path = get_context_path(settings, request.context)
        crossed = get_crossed_paths(settings, request.context)
        arms, allowed = request.arm_features, request.allowed or []
        given = dict(zip(arms, list_arm_features(settings, arms, arms), strict=False))
        return self.learners[bandit].predict(
            path,
            allowed,
            request.features,
            resolve_time(now),
            crossed,
            [given.get(str(arm), {}) for arm in allowed],
        )

    def list_feed_alarms(self) -> list[FeedAlarm]:
        """What is wrong with the rewards, as of the last `advance`."""
        return [alarm for feed in self._state.feeds.values() for alarm in feed.report.alarms]

    def pause(self, bandit: str, context: Names | None = None) -> None:
        """Answer the subtree with each request's baseline, or else the best known action."""
        self._state.pauses.set_paused(bandit, self._get_pause_path(bandit, context), paused=True)

    def resume(self, bandit: str, context: Names | None = None) -> None:
        self._state.pauses.set_paused(bandit, self._get_pause_path(bandit, context), paused=False)

    def _encode_image(self) -> bytes:
        return encode_image({name: getattr(self, name) for name in _SAVED_ATTRIBUTES})

    def _to_bytes(self) -> bytes:
        image = self._encode_image()
        copy = self._from_image(self.config, image)
        records = serialize(drain_records(copy._state, self._last_update_time))
        tables = {name: bandit.to_table() for name, bandit in self.config.bandits.items()}
        return encode_file(EngineFile(tables, records, compute_source_digest(), image))

    @classmethod
    def _from_bytes(cls, data: bytes, source: str) -> Self:
        content = decode_file(data, source)
        config = Config.from_dict({"bandits": content.bandits})
        if content.source_digest == compute_source_digest():
            return cls._from_image(config, content.image)
        log.warning("another release saved %s, so its random draws will differ", source)
        records = Deserializer(EngineRecords)(content.records)
        return cls._from_records(config, records, seed=zlib.crc32(data))

    @classmethod
    def _from_image(cls, config: Config, image: bytes) -> Self:
        engine = cls(config)
        vars(engine).update(decode_image(image, vars(engine)))
        return engine

    @classmethod
    def _from_records(cls, config: Config, records: EngineRecords, seed: int | None) -> Self:
        engine = cls(config)
        engine._state = restore_state(config, records, seed)
        engine.learners, engine._last_update_time = engine._state.learners, records.time
        return engine

    def _get_pause_path(self, bandit: str, context: Names | None) -> ContextPath:
        return get_pause_path(self._validator.get_bandit(bandit), context or {})

    def _maintain(self, now: float) -> None:
        self._last_update_time = now
        for learner in self.learners.values():
            learner.catch_up(now)


def resolve_time(now: float | None) -> float:
    if now is None:
        return time.time()
    try:
        if 0 <= now < math.inf:
            return float(now)
    except TypeError:  # Not a number, such as a datetime.
        pass
    raise ValueError(f"`now` must be Unix seconds, not {now!r}")


def _raise_error(index: int, error: InvalidEvent) -> NoReturn:
    raise error
