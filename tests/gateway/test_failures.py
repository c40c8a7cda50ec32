"""The gateway under overload, without workers or Kafka, and at its start and stop."""

import asyncio
import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import make_mocked_request
from gateway_process import GatewayProcess, wait_for_outcome
from loopback_servers import SchemaRegistry
from service import ONE_ARM, Service, wait_until

from banditstream.gateway import bodies
from banditstream.gateway.admission import MAX_PENDING_BYTES, AdmissionController
from banditstream.gateway.server import TOKEN_VARIABLE, run_gateway
from banditstream.kafka.topics import TopicAdmin
from banditstream_schemas import UserError

REQUEST = {"bandit": "banner", "timeout": 30}
NO_DEADLINE = {"answer_by": 1e10}  # As if the worker had read it in time, and answered slowly.


@contextmanager
def freeze_worker(deployment):
    deployment.workers["a"].send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        deployment.workers["a"].send_signal(signal.SIGCONT)


def test_a_timeout_gives_the_fallback_and_the_late_answer_is_withdrawn(deployment, gateway):
    request = REQUEST | {"timeout": 0.05}
    with freeze_worker(deployment):
        assert gateway.post("decisions", request).status == 504
        decision = gateway.post("decisions", request | NO_DEADLINE | {"fallback": "red"}).body
        list_request = REQUEST | {"count": 2, "fallback": ["green", "red"]}
        list_decision, _ = gateway.post(
            "decisions", [list_request, request | {"fallback": "red"}]
        ).body
    assert (decision["action"], decision["decision_id"]) == ("red", None)
    assert (decision["source"], decision["is_fallback"]) == ("fallback", True)
    assert (list_decision["action"], list_decision["actions"]) == ("green", ["green", "red"])
    assert wait_for_outcome(deployment, decision["id"]).status == "withdrawn"


def test_the_decision_of_a_caller_who_disconnects_is_withdrawn(deployment, gateway):
    tags = {"caller": "disconnected"}
    with freeze_worker(deployment):
        with closing(gateway.connect()) as connection:
            content = json.dumps(REQUEST | {"tags": tags})
            connection.request("POST", "/v1/decisions", content, {"Content-Type": bodies.JSON_TYPE})
            gateway.wait_for_pending_events(1)
        gateway.wait_for_pending_events(0)
    (outcome,) = wait_until(lambda: [o for o in deployment.read("outcomes") if o.tags == tags])
    assert outcome.status == "withdrawn"


def test_overload_is_shed_and_shutdown_answers_the_admitted_requests(deployment):
    def is_port_closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", gateway.port)) != 0

    with (
        GatewayProcess(deployment, "--max-pending", 3) as gateway,
        ThreadPoolExecutor() as executor,
    ):
        assert gateway.wait_until_ready().post("decisions", [REQUEST] * 5).status == 200
        with freeze_worker(deployment):
            admitted = [executor.submit(gateway.post, "decisions", REQUEST) for _ in range(3)]
            gateway.wait_for_pending_events(3)
            shed_response = gateway.post("decisions", REQUEST)
            assert (shed_response.status, shed_response.headers["Retry-After"]) == (503, "1")
            assert "overloaded" in shed_response.body["reason"]
            assert gateway.send("GET", "/healthz").status == 200
            gateway.process.terminate()
            wait_until(is_port_closed)
        assert [future.result().body["source"] for future in admitted] == ["policy"] * 3
        assert gateway.process.wait(30) == 0
    assert "Traceback" not in gateway.read_log()


def test_pending_bytes_are_bounded():
    admission = AdmissionController(max_pending_events=10)
    admission.reserve_bytes(MAX_PENDING_BYTES)
    with pytest.raises(web.HTTPServiceUnavailable):
        admission.reserve_bytes(1)
    admission.release_bytes(1)
    admission.reserve_bytes(1)


def test_a_body_that_stalls_times_out(monkeypatch):
    class StalledStream:
        async def iter_any(self):
            yield b"{"
            await asyncio.Event().wait()

    monkeypatch.setattr(bodies, "BODY_TIMEOUT_SECONDS", 0.01)
    with pytest.raises(web.HTTPRequestTimeout):
        asyncio.run(bodies.receive_body(make_mocked_request("POST", "/", payload=StalledStream())))


def test_a_bandit_that_the_workers_lack_is_a_fault_of_the_service(deployment, tmp_path):
    kafka = deployment.config.kafka
    with GatewayProcess(Service(tmp_path, kafka.brokers, kafka.prefix, ONE_ARM)) as gateway:
        request = {"bandit": "b", "timeout": 30}
        assert gateway.post("decisions", request).status == 503
        assert gateway.post("decisions", request | {"fallback": "a"}).body["is_fallback"]


def test_without_kafka_decisions_fall_back_and_nothing_is_acknowledged(service):
    with socket.socket() as reserved:  # Bound but not listening, so connections are refused.
        reserved.bind(("127.0.0.1", 0))
        deployment = service(ONE_ARM, brokers=f"127.0.0.1:{reserved.getsockname()[1]}")
        with GatewayProcess(deployment) as gateway:
            statuses = [gateway.send("GET", path).status for path in ("/healthz", "/readyz")]
            assert statuses == [200, 503]
            request = {"bandit": "b", "timeout": 0.05, "fallback": "a"}
            assert gateway.post("decisions", request).body["is_fallback"]
            observation = {"bandit": "b", "id": 1, "time": time.time(), "action": "a", "reward": 1}
            response = gateway.post("observations", observation)
            assert (response.status, "cannot write" in response.body["reason"]) == (503, True)
            gateway.process.terminate()
            assert gateway.process.wait(30) == 0


def test_a_failing_schema_registry_is_an_outage(service):
    request = {"bandit": "b", "timeout": 0.05, "fallback": "a"}
    observation = {"bandit": "b", "id": 1, "time": time.time(), "action": "a", "reward": 1}
    with SchemaRegistry() as registry:
        deployment = service(ONE_ARM, kafka=registry.build_avro_settings())
        TopicAdmin(deployment.config.kafka).create_topics(deployment.config)
        registry.failure = (503, b"unavailable")
        with GatewayProcess(deployment) as gateway:
            assert gateway.post("decisions", request).body["is_fallback"]
            assert gateway.post("observations", observation).status == 503
            registry.failure = None
            assert gateway.wait_until_ready().post("observations", observation).status == 200
        (record,) = deployment.read_records("rewards")
        assert deployment.codec.observation(record.value()).id == "1"


def test_a_gateway_waits_for_the_topics_and_checks_its_token(service):
    deployment = service(ONE_ARM)
    deployment.environment[TOKEN_VARIABLE] = "s3cret"
    with GatewayProcess(deployment) as gateway:
        wait_until(lambda: "`banditstream run`" in gateway.send("GET", "/readyz").body["reason"])
        TopicAdmin(deployment.config.kafka).create_topics(deployment.config)
        gateway.wait_until_ready()
        for endpoint in ("decisions", "rewards", "observations"):
            assert gateway.post(endpoint, []).status == 401
            assert gateway.post(endpoint, [], Authorization="Bearer s3").status == 401
            assert gateway.post(endpoint, [], Authorization="Bearer s3cret").status == 200
        assert gateway.send("GET", "/openapi.json").status == 401
        assert gateway.send("GET", "/metrics").status == 200


def test_beyond_loopback_a_token_is_required():
    listener = SimpleNamespace(getsockname=lambda: ("0.0.0.0", 8460))
    with pytest.raises(UserError, match=TOKEN_VARIABLE):
        asyncio.run(run_gateway(None, listener, "", 1))
