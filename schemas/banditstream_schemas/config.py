"""The configuration file."""

import copy
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, get_args, get_type_hints

import msgspec

from banditstream_schemas.bandit import Bandit, Feature, Prior, Range, Settings
from banditstream_schemas.coercion import read_name
from banditstream_schemas.errors import ConfigError, format_unknown_name
from banditstream_schemas.kafka_config import PLAIN_NAME, Kafka, OAuth, SchemaRegistry

DEFAULT_PATH = "banditstream.toml"
ENVIRONMENT = {
    "BANDITSTREAM_BROKERS": "brokers",
    "BANDITSTREAM_USERNAME": "username",
    "BANDITSTREAM_PASSWORD": "password",
    "BANDITSTREAM_KEY_PASSWORD": "key_password",
    "BANDITSTREAM_CLIENT_SECRET": "oauth.client_secret",
    "BANDITSTREAM_REGISTRY_PASSWORD": "schema_registry.password",
}


class Config(Settings, frozen=True, kw_only=True):
    """A service: its cluster and its bandits."""

    kafka: Kafka = msgspec.field(default_factory=Kafka)
    bandits: dict[str, Bandit]

    @classmethod
    def from_file(cls, path: str | os.PathLike[str] = DEFAULT_PATH) -> Self:
        try:
            return cls.from_dict(tomllib.loads(Path(path).read_text(encoding="utf-8-sig")))
        except FileNotFoundError:
            hint = f"`banditstream init` writes a {DEFAULT_PATH}"
            raise ConfigError(f"there is no {path}; {hint}") from None
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
        except (ConfigError, tomllib.TOMLDecodeError, RecursionError) as error:
            raise ConfigError(f"{path}: {error}") from None

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> Self:
        """Check a parsed file. The environment's brokers and secrets override its own."""
        kafka, bandits = document.get("kafka", {}), document.get("bandits", {})
        for key in document.keys() - cls.__struct_fields__:
            raise ConfigError(format_unknown_name("key", key, cls.__struct_fields__))
        if not isinstance(kafka, dict):
            raise ConfigError("`kafka` must be a table: write [kafka]")
        if not bandits or not isinstance(bandits, dict):
            raise ConfigError("there is no bandit: add a table such as [bandits.price]")
        for name in bandits:
            if not re.fullmatch(PLAIN_NAME, name):
                raise ConfigError(f"bandit `{name}`: use up to 100 letters, digits, _, - and .")
        return cls(
            kafka=_parse_kafka(kafka),
            bandits={name: parse_bandit(name, table) for name, table in bandits.items()},
        )

    def bandit(self, name: str) -> Bandit:
        if name not in self.bandits:
            raise ConfigError(format_unknown_name("bandit", name, self.bandits))
        return self.bandits[name]


def _parse_kafka(table: dict[str, Any]) -> Kafka:
    table = copy.deepcopy(table)
    for variable, path in ENVIRONMENT.items():
        parent, _, key = path.rpartition(".")
        target = table.get(parent) if parent else table
        if isinstance(target, dict) and os.getenv(variable):
            target[key] = os.environ[variable]
    if isinstance(table.get("options"), dict):
        table["options"] = _flatten_table(table["options"])
    for key in _flatten_table({k: v for k, v in table.items() if k not in Kafka.__struct_fields__}):
        if "." in key:
            problem = format_unknown_name("key", key, Kafka.__struct_fields__)
            raise ConfigError(f"kafka: {problem}; librdkafka's settings go in [kafka.options]")
    return _convert(table, Kafka, "kafka")


def _flatten_table(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """TOML reads an unquoted `client.rack` as a key `rack` in a table `client`."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        is_table = isinstance(value, dict)
        flat |= _flatten_table(value, f"{prefix}{key}.") if is_table else {f"{prefix}{key}": value}
    return flat


def parse_bandit(name: str, table: object) -> Bandit:
    if isinstance(table, dict) and isinstance(arms := table.get("arms"), list):
        table = table | {"arms": [read_name(arm) if type(arm) is int else arm for arm in arms]}
    return _convert(table, Bandit, f"bandits.{name}")


_NESTED: dict[str, type[Settings]] = {
    ".action": Range,
    ".features[...]": Feature,
    ".arm_features[...]": Feature,
    ".prior": Prior,
    ".oauth": OAuth,
    ".schema_registry": SchemaRegistry,
}


def _convert[Table: Settings](table: object, settings_class: type[Table], table_name: str) -> Table:
    try:
        return msgspec.convert(
            table, settings_class, dec_hook=lambda kind, value: kind.parse(value)
        )
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        path = path.rstrip("`")
        if key := re.fullmatch(r"Object contains unknown field `(.*)`", problem):
            problem = format_unknown_name(
                "key", key[1], _NESTED.get(path, settings_class).__struct_fields__
            )
        elif value := re.fullmatch(r"Invalid enum value '(.*)'", problem):
            parent, _, field = path.rpartition(".")
            allowed = _list_literals(get_type_hints(_NESTED.get(parent, settings_class))[field])
            problem = f"`{value[1][:100]}` is not one of: {', '.join(allowed)}"
        elif path.endswith("features[...]") and problem.startswith("Expected `object`"):
            problem = 'write each as name = { min = 0, max = 1 } or name = { values = ["a", "b"] }'
        raise ConfigError(f"{table_name}{path}: {problem}") from None


def _list_literals(hint: object) -> list[str]:
    """The strings of a `Literal` type, or of a union of them."""
    return (
        [hint]
        if isinstance(hint, str)
        else [w for part in get_args(hint) for w in _list_literals(part)]
    )
