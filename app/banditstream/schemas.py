"""The public import path of the event, configuration and error classes."""

from banditstream_schemas import (
    Action,
    Bandit,
    Config,
    ConfigError,
    Feature,
    InvalidEvent,
    Kafka,
    Observation,
    Outcome,
    Prior,
    Range,
    Rejection,
    Request,
    Reward,
    UserError,
)

__all__ = [
    "Action",
    "Bandit",
    "Config",
    "ConfigError",
    "Feature",
    "InvalidEvent",
    "Kafka",
    "Observation",
    "Outcome",
    "Prior",
    "Range",
    "Rejection",
    "Request",
    "Reward",
    "UserError",
]
