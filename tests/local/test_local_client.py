"""`LocalClient` beside a real worker."""

import subprocess
import sys
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from service import ONE_ARM, Service, wait_until

from banditstream import Config, InvalidEvent, LocalClient
from banditstream.operations.pausing import publish_pause_command
from banditstream_schemas import UserError
from banditstream_schemas.keys import is_in_holdout

BANDITS = """
[bandits.price]
levels = ["region", "store"]
action = { min = 5.0, max = 30.0, round_to = 0.05 }
features = { device = { values = ["phone", "pc"], default = "pc" } }
reward_type = "count"
payoff = "margin"
reward_window = 2
revision_window = 60
holdout = 0.2

[bandits.news]
levels = ["site"]
arms = "open"
arm_features = { length = { min = 0, max = 9 } }
reward_type = "binary"
reward_window = 2

[bandits.banner]
levels = ["site"]
arms = ["a", "b", "c"]
reward_type = "binary"
reward_window = "1h"
"""
STORE = {"region": "east", "store": "s1"}
PRICE = {"cost": 4.0, "baseline": 20.0}


@pytest.fixture(scope="module")
def deployment(brokers, tmp_path_factory):
    prefix = f"test-{uuid.uuid4().hex[:8]}"
    with closing(Service(tmp_path_factory.mktemp("local"), brokers, prefix, BANDITS, 3)) as service:
        yield service.start()


@pytest.fixture(scope="module")
def client(deployment):
    with LocalClient.from_file(deployment.path) as client:
        yield client


def wait_for_outcomes(deployment, decisions, count=None):
    ids = {decision.decision_id for decision in decisions}

    def read_outcomes():
        outcomes = [o for o in deployment.read("outcomes") if o.decision_id in ids]
        return len(outcomes) >= (count or len(ids)) and outcomes

    return wait_until(read_outcomes)


def test_decisions_keep_to_limits_and_holdouts_and_end_in_outcomes(deployment, client):
    def decide(index):
        fields = PRICE | {"min": 11.02, "max": 21.0, "unit": f"u{index}", "tags": {"n": index}}
        decision = client.decide("price", STORE, **fields)
        client.reward(decision.decision_id, index % 3)
        return decision

    with ThreadPoolExecutor(4) as executor:
        decisions = list(executor.map(decide, range(300)))
    outcomes = sorted(wait_for_outcomes(deployment, decisions), key=lambda o: o.tags["n"])
    for index, (decision, outcome) in enumerate(zip(decisions, outcomes, strict=True)):
        is_held_out = is_in_holdout("price", f"u{index}", 0.2)
        assert decision.source == ("holdout" if is_held_out else "policy")
        assert decision.action == 20 if is_held_out else 11.05 <= decision.action <= 21
        assert decision.action == round(decision.action * 20) / 20
        for field in ("decision_id", "id", "action", "propensity", "source"):
            assert getattr(outcome, field) == getattr(decision, field)
        assert (outcome.reward, outcome.holdout) == (index % 3, 0.2)
        assert outcome.features == {"device": "pc"}
    assert len({decision.action for decision in decisions}) > 10
    assert deployment.inspect("price", "east", "s1", cost_or_value=4).own_evidence == pytest.approx(
        300, 0.01
    )


def test_a_list_and_its_refund_reach_the_outcomes(deployment, client):
    arms = {"allowed": list("wxyz"), "arm_features": {a: {"length": 3} for a in "wxyz"}}
    ranked = client.decide("news", {"site": "lists"}, count=3, **arms)
    client.reward(ranked.decision_id, 1, position=1)
    sale = client.decide("price", {"region": "west"}, **PRICE)
    client.reward(sale.decision_id, 2, id="order")
    outcomes = wait_for_outcomes(deployment, [ranked], count=3)
    assert [(o.action, o.propensity) for o in outcomes] == list(
        zip(ranked.actions, ranked.propensities, strict=True)
    )
    assert [o.reward for o in outcomes] == [0, 1, 0]
    wait_for_outcomes(deployment, [sale])
    client.reward(sale.decision_id, 1, id="order", replace=True)
    outcomes = wait_for_outcomes(deployment, [sale], count=2)
    assert [(o.revision, o.reward) for o in outcomes] == [(0, 2), (1, 1)]


