"""Which column of a file holds which field of an event."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from banditstream_schemas import Bandit, Feature, UserError
from banditstream_schemas.errors import format_unknown_name

Kind = Literal["text", "number", "positive", "time", "texts", "numbers", "position", "long_text"]


class Field(NamedTuple):
    """A `required` field needs a column and, unless it `may_be_blank`, a value in every row."""

    kind: Kind
    required: bool = False
    may_be_blank: bool = False


class Column(NamedTuple):
    """A column's position, and which of how many parts of its cells to take."""

    position: int
    part: int = 0
    parts: int = 1


class MissingFieldsError(UserError):
    """The required fields in `names` have neither a column nor a constant."""

    def __init__(self, names: Sequence[str], header: Sequence[str]) -> None:
        self.names = names
        super().__init__(
            f"no column holds {', '.join(f'`{name}`' for name in names)}: pass "
            f"{' '.join(f'--column {name}=COLUMN' for name in names)}, or, for one value in "
            f"every row, --set {names[0]}=VALUE; {_format_header(header)}"
        )


def list_sample_fields(bandit: Bandit) -> dict[str, Field]:
    """The fields of a training sample for `bandit`."""
    fields = {
        "time": Field("time", required=True),
        "action": Field("number" if bandit.action else "text", required=True),
        "reward": Field("number", required=True),
    }
    for level in bandit.all_levels:
        fields[f"context.{level}"] = Field("text", required=True, may_be_blank=True)
    fields |= list_feature_fields("features", bandit.features)
    declared_names = *bandit.all_levels, *bandit.features, *bandit.arm_features
    if bandit.arms and "position" not in declared_names:
        fields["position"] = Field("position")
    if bandit.is_relative:
        fields["reference"] = Field("positive", required=True)
    if bandit.reward_type == "count":
        fields["exposure"] = Field("positive")
    return fields


def list_feature_fields(prefix: str, features: Mapping[str, Feature]) -> dict[str, Field]:
    return {
        f"{prefix}.{name}": Field(
            "text" if feature.values else "number", required=feature.default is None
        )
        for name, feature in features.items()
    }


@dataclass(frozen=True)
class ColumnMapping:
    """The user's options for reading a file. Other fields come from columns of the same name."""

    columns: Mapping[str, str] = field(default_factory=dict)
    constants: Mapping[str, str] = field(default_factory=dict)
    split: str = " - "
    decimal: str | None = None
    time_format: str | None = None
    time_zone: str = "UTC"
    encoding: str = "utf-8"

    def resolve_constants(self, fields: Mapping[str, Field]) -> dict[str, str]:
        return {_resolve_field_name(name, fields): text for name, text in self.constants.items()}

    def locate_columns(
        self, header: Sequence[str], fields: Mapping[str, Field]
    ) -> dict[str, Column]:
        """The column of each field that has one."""
        columns, missing = {}, []
        for names, column in self.columns.items():
            index = _find_column(column, header)
            if index is None:
                raise UserError(f"there is no column `{column}`; {_format_header(header)}")
            parts = names.split(",")
            for part, name in enumerate(parts):
                columns[_resolve_field_name(name.strip(), fields)] = Column(index, part, len(parts))
        constants = self.resolve_constants(fields)
        for name, specification in fields.items():
            if name in columns or name in constants:
                continue
            short_name = _get_short_name(name, fields)
            index = _find_column(name, header)
            if (index := _find_column(short_name, header) if index is None else index) is not None:
                columns[name] = Column(index)
            elif specification.required:
                missing.append(short_name)
        if missing:
            raise MissingFieldsError(missing, header)
        return {name: column for name, column in columns.items() if name not in constants}

    def score_header(self, row: Sequence[str], fields: Mapping[str, Field]) -> int:
        """The number of expected column names in `row`. The header has the highest score."""
        expected = [
            *self.columns.values(),
            *fields,
            *(_get_short_name(name, fields) for name in fields),
        ]
        return len(set(map(normalize_name, expected)).intersection(map(normalize_name, row)))


def _get_short_name(name: str, fields: Mapping[str, Field]) -> str:
    """`store` for `context.store`, unless another field has that short name too."""
    short_name = name.split(".", 1)[-1]
    is_unique = [other.split(".", 1)[-1] for other in fields].count(short_name) == 1
    return short_name if is_unique else name


def _resolve_field_name(name: str, fields: Mapping[str, Field]) -> str:
    full_names = {_get_short_name(full_name, fields): full_name for full_name in fields}
    if name not in full_names and name not in fields:
        raise UserError(format_unknown_name("field", name, full_names))
    return full_names.get(name, name)


def normalize_name(name: str) -> str:
    """The same for `Hours ahead` and `hours_ahead`."""
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def _find_column(name: str, header: Sequence[str]) -> int | None:
    normalized_matches = [
        index
        for index, column in enumerate(header)
        if normalize_name(column) == normalize_name(name)
    ]
    matches = [index for index in normalized_matches if header[index] == name] or normalized_matches
    if len(matches) > 1:
        raise UserError(f"{len(matches)} columns are called `{name}`; rename all but one")
    return matches[0] if matches else None


def _format_header(header: Sequence[str]) -> str:
    return f"the columns are {', '.join(repr(name[:40]) for name in header[:30])}"
