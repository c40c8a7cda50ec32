"""Failures of Kafka, of the servers beside it, and of optional imports."""

from collections.abc import Iterator
from contextlib import contextmanager

from banditstream_schemas import ConfigError, UserError


class ClusterError(UserError):
    """A request to Kafka, its token endpoint or its registry failed. A retry may succeed."""


@contextmanager
def require_extra(extra: str, setting: str) -> Iterator[None]:
    """Around the imports of the optional dependencies that `setting` needs."""
    try:
        yield
    except ImportError as error:
        remedy = f"install the `{extra}` extra, as in pip install '.[{extra}]'"
        raise ConfigError(f"{setting} needs the module {error.name}; {remedy}") from None


class UnfinishedCommandError(UserError):
    """`command` is changing the service's state, or was interrupted while it did."""

    def __init__(self, command: str) -> None:
        super().__init__(f"`{command}` is unfinished; wait for it, or run it again")
