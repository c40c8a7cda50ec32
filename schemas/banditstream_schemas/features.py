"""How the values of `features` and `arm_features` are read and validated."""

from collections.abc import Iterable, Mapping

from banditstream_schemas.bandit import Bandit, Feature
from banditstream_schemas.coercion import read_boolean
from banditstream_schemas.errors import InvalidEvent, format_unknown_name
from banditstream_schemas.events import ArmFeatures, Features

_MAX_FEATURE_DISTANCE = 1e6


def read_features(declared: Mapping[str, Feature], features: Features) -> Features:
    """A name for each feature that has `values`, a number for the others, and the defaults."""
    values = features.copy()
    for name, feature in declared.items():
        if (value := features.get(name, feature.default)) is not None:
            values[name] = _read_value(feature, value)
    return values


def check_features(
    declared: Mapping[str, Feature],
    features: Features,
    field: str = "features",
    *,
    complete: bool = True,
) -> None:
    for name in features:
        if name not in declared:
            raise InvalidEvent(f"`{field}`: {format_unknown_name('feature', name, declared)}")
    for name, feature in declared.items():
        value = features.get(name)
        if value is None:
            if complete:
                raise InvalidEvent(f"`{field}` lacks `{name}`")
        elif feature.min is None or feature.max is None:
            if value not in feature.values:
                problem = format_unknown_name("value", str(value), feature.values)
                raise InvalidEvent(f"`{field}.{name}`: {problem}")
        elif isinstance(value, str):
            raise InvalidEvent(f"`{field}.{name}` must be a number")
        elif not abs(value - feature.min) <= _MAX_FEATURE_DISTANCE * (
            feature.max - feature.min or 1
        ):
            raise InvalidEvent(f"`{field}.{name}` is over a million times its range away from it")


def list_arm_features(
    bandit: Bandit, arm_features: ArmFeatures, arms: Iterable[str]
) -> list[Features]:
    """The validated features of each of `arms`, with the defaults."""
    if not bandit.arm_features:
        if any(arm_features.values()):
            raise InvalidEvent("`arm_features` is given, but the bandit declares none")
        return []
    rows = []
    for arm in arms:
        rows.append(read_features(bandit.arm_features, arm_features.get(arm, {})))
        check_features(bandit.arm_features, rows[-1], f"arm_features.{arm}")
    return rows


def _read_value(feature: Feature, value: float | str) -> float | str:
    """Decoding turns a Boolean into a name, since only the feature tells which it is."""
    is_boolean = not feature.values and value in ("true", "false")
    return feature.read_value(read_boolean(value) if is_boolean else value)
