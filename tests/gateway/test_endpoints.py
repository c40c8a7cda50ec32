"""The gateway in front of a healthy service."""

import json
import re
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from gateway_process import wait_for_outcome

from banditstream.gateway.bodies import MAX_BODY_BYTES, MAX_BODY_EVENTS

ROOT = Path(__file__).parents[2]
REQUEST = {"bandit": "price", "cost": 4.0, "timeout": 30}
OBSERVATION = {"bandit": "banner", "action": "red", "reward": 3}


def run_curl_example(page, gateway):
    """The output of the page's shell block that calls curl."""
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    (script,) = (block for block in blocks if "curl" in block)
    script = re.sub(r"^banditstream .*", "", script, flags=re.MULTILINE)
    script = script.replace("localhost:8460", f"localhost:{gateway.port}")
    return subprocess.check_output(["sh", "-ec", script], text=True)


def count_records(deployment, topic):
    return len(list(deployment.read_records(topic)))


def test_the_curl_examples_price_and_reward(deployment, gateway):
    decision, acknowledgement = map(json.loads, run_curl_example("docs/http.md", gateway).split())
    assert acknowledgement == {"accepted": 1}
    outcome = wait_for_outcome(deployment, decision["id"])
    assert (outcome.status, outcome.payoff) == ("rewarded", decision["action"] - 4)
    assert decision == {
        **{name: getattr(outcome, name) for name in ("action", "decision_id", "propensity", "id")},
        "source": "policy",
        "actions": None,
        "propensities": None,
        "is_fallback": False,
    }
    assert 5 <= json.loads(run_curl_example("README.md", gateway))["action"] <= 30


def test_concurrent_callers_get_their_own_decisions_and_errors(gateway):
    prices = [5 + step / 2 for step in range(50)] * 4
    requests = [REQUEST | {"allowed": [price]} for price in prices]
    requests[::7] = [REQUEST | {"cost": "free"}] * len(requests[::7])
    with ThreadPoolExecutor(32) as executor:
        responses = list(executor.map(lambda request: gateway.post("decisions", request), requests))
    assert [response.body.get("action", response.status) for response in responses] == [
        price if index % 7 else 422 for index, price in enumerate(prices)
    ]


def test_a_list_gets_a_list_in_order(gateway):
    requests = [REQUEST | {"allowed": [price], "id": None} for price in (9, 7, 8)]
    assert [item["action"] for item in gateway.post("decisions", requests).body] == [9, 7, 8]
    assert [item["action"] for item in gateway.post("decisions", requests[:1]).body] == [9]
    assert gateway.post("decisions", []).body == []


def test_retries_count_once_and_distinct_ids_add_up(deployment, gateway):
    request = {"bandit": "banner", "id": 17}
    decision = gateway.post("decisions", request).body
    assert gateway.post("decisions", request).body == decision
    reward = {"decision_id": decision["decision_id"], "reward": 1}
    rewards = [reward, reward | {"id": "a", "reward": 10}, reward | {"id": "b", "reward": 100}]
    for _ in range(2):
        response = gateway.post("rewards", [*rewards, {"decision_id": None, "reward": 1}])
        assert response.body == {"accepted": 3}
    assert wait_for_outcome(deployment, "17").reward == 111


def test_an_acknowledged_observation_is_in_kafka(deployment, gateway):
    initial_count = count_records(deployment, "rewards")
    response = gateway.post("observations", OBSERVATION | {"id": "o1", "time": time.time()})
    assert response.body == {"accepted": 1}
    assert count_records(deployment, "rewards") == initial_count + 1
    outcome = wait_for_outcome(deployment, "o1")
    assert (outcome.status, outcome.reward) == ("observed", 3)


