import asyncio
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from banditstream import AsyncClient, InvalidEvent
from banditstream.kafka.topics import TopicAdmin
from banditstream_schemas import Request, UserError

BANDITS = """
[bandits.price]
levels = ["store"]
action = { min = 5.0, max = 30.0, step = 0.5 }
reward_type = "count"
reward_window = "4s"

[bandits.banner]
arms = ["red", "green"]
features = { age = { min = 18, max = 90 } }
reward_type = "binary"
reward_window = "1h"
"""


def test_the_client_imports_neither_faust_nor_numerical_libraries():
    script = "import sys; from banditstream import Client; print(*sys.modules)"
    module_names = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True
    ).stdout
    assert "banditstream.client" in module_names.split()
    assert not {"faust", "scipy", "numpy", "numba"} & set(module_names.split())


def test_without_topics_the_error_names_the_command_to_run(service):
    deployment = service(BANDITS)
    with pytest.raises(UserError, match="`banditstream run` creates it"):
        deployment.create_client()
    time.sleep(0.5)  # A broker that creates topics when asked about them would have by now.
    topics = TopicAdmin(deployment.config.kafka).admin.list_topics().topics
    assert not [topic for topic in topics if topic.startswith(deployment.config.kafka.prefix)]


def test_threads_batches_and_asyncio_each_get_their_own_actions(service):
    deployment = service(BANDITS).start()
    prices = [5 + step / 2 for step in range(50)]

    with deployment.create_client() as client, ThreadPoolExecutor(8) as executor:

        def decide_fixed_price(price):
            return client.decide("price", {"store": f"s{price}"}, min=price, max=price, timeout=30)

        assert [decision.action for decision in executor.map(decide_fixed_price, prices)] == prices
        batch = [Request("price", f"r{price}", allowed=[price]) for price in prices]
        assert [decision.action for decision in client.decide_many(batch)] == prices
        assert client.decide("banner", features={"age": 30}, allowed=["red"]).action == "red"
        assert client.decide_many([]) == []

    async def decide_async():
        async with AsyncClient(deployment.config) as client:
            calls = (client.decide("price", allowed=[price]) for price in prices)
            decisions = await asyncio.gather(*calls)
            for reward_id in ({}, {}, {"id": "once"}, {"id": "once"}):
                await client.reward(decisions[0].decision_id, 2, **reward_id)
            return decisions

    decisions = asyncio.run(decide_async())
    assert [decision.action for decision in decisions] == prices
    rewarded = {o.id: o.reward for o in deployment.read("outcomes", min_count=150) if o.reward}
    assert rewarded == {decisions[0].id: 6}


def test_an_invalid_event_raises_its_reason(service):
    deployment = service(BANDITS).start()
    with deployment.create_client() as client:
        with pytest.raises(InvalidEvent, match="unknown field `maximum`"):
            client.decide("price", maximum=3, fallback=9)
        decision = client.decide("price", {"store": "a"}, id="1")
        with pytest.raises(InvalidEvent, match="whole number"):
            client.reward(decision.decision_id, -1)
        # Only the service can detect this conflict. The batch's other decision is never shown.
        conflicting = {"bandit": "price", "id": "1", "context": {"store": "a"}, "max": 9}
        with pytest.raises(InvalidEvent, match="belongs to another request"):
            client.decide_many(
                [{"bandit": "price", "context": {"store": "a"}}, conflicting], fallback=9
            )
    statuses = sorted(outcome.status for outcome in deployment.read("outcomes", min_count=2))
    assert statuses == ["defaulted", "withdrawn"]


def test_a_list_of_arms_is_the_fallback_of_a_request_with_count(service):
    deployment = service(BANDITS)
    TopicAdmin(deployment.config.kafka).create_topics(deployment.config)
    single = {"bandit": "banner", "features": {"age": 30}}
    with deployment.create_client() as client:
        decision = client.decide(**single, count=2, timeout=0.01, fallback=("green", "red"))
        assert (decision.action, decision.actions) == ("green", ["green", "red"])
        requests = [single | {"count": 1}, single | {"count": 2}, single]
        fallbacks = [["red", "green"], "green", "red"]
        decisions = client.decide_many(requests, timeout=0.01, fallback=fallbacks)
        assert [decision.actions for decision in decisions] == [["red"], ["green"], None]
        with pytest.raises(InvalidEvent, match="only in a request with `count`"):
            client.decide(**single, fallback=["red"])
        for fallback in ([], 1.5):
            with pytest.raises(InvalidEvent, match="one or more names of arms"):
                client.decide(**single, count=2, fallback=fallback)
        with pytest.raises(ValueError, match="2 items for 3 requests"):
            client.decide_many(requests, fallback=["red", "green"])


def test_a_late_action_is_withdrawn(service):
    deployment = service(BANDITS).start()
    with deployment.create_client() as client:
        deployment.workers["a"].send_signal(signal.SIGSTOP)
        with pytest.raises(TimeoutError):
            client.decide("price", timeout=0.05)
        # As if the worker had read this one just in time, and answered slowly.
        decision = client.decide("price", timeout=0.05, fallback=19.99, answer_by=1e10)
        deployment.workers["a"].send_signal(signal.SIGCONT)
        assert (decision.action, decision.is_fallback, decision.decision_id) == (19.99, True, None)
        client.reward(decision.decision_id, 1)
        assert [(o.id, o.status) for o in deployment.read("outcomes", min_count=1)] == [
            (decision.id, "withdrawn")
        ]
    assert [
        "`answer_by` passed" in rejection.reason for rejection in deployment.read("rejected")
    ] == [True]
