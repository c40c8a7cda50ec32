import json
import tomllib
from importlib.resources import files
from pathlib import Path

import pytest
from click.testing import CliRunner
from jsonschema import Draft202012Validator

from banditstream import Config, Engine, InvalidEvent
from banditstream.commands import main
from banditstream_schemas import ConfigError, Kafka, Rejection
from banditstream_schemas.codec import Codec
from banditstream_schemas.documents import NAMES, build_document

DOCS = Path(__file__).parents[2] / "docs"
ARMS = {"arms": ["a", "b"], "reward_type": "binary", "reward_window": "10m"}


def matches_schema(name, value):
    schema = build_document(name, Kafka())
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema).is_valid(value)


def is_accepted(parse, value):
    try:
        parse(value)
    except ConfigError, InvalidEvent:
        return False
    return True


@pytest.mark.parametrize("name", NAMES)
def test_the_published_documents_equal_the_generated_ones(name):
    path = DOCS / ("asyncapi.json" if name == "asyncapi" else f"schemas/{name}.json")
    output = CliRunner().invoke(main, ["schema", name]).output
    hint = f"run `banditstream schema {name} > docs/{path.relative_to(DOCS)}`"
    assert json.loads(output) == json.loads(path.read_text()), hint


def test_asyncapi_describes_the_service_it_is_given_without_its_secrets(tmp_path):
    starter = (files("banditstream.commands") / "starter.toml").read_text()
    login = 'encoding = "json"\nsasl = "PLAIN"\nusername = "u"\npassword = "hunter2"'
    (path := tmp_path / "shop.toml").write_text(starter.replace('encoding = "msgpack"', login))
    output = CliRunner().invoke(main, ["schema", "asyncapi", "-c", str(path)]).output
    assert json.loads(output)["channels"]["rewards"]["address"] == "shop.rewards"
    assert json.loads(output)["defaultContentType"] == "application/json"
    assert "hunter2" not in output
    assert matches_schema("config", tomllib.loads(path.read_text()))


@pytest.mark.parametrize(
    ("changes", "is_valid"),
    [
        ({"half_life": "never", "reward_window": "500ms"}, True),
        ({"reward_window": 1.5, "prior": {"beta": [1, 9]}}, True),
        ({"reward_window": "10 minutes"}, False),
        ({"reward_window": 0}, False),
        ({"halflife": "1d"}, False),
        ({"holdout": 2}, False),
        ({"prior": {"beta": [1]}}, False),
    ],
)
def test_the_configurations_schema_agrees_with_the_loader(changes, is_valid):
    config = {"bandits": {"b": ARMS | changes}}
    assert matches_schema("config", config) == is_accepted(Config.from_dict, config) == is_valid


@pytest.mark.parametrize(
    ("fields", "is_valid"),
    [
        ({"allowed": ["a", 2], "tags": {"any": [None]}, "reply": 3}, True),
        ({"maxx": 3}, False),
        ({"id": ""}, False),
        ({"reference": 0}, False),
        ({"context": {"region": [7]}}, False),
    ],
)
def test_the_requests_schema_agrees_with_the_decoder(fields, is_valid):
    request = {"bandit": "b", "id": "1", **fields}
    is_decoded = is_accepted(Codec("json").request, json.dumps(request).encode())
    assert matches_schema("request", request) == is_decoded == is_valid


def test_what_the_service_writes_fits_its_schemas():
    engine = Engine(Config.from_dict({"bandits": {"b": ARMS}}))
    (action,) = engine.decide([{"bandit": "b", "id": "1"}], now=0)
    engine.observe([{"bandit": "b", "id": "2", "time": 0, "action": "a", "reward": 1}], now=0)
    observed, defaulted = engine.advance(600)
    for event in (action, observed, defaulted, Rejection("why", None, "t", 0, 0, b"\xff")):
        assert matches_schema(type(event).__name__.lower(), json.loads(Codec("json").encode(event)))