def test_the_copy_follows_what_the_service_learns(deployment, client):
    def get_best_arm(client, site):
        decisions = client.decide_many([{"bandit": "banner", "context": {"site": site}}] * 50)
        ((arm, count),) = Counter(decision.action for decision in decisions).most_common(1)
        return count > 40 and arm

    client.decide("banner", {"site": "x"})
    client.observe(
        {"bandit": "banner", "id": f"{site}{arm}{index}", "time": time.time()}
        | {"context": {"site": site}, "action": arm, "reward": arm == best and index % 2}
        for site, best in zip("xyz", "abc", strict=True)
        for arm in "abc"
        for index in range(200)
    )
    wait_until(lambda: get_best_arm(client, "x") == "a")
    wait_until(lambda: deployment.inspect("banner", "z").own_evidence > 599)
    with LocalClient(deployment.config) as new_client:
        assert [get_best_arm(new_client, site) for site in "xyz"] == ["a", "b", "c"]
        status = new_client.get_status()
        assert (status.miss_count, status.problem) == (0, "")
    with LocalClient(deployment.config, max_contexts=1, miss_timeout=30) as small_client:
        assert [get_best_arm(small_client, site) for site in "xyz"] == ["a", "b", "c"]
        assert small_client.get_status().context_count == 1


def test_retries_and_units_repeat_a_decision(client):
    first = client.decide("banner", id="retried", unit="ann")
    assert client.decide("banner", id="retried", unit="ann") == first
    assert client.decide("banner", unit="ann").decision_id == first.decision_id
    with pytest.raises(InvalidEvent, match="`id` belongs to another request"):
        client.decide_many(
            [{"bandit": "banner", "unit": "bob"}, {"bandit": "banner", "id": "retried"}]
        )
    other_arms = sorted(set("abc") - {first.action})
    second = client.decide("banner", unit="ann", allowed=other_arms)
    assert second.action in other_arms
    assert client.decide("banner", unit="ann").decision_id == second.decision_id
    client.withdraw(second.decision_id)
    assert client.decide("banner", unit="ann").decision_id != second.decision_id


def test_a_request_that_two_processes_decide_is_learned_once(deployment, client):
    with LocalClient(deployment.config) as other:
        decisions = [
            c.decide("price", {"region": "twice"}, id="1", **PRICE) for c in (client, other)
        ]
        other.reward(decisions[1].decision_id, 1)
    statuses = {o.decision_id: o.status for o in wait_for_outcomes(deployment, decisions)}
    assert [statuses[decision.decision_id] for decision in decisions] == ["withdrawn", "rewarded"]


def test_a_pause_reaches_the_client_and_its_units(deployment, client):
    def decide():
        return client.decide("banner", {"site": "paused"}, unit="ann", baseline="c")

    assert decide().source == "policy"
    publish_pause_command(deployment.config, "banner", ("paused",), paused=True)
    wait_until(lambda: decide().source == "paused")
    assert (decide().action, client.decide("banner", {"site": "x"}).source) == ("c", "policy")
    with LocalClient(deployment.config) as new_client:
        assert new_client.decide("banner", {"site": "paused"}).source == "paused"
    publish_pause_command(deployment.config, "banner", ("paused",), paused=False)
    wait_until(lambda: client.decide("banner", {"site": "paused"}).source == "policy")


def test_forked_children_draw_and_publish_on_their_own(deployment):
    script = """
import os
from banditstream import LocalClient
client = LocalClient.from_file()
children = []
while len(children) < 3 and (pid := os.fork()):
    children.append(pid)
for _ in range(20):
    decision = client.decide("price", {"region": "fork"}, cost=4.0, baseline=40.0, timeout=0)
    client.reward(decision.decision_id, 1)
for child in children if pid else ():
    assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run(
        [sys.executable, "-c", script], cwd=deployment.directory, check=True, timeout=200
    )

    def read_outcomes():
        outcomes = [o for o in deployment.read("outcomes") if o.context == {"region": "fork"}]
        return len(outcomes) == 80 and outcomes

    actions = {}
    for outcome in sorted(wait_until(read_outcomes), key=lambda outcome: outcome.id):
        assert outcome.status == "rewarded"
        actions.setdefault(outcome.decision_id.split(":")[0].split("-")[1], []).append(
            outcome.action
        )
    assert len(set(map(tuple, actions.values()))) == 4


def test_invalid_requests_and_incompatible_settings_are_refused(deployment, client):
    with pytest.raises(InvalidEvent, match="no action from 5 to 30"):
        client.decide("price", STORE, min=31, fallback=9.0, **PRICE)
    with pytest.raises(ValueError, match="`max_contexts` must be at least 1"):
        LocalClient(deployment.config, max_contexts=0)
    changed = deployment.directory / "changed.toml"
    changed.write_text(deployment.path.read_text().replace("max = 30.0", "max = 40.0") + ONE_ARM)
    with LocalClient.from_file(changed) as other:
        assert other.decide("b", timeout=60, fallback="a").is_fallback
        with pytest.raises(InvalidEvent, match="its `action` differs"):
            other.decide("price", STORE, timeout=60, **PRICE)
        assert other.decide("banner").source == "policy"
    with pytest.raises(RuntimeError, match="closed"):
        other.decide("banner")
    changed.write_text(deployment.path.read_text().replace("test-", "absent-"))
    with pytest.raises(UserError, match="there is no topic"):
        LocalClient(Config.from_file(changed))
