"""Ranked lists, and arms with features."""

import numpy as np
import pytest
from scipy.special import expit, logit

from banditstream import Config, Engine, InvalidEvent

ARMS = list("abcdefgh")
BANNERS = {"action": None, "levels": None, "arms": ARMS}
RATES = dict(zip(ARMS, [0.05, 0.3, 0.1, 0.25, 0.02, 0.2, 0.08, 0.12], strict=True))
POSITION_EFFECTS = [0.0, -0.6, -1.2]
ARTICLES = {
    "action": None,
    "arms": "open",
    "arm_features": {"length": {"min": 0, "max": 120}, "topic": {"values": ["sport", "food"]}},
    "reward_window": "1m",
}


def decide_list(engine, now=0, **fields):
    return engine.decide([{"bandit": "b", "id": "r", "count": 3} | fields], now)[0]


def test_a_list_ends_in_one_outcome_for_each_position(build_engine):
    engine = build_engine(**BANNERS)
    action = decide_list(engine, allowed=list("abcd"))
    assert len(set(action.actions) & set("abcd")) == 3
    assert (action.action, action.propensity) == (action.actions[0], action.propensities[0])
    assert decide_list(engine, 1, allowed=list("abcd")) == action
    reward = {"decision_id": action.decision_id, "reward": 1}
    for fields, reason in (({}, "`position` is needed"), ({"position": 3}, "the last is 2")):
        with pytest.raises(InvalidEvent, match=reason):
            engine.reward([reward | fields], 2)
    withdrawal = {"decision_id": action.decision_id, "shown": False, "position": 2}
    engine.reward([reward | {"action": action.actions[1]}, withdrawal], 2)
    outcomes = engine.advance(600)
    assert [(o.position, o.action, o.propensity, o.status) for o in outcomes] == list(
        zip(
            range(3),
            action.actions,
            action.propensities,
            ["defaulted", "rewarded", "withdrawn"],
            strict=True,
        )
    )


def test_lists_and_single_actions_share_a_batch(build_engine):
    engine, counts = build_engine(**BANNERS), [None, 8, 1, 5, None, 7] * 30
    requests = [{"bandit": "b", "id": str(i), "count": count} for i, count in enumerate(counts)]
    actions = engine.decide(requests, 0)
    assert [action.actions and len(set(action.actions)) for action in actions] == counts
    assert engine.decide(requests[::-1], 1) == actions[::-1]
    engine.reward([{"decision_id": a.decision_id, "shown": False} for a in actions[1::6]], 1)
    expected = [
        (a.id, arm, "withdrawn" if count == 8 else "defaulted")
        for a, count in zip(actions, counts, strict=True)
        for arm in a.actions or [a.action]
    ]
    assert [(o.id, o.action, o.status) for o in engine.advance(600)] == expected


def test_a_refresh_gets_the_same_list_while_all_of_it_is_allowed(build_engine):
    engine = build_engine(**BANNERS)
    first = decide_list(engine, unit="u")
    refreshed = decide_list(engine, 1, id="2", unit="u")
    assert (refreshed.actions, refreshed.propensities) == (first.actions, first.propensities)
    assert refreshed.decision_id == first.decision_id
    allowed = [arm for arm in ARMS if arm != first.actions[2]]
    assert (
        decide_list(engine, 2, id="3", unit="u", allowed=allowed).decision_id != first.decision_id
    )
    assert len(engine.advance(700)) == 6


def test_a_baseline_is_first_in_its_list(build_engine):
    engine = build_engine(**BANNERS, holdout=1.0)
    action = decide_list(engine, baseline="c", allowed=list("hgcb"))
    assert (action.actions, action.propensities, action.source) == (list("chg"), [1] * 3, "holdout")


@pytest.mark.parametrize(
    ("settings", "reason"), [({}, "`count` needs arms"), (BANNERS | {"arms": ["a"]}, "only 1 arms")]
)
def test_an_impossible_count_is_rejected(build_engine, settings, reason):
    with pytest.raises(InvalidEvent, match=reason):
        decide_list(build_engine(**settings))


def simulate_lists(round_count, **settings):
    settings = {"arms": ARMS, "reward_type": "binary", "reward_window": "1m"} | settings
    engine = Engine(Config.from_dict({"bandits": {"b": settings}}), 0)
    rng = np.random.default_rng(0)
    for now in range(0, 600 * round_count, 600):
        requests = [
            {"bandit": "b", "id": str(i), "count": 3}
            | {"features": dict.fromkeys(settings.get("features", ()), rng.random())}
            for i in range(200)
        ]
        actions = engine.decide(requests, now)
        clicks = [
            {"decision_id": action.decision_id, "reward": 1, "position": position}
            for action in actions
            for position, arm in enumerate(action.actions)
            if rng.random() < expit(logit(RATES[arm]) + POSITION_EFFECTS[position])
        ]
        engine.reward(clicks, now)
        engine.advance(now + 60)
    return engine, actions, now + 60


