import asyncio
from contextlib import closing
from types import SimpleNamespace

import pytest
from aiohttp.test_utils import TestClient, TestServer
from loopback_servers import encode_basic_auth

from banditstream import Config
from banditstream.web.auth import AuthMiddleware
from banditstream_agents.web.server import TOKEN_VARIABLE, build_site, listen
from banditstream_schemas import UserError

CONFIG = Config.from_dict(
    {
        "kafka": {"sasl": "PLAIN", "username": "me", "password": "hunter2"},
        "bandits": {"b": {"arms": ["x"], "reward_type": "binary", "reward_window": 1}},
    }
)
PUBLIC_PATHS = ["/healthz", "/readyz", "/metrics"]
CONSOLE_PATHS = ["/", "/static/console.js", "/api/service"]
KAFKA_PATHS = ["/api/status", "/api/view", "/api/contexts"]


def send_requests(paths, token=None, on_loopback=True, method="GET", **headers):
    """The responses of a site that is really on loopback, whatever `on_loopback` says."""

    async def send_all():
        site = build_site(
            CONFIG,
            SimpleNamespace(is_live=True, is_ready=True),
            AuthMiddleware(token, TOKEN_VARIABLE, on_loopback=on_loopback),
        )
        async with TestClient(TestServer(site)) as client:
            responses = [await client.request(method, path, headers=headers) for path in paths]
            return [
                (response.status, response.headers, await response.text()) for response in responses
            ]

    return asyncio.run(send_all())


def get_statuses(*arguments, **options):
    return {status for status, _, _ in send_requests(*arguments, **options)}


@pytest.mark.parametrize("host", ["localhost", "localhost:8470", "127.0.0.1:1", "[::1]:8470"])
def test_loopback_accepts_loopback_host_names(host):
    assert get_statuses(PUBLIC_PATHS + CONSOLE_PATHS, Host=host) == {200}


@pytest.mark.parametrize("host", ["example.com", "localhost.example.com", "127.0.0.1.example.com"])
def test_loopback_rejects_other_host_names(host):
    assert get_statuses(PUBLIC_PATHS + CONSOLE_PATHS + KAFKA_PATHS, Host=host) == {403}


def test_beyond_loopback_the_console_is_off_without_a_token():
    assert get_statuses(
        CONSOLE_PATHS + KAFKA_PATHS, on_loopback=False, Authorization="Bearer "
    ) == {403}
    assert get_statuses(PUBLIC_PATHS, on_loopback=False, Host="worker-0") == {200}


@pytest.mark.parametrize("on_loopback", [False, True])
def test_a_token_protects_the_console_but_not_probes_or_metrics(on_loopback):
    assert get_statuses(PUBLIC_PATHS, "s3:cret", on_loopback) == {200}
    for invalid in (
        "",
        "Bearer s3",
        "Bearer é",
        "Basic é",
        "Basic a",
        encode_basic_auth("s3", "cret"),
    ):
        assert get_statuses(
            CONSOLE_PATHS + KAFKA_PATHS, "s3:cret", on_loopback, Authorization=invalid
        ) == {401}
    for valid in ("Bearer s3:cret", encode_basic_auth("anyone", "s3:cret")):
        assert get_statuses(CONSOLE_PATHS, "s3:cret", on_loopback, Authorization=valid) == {200}


def test_the_console_is_read_only_and_exposes_no_credentials():
    assert get_statuses(CONSOLE_PATHS + KAFKA_PATHS, method="POST") == {405}
    for _, headers, text in send_requests(CONSOLE_PATHS):
        assert headers["Content-Security-Policy"].startswith("default-src 'none'")
        assert "hunter2" not in text


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("{", "truncated"),
        ('{"bandit": "c"}', "unknown bandit"),
        ('{"bandit": "b", "path": ["deep"]}', "only 0 levels"),
        ('{"bandit": "b", "stake": 1e99}', "cost must be a number"),
        ('{"bandit": "b", "features": {"age": 3}}', "unknown feature"),
    ],
)
def test_an_invalid_query_reports_its_cause(query, cause):
    ((status, _, text),) = send_requests([f"/api/view?q={query}"])
    assert status == 400
    assert cause in text


def test_a_port_in_use_is_skipped_unless_it_was_requested(monkeypatch):
    with closing(listen("127.0.0.1", 0)) as first:
        used_port = first.getsockname()[1]
        monkeypatch.setattr("banditstream_agents.web.server.DEFAULT_PORTS", (used_port, 0))
        with closing(listen("127.0.0.1", None)) as second:
            assert second.getsockname()[1] != used_port
        with pytest.raises(UserError, match=f"port {used_port}: Address already in use"):
            listen("127.0.0.1", used_port)
