import zlib

import pytest
from msgspec.structs import replace

from banditstream import Config, ConfigError, Engine, InvalidEvent
from banditstream.engine.fingerprint import compute_schema_fingerprint
from banditstream.engine.observation_processor import compute_checksum
from banditstream.engine.sticky_assignment import build_unit_key
from banditstream_schemas import Observation, Request
from banditstream_schemas.constraints import build_constraints
from banditstream_schemas.keys import get_context_path, get_crossed_paths
from banditstream_schemas.samples import build_sample, build_trusted_samples, check_observation
from banditstream_schemas.validation import EventValidator

ARMS = {"arms": ["a", "b"], "reward_type": "binary", "reward_window": "5m"}
NESTED = ARMS | {"levels": ["region", "store"]}
CROSSED = NESTED | {"crossed": [["category", "brand"], ["channel"]]}
CONTEXT = {"brand": "acme", "store": "s1", "category": "juice", "region": "east"}


def build_config(settings):
    return Config.from_dict({"bandits": {"b": settings}})


def build_bandit(settings):
    return build_config(settings).bandits["b"]


def build_observation(context):
    return Observation(bandit="b", id="1", time=0, context=context, action="a", reward=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"crossed": [["brand"], []]}, "`crossed` has an empty hierarchy"),
        ({"crossed": [["store"]]}, "repeats the level `store`"),
        ({"crossed": [["brand"], ["brand"]]}, "repeats the level `brand`"),
        ({"crossed": [["root"]]}, "`root` names the top"),
        ({"crossed": [["interaction"]]}, "no level may be `interaction`"),
        ({"levels": ["interaction"]}, "no level may be `interaction`"),
        ({"crossed": [["a"], ["b"], ["c"], ["d"]]}, "crossed: .*length <= 3"),
        ({"crossed": [list("abcdefghi")]}, r"crossed\[0\]: .*length <= 8"),
        ({"shard_by": "brand"}, "`shard_by` must be in `levels`"),
        ({"prior": {"spread": {"brnd": 1}}}, "unknown level `brnd`.*`brand`"),
        ({"crossed": [], "prior": {"spread": {"interaction": 1}}}, "unknown level `interaction`"),
    ],
)
def test_invalid_crossed_settings_are_named(changes, message):
    with pytest.raises(ConfigError, match=message):
        build_bandit(CROSSED | changes)


def test_the_prior_may_name_crossed_levels_and_the_interaction():
    bandit = build_bandit(CROSSED | {"prior": {"spread": {"brand": 1, "interaction": 0.1}}})
    assert bandit.all_levels == ("region", "store", "category", "brand", "channel")
    assert build_bandit(ARMS | {"levels": ["interaction"]}).all_levels == ("interaction",)


def test_stored_identifiers_of_a_bandit_without_crossed_match_format_1():
    bandit = build_bandit(NESTED)
    request = Request("b", "1", {"region": "e"}, unit="u")
    sample = check_observation(bandit, build_observation({"region": "e"}), 0)
    assert build_bandit(ARMS).version == "73e622795c94"
    assert (
        build_unit_key(0, request, build_constraints(bandit, request))
        == b"\0\0u\x94\xa1b\x91\xa1e\xa1u\xc2"
    )
    assert compute_checksum(sample) == zlib.crc32(b"\x93\x91\xa1e\xa1a\xcb\x3f\xf0\0\0\0\0\0\0")
    assert "crossed" not in compute_schema_fingerprint(bandit)


def test_crossed_changes_the_version_and_the_fingerprint():
    nested, crossed = build_bandit(NESTED), build_bandit(CROSSED)
    assert nested.version != crossed.version
    assert compute_schema_fingerprint(crossed)["crossed"] == "[['category', 'brand'], ['channel']]"


@pytest.mark.parametrize(
    ("context", "path", "crossed"),
    [
        ({}, (), ((), ())),
        (CONTEXT, ("east", "s1"), (("juice", "acme"), ())),
        ({"channel": "web"}, (), ((), ("web",))),
        ({"region": "east", "category": "juice"}, ("east",), (("juice",), ())),
    ],
)
def test_each_hierarchy_may_stop_early(context, path, crossed):
    bandit = build_bandit(CROSSED)
    assert (get_context_path(bandit, context), get_crossed_paths(bandit, context)) == (
        path,
        crossed,
    )


@pytest.mark.parametrize(
    ("context", "message"),
    [
        ({"region": "east", "brnd": "acme"}, "unknown level `brnd`.*`brand`"),
        ({"region": "east", "brand": "acme"}, "lacks `category`"),
        ({"store": "s1", "category": "juice"}, "lacks `region`"),
    ],
)
def test_an_unknown_level_or_a_gap_is_named(context, message):
    with pytest.raises(InvalidEvent, match=message):
        build_constraints(build_bandit(CROSSED), Request("b", "1", context))


def test_constraints_differ_by_crossed_names_and_share_the_kafka_key():
    validator = EventValidator(build_config(CROSSED).bandits, 8)
    first, second = (
        validator.validate_request(Request("b", "1", CONTEXT | {"brand": brand})).constraints
        for brand in "xy"
    )
    assert (first.crossed, second.crossed) == ((("juice", "x"), ()), (("juice", "y"), ()))
    assert first.key == second.key == b"b/east/s1"


def test_outcomes_are_projected_onto_the_configured_hierarchies():
    engine = Engine(build_config(CROSSED))
    engine.observe([build_observation(CONTEXT)], now=0)
    (outcome,) = engine.advance(0)
    (sample,) = build_trusted_samples(build_bandit(CROSSED), [outcome], [0])
    assert (sample.crossed, sample.weight) == ((("juice", "acme"), ()), 1)
    assert replace(build_sample(build_bandit(CROSSED), outcome), key_hash=0) == sample
    assert build_sample(build_bandit(NESTED), outcome).crossed == ()
    regrouped = build_bandit(NESTED | {"crossed": [["brand"], ["aisle", "category"]]})
    assert build_sample(regrouped, outcome).crossed == (("acme",), ())


def test_a_unit_has_one_decision_for_each_crossed_context():
    requests = [
        Request("b", str(index), CONTEXT | {"brand": brand}, unit="u")
        for index, brand in enumerate("xyx")
    ]
    first, other, repeat = Engine(build_config(CROSSED)).decide(requests, now=0)
    assert first.decision_id == repeat.decision_id != other.decision_id


def test_an_observation_id_reused_for_another_crossed_context_is_rejected():
    engine = Engine(build_config(CROSSED))
    engine.observe([build_observation(CONTEXT)] * 2, now=0)
    with pytest.raises(InvalidEvent, match="belongs to another observation"):
        engine.observe([build_observation(CONTEXT | {"brand": "other"})], now=0)