@pytest.mark.parametrize(
    "settings", [{}, {"features": {"age": {"min": 0, "max": 1}}}], ids=["beta", "features"]
)
def test_arms_are_ranked_net_of_their_positions(settings):
    engine, actions, now = simulate_lists(60, **settings)
    assert np.mean([set(action.actions) == set("bdf") for action in actions]) > 0.85
    inspection = engine.learners["b"].inspect((), {}, None, now)
    assert inspection.position_effects == pytest.approx(POSITION_EFFECTS, abs=0.2)
    assert inspection.reward.mean[1::2][:3] == pytest.approx([0.3, 0.25, 0.2], abs=0.03)


@pytest.mark.parametrize("policy", ["thompson", "bayes_ucb", "epsilon_greedy", "uniform"])
def test_each_positions_propensity_is_its_probability(policy):
    """For any arm and position, 1 / propensity where it has that position averages 1."""
    engine, _, now = simulate_lists(1, policy=policy, explore_share=0.3)
    actions = engine.decide([{"bandit": "b", "id": str(i), "count": 3} for i in range(20_000)], now)
    arms = np.array([a.actions for a in actions])
    propensities = np.array([a.propensities for a in actions])
    averages = [((arms == arm) / propensities).mean(axis=0) for arm in ARMS]
    assert np.array(averages) == pytest.approx(1, abs=0.13)


def get_article_rate(features):
    return expit(-1.5 + (features["topic"] == "food") - features["length"] / 120)


def test_a_new_arm_starts_from_arms_with_similar_features(build_engine):
    engine, rng = build_engine(**ARTICLES), np.random.default_rng(0)
    articles = {
        f"old{index}": {"length": rng.uniform(0, 120), "topic": ["sport", "food"][index % 2]}
        for index in range(30)
    }
    observations = [
        {
            "bandit": "b",
            "id": f"{arm}-{i}",
            "time": 0,
            "action": arm,
            "arm_features": {arm: features},
        }
        | {"reward": rng.random() < get_article_rate(features)}
        for arm, features in articles.items()
        for i in range(300)
    ]
    engine.observe(observations, 0)
    engine.fit_prior()
    new_arms = {"long": {"length": 110, "topic": "sport"}, "short": {"length": 10, "topic": "food"}}
    curve = engine.predict("b", {}, [*new_arms, "old0", "old1"], now=0, arm_features=new_arms)
    expected = map(get_article_rate, [*new_arms.values(), articles["old0"], articles["old1"]])
    assert curve.mean == pytest.approx(list(expected), abs=0.04)
    request = {"bandit": "b", "allowed": list(new_arms), "arm_features": new_arms}
    actions = engine.decide([request | {"id": str(i)} for i in range(200)], 0)
    assert np.mean([action.action == "short" for action in actions]) > 0.95
    assert engine.advance(60)[-1].arm_features == new_arms


def test_an_arm_of_an_untried_topic_is_explored_before_one_of_a_known_topic(build_engine):
    """Every rate so far is 1/2, the prior's mean, so the two arms have the same posterior mean."""
    engine = build_engine(**ARTICLES)
    arms = {topic: {"length": 60, "topic": topic} for topic in ("sport", "food")}
    observations = [
        {"bandit": "b", "id": f"{arm}-{i}", "time": 0, "action": arm, "reward": i % 2}
        | {"arm_features": {arm: arms["sport"]}}
        for arm in ARMS
        for i in range(20)
    ]
    engine.observe(observations, 0)
    request = {"bandit": "b", "allowed": list(arms), "arm_features": arms}
    actions = engine.decide([request | {"id": str(i)} for i in range(400)], 0)
    assert np.mean([action.action == "food" for action in actions]) > 0.75


@pytest.mark.parametrize(
    ("features", "reason"),
    [
        ({}, "`arm_features.x` lacks `length`"),
        ({"x": {"length": 1, "topic": "fod"}}, "`arm_features.x.topic`: unknown value `fod`"),
        ({"x": {"length": [], "topic": "food"}}, r"`arm_features.x.length` is \[\]"),
    ],
)
def test_bad_arm_features_are_rejected(build_engine, features, reason):
    with pytest.raises(InvalidEvent, match=reason):
        decide_list(build_engine(**ARTICLES), count=None, allowed=["x"], arm_features=features)