def test_invalid_events_get_their_reason_and_nothing_is_sent(deployment, gateway):
    initial_counts = [count_records(deployment, topic) for topic in ("requests", "rewards")]
    observation = OBSERVATION | {"id": "o2", "time": 0}
    for endpoint, body, reason in [
        ("decisions", REQUEST | {"maximum": 9, "fallback": 9}, "unknown field `maximum`"),
        ("decisions", REQUEST | {"bandit": "prize"}, "unknown bandit `prize`"),
        ("decisions", REQUEST | {"timeout": 250}, "`timeout`: Expected `float` <= 60"),
        ("decisions", REQUEST | {"fallback": {}}, "`fallback`"),
        ("decisions", REQUEST | {"fallback": ["a"]}, "only in a request with `count`"),
        ("decisions", REQUEST | {"tags": {"a": 2**70}}, "cannot encode"),
        ("decisions", [REQUEST, REQUEST | {"min": 9, "max": 8}], "at index 1: `min` is above"),
        ("decisions", [REQUEST, 3], "not a JSON object or a list of them"),
        ("rewards", {"decision_id": "x", "reward": 1}, "not one that an action carried"),
        ("rewards", {"decision_id": None, "rewards": 1}, "unknown field `rewards`"),
        ("rewards", {"reward": 1}, "`decision_id`"),
        ("observations", [observation, observation | {"action": "x"}], "at index 1: `action`"),
    ]:
        response = gateway.post(endpoint, body)
        assert (response.status, reason in response.body["reason"]) == (422, True), response.body
    for content in (b"", b"{", b'{"id": "\xff"}', b'{"tags":' + b"[" * 200_000, b'{"cost": NaN}'):
        assert gateway.send("POST", "/v1/decisions", content).status == 422
    assert [count_records(deployment, t) for t in ("requests", "rewards")] == initial_counts


def test_a_rejection_by_the_worker_gets_its_reason(gateway):
    request = REQUEST | {"id": "conflict", "context": {"region": "a", "city": "b"}}
    assert gateway.post("decisions", request).status == 200
    response = gateway.post("decisions", request | {"max": 9, "fallback": 9})
    assert (response.status, "another request" in response.body["reason"]) == (422, True)


def test_oversized_bodies_are_refused(gateway):
    content = json.dumps(REQUEST).encode().ljust(MAX_BODY_BYTES)
    assert gateway.send("POST", "/v1/decisions", content).status == 200
    assert gateway.send("POST", "/v1/decisions", content + b" ").status == 413
    assert gateway.send("POST", "/v1/decisions", iter([content[:9], content[9:]])).status == 200
    assert gateway.send("POST", "/v1/decisions", iter([content, b" "])).status == 413
    assert gateway.post("decisions", [REQUEST] * (MAX_BODY_EVENTS + 1)).status == 413


@pytest.mark.parametrize(("size", "status"), [(2, b"100"), (MAX_BODY_BYTES + 1, b"413")])
def test_expect_continue_is_answered_from_the_headers(gateway, size, status):
    with socket.create_connection(("127.0.0.1", gateway.port), timeout=30) as connection:
        connection.sendall(
            b"POST /v1/decisions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % size
        )
        assert connection.recv(4096).split()[1] == status


@pytest.mark.parametrize(
    ("options", "connection_counts"),
    [([], "1 0"), (["--http1.0"], "1 1"), (["-H", "Connection: close"], "1 1")],
)
def test_a_connection_is_reused_if_the_caller_allows_it(gateway, options, connection_counts):
    urls = [f"{gateway.address}/v1/decisions"] * 2
    command = ["curl", "-s", *options, "--json", "[]", "-w", "%{num_connects} ", *urls]
    output = subprocess.check_output(command, text=True)
    assert output == "".join(f"[]\n{count} " for count in connection_counts.split())


def test_browsers_are_refused(gateway):
    assert gateway.post("decisions", REQUEST, Host="shop.example.com").status == 403
    assert gateway.post("decisions", REQUEST, Origin="https://shop.example.com").status == 403
    for content_type in ("text/plain", "application/x-www-form-urlencoded", "text/plain;json"):
        assert gateway.post("decisions", REQUEST, **{"Content-Type": content_type}).status == 415
    preflight = gateway.send("OPTIONS", "/v1/decisions", None, {"Origin": "https://example.com"})
    assert (preflight.status, preflight.body["reason"]) == (405, "/v1/decisions takes only POST")
    assert "Access-Control-Allow-Origin" not in preflight.headers


def test_responses_and_decisions_are_counted(gateway):
    def get_counts():
        name = "banditstream_gateway_response_seconds_count"
        return [
            gateway.get_metric(name, path="/v1/decisions", status="200"),
            gateway.get_metric(name, path="/v1/decisions", status="422"),
            gateway.get_metric(
                "banditstream_gateway_decisions_total", bandit="price", source="policy"
            ),
        ]

    before = get_counts()
    gateway.post("decisions", [REQUEST] * 3)
    gateway.post("decisions", {})
    assert [new - old for new, old in zip(get_counts(), before, strict=True)] == [1, 1, 3]
    gateway.wait_for_pending_events(0)
