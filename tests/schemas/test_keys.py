import re
from pathlib import Path

from aiokafka.partitioner import murmur2
from hypothesis import given
from hypothesis import strategies as st

from banditstream import Config
from banditstream_schemas.keys import (
    build_record_key,
    format_decision_ids,
    hash_key,
    parse_decision_id,
)

SETTINGS = {"arms": ["a"], "reward_type": "binary", "reward_window": 1}


def build_bandit(*levels, **overrides):
    document = {"bandits": {"b": SETTINGS | {"levels": levels} | overrides}}
    return Config.from_dict(document).bandits["b"]


def test_the_key_is_the_path_down_to_shard_by():
    path = ("east", "boston", "s17")
    assert build_record_key("price", build_bandit("r", "c", "s"), path, "u") == b"price/east/boston"
    assert (
        build_record_key("price", build_bandit("r", "c", "s", shard_by="r"), path, "u")
        == b"price/east"
    )
    assert build_record_key("price", build_bandit("r", "c"), path[:2], "u") == b"price/east/boston"


def test_the_key_of_a_context_above_the_shard_level_is_salted():
    assert build_record_key("price", build_bandit("r", "c", "s"), ("east",), "u") == b"price/east/u"
    assert build_record_key("banner", build_bandit(), (), "u") == b"banner/u"


@given(st.binary(min_size=1, max_size=40))
def test_routes_agree_with_another_implementation_of_javas_hash(key):
    assert hash_key(key) == murmur2(key) & 0x7FFFFFFF


def test_the_documented_vectors():
    page = (Path(__file__).parents[2] / "docs" / "events.md").read_text()
    vectors = re.findall(r"\| `(\w+/[^`]*)` \| (\d+) \| (\d+) \|", page)
    assert len(vectors) >= 4
    for key, key_hash, partition in vectors:
        assert (hash_key(key.encode()), int(key_hash) % 8) == (int(key_hash), int(partition))


@given(st.integers(0, 2**31 - 1), st.floats(0, 4e9), st.text(min_size=1))
def test_a_decision_id_leads_back_to_its_decision(key_hash, time, request_id):
    (decision_id,) = format_decision_ids("b", time, [key_hash], [request_id])
    assert parse_decision_id(decision_id) == (key_hash, int(time * 1000), "", "b", request_id)
