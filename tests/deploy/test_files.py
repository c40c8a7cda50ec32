"""The deployment files agree with the code, and with each other."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from typing import get_args

import pytest
import yaml
from prometheus_client.metrics import MetricWrapperBase

from banditstream import Config
from banditstream.commands.gateway import command as gateway
from banditstream.commands.run import command as run
from banditstream.gateway import metrics as gateway_metrics
from banditstream.gateway.server import SHUTDOWN_TIMEOUT_SECONDS, TOKEN_VARIABLE
from banditstream.kafka.topics import get_group_id
from banditstream.web.auth import PUBLIC_PATHS
from banditstream_agents import metrics
from banditstream_schemas.errors import Cause

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
SUFFIXES = {"counter": ["_total"], "gauge": [""], "histogram": ["", "_bucket", "_count"]}
FAMILIES = [m.describe()[0] for m in vars(metrics).values() if isinstance(m, MetricWrapperBase)]
GATEWAY_FAMILIES = [f for f in gateway_metrics.REGISTRY.collect() if "banditstream" in f.name]


def load_documents(path):
    return list(yaml.safe_load_all((DEPLOY / path).read_text()))


def list_alerts():
    groups = load_documents("monitoring/alerts.yaml")[0]["groups"]
    return [rule["alert"] for group in groups for rule in group["rules"]]


def run_promtool(*arguments):
    if not shutil.which("promtool"):
        pytest.skip("promtool is not on the PATH")
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def find_metric_names(path):
    names = set(re.findall(r"\bbanditstream_\w+", (ROOT / path).read_text()))
    return names - {"banditstream_agents"}  # A package, and so a logger name.


@pytest.mark.parametrize(
    "path",
    ["deploy/monitoring/alerts.yaml", "deploy/monitoring/dashboard.json", "docs/monitoring.md"],
)
def test_every_metric_that_is_named_exists(path):
    families = FAMILIES + GATEWAY_FAMILIES
    exported = {family.name + suffix for family in families for suffix in SUFFIXES[family.type]}
    assert set() < find_metric_names(path) <= exported


def test_every_metric_alert_and_cause_is_documented():
    documentation = (ROOT / "docs/monitoring.md").read_text()
    names = [family.name for family in FAMILIES] + list_alerts()
    names += [f"| `{cause}` |" for cause in get_args(Cause)]
    assert [name for name in names if name not in documentation] == []


def test_every_alert_passes_its_promtool_test():
    path = DEPLOY / "monitoring/alerts.test.yaml"
    assert [alert for alert in list_alerts() if alert not in path.read_text()] == []
    run_promtool("test", "rules", path)


def test_every_query_of_the_dashboard_is_valid(tmp_path):
    panels = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    rules = [
        {"record": f"query_{index}", "expr": query.replace("$__rate_interval", "1m")}
        for index, query in enumerate(queries)
    ]
    (path := tmp_path / "rules.yaml").write_text(
        yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]})
    )
    run_promtool("check", "rules", path)


def test_the_pod_matches_the_image_command():
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    name, *arguments = json.loads(re.search(r"^CMD (.*)", dockerfile, re.MULTILINE)[1])
    options = run.make_context(name, arguments).params
    pod = load_documents("kubernetes/workers.yaml")[0]["spec"]["template"]["spec"]
    (worker,) = pod["containers"]
    mounts = {mount["name"]: mount["mountPath"] for mount in worker["volumeMounts"]}

    assert f"\nUSER {pod['securityContext']['runAsUser']}:" in dockerfile
    assert f"\nWORKDIR {mounts['config']}\n" in dockerfile
    assert options["state"].is_relative_to(mounts["state"])
    assert worker["ports"][0]["containerPort"] == options["port"]
    probes = [worker[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness")]
    assert probes == ["/healthz"] * 2, "a probe that kills must not wait for a restore"
    assert worker["readinessProbe"]["httpGet"]["path"] in PUBLIC_PATHS
    scrape, _ = load_documents("compose/prometheus.yaml")[0]["scrape_configs"]
    assert scrape["dns_sd_configs"][0]["port"] == options["port"]


def test_the_gateways_match_their_command():
    deployment, gateway_service, _ = load_documents("kubernetes/gateway.yaml")
    template = deployment["spec"]["template"]
    (container,) = template["spec"]["containers"]
    compose_service = load_documents("compose/compose.yaml")[0]["services"]["gateway"]
    name, *arguments = container["args"]
    port = gateway.make_context(name, arguments).params["port"]

    assert compose_service["command"] == container["args"]
    assert compose_service["ports"] == [f"127.0.0.1:{port}:{port}"]
    assert container["ports"][0]["containerPort"] == port
    assert TOKEN_VARIABLE in compose_service["environment"]
    assert gateway_service["spec"]["selector"] == template["metadata"]["labels"]
    worker_selector = load_documents("kubernetes/workers.yaml")[1]["spec"]["selector"]
    assert not worker_selector.items() <= template["metadata"]["labels"].items()
    sleep_seconds = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    grace_seconds = template["spec"]["terminationGracePeriodSeconds"]
    assert grace_seconds > sleep_seconds + SHUTDOWN_TIMEOUT_SECONDS
    _, scrape = load_documents("compose/prometheus.yaml")[0]["scrape_configs"]
    assert scrape["static_configs"][0]["targets"] == [f"gateway:{port}"]


def test_the_gateway_metrics_are_the_documented_ones():
    exported = {family.name + SUFFIXES[family.type][0] for family in GATEWAY_FAMILIES}
    assert find_metric_names("docs/http.md") == exported


def test_the_autoscaler_watches_the_configured_service():
    kafka = Config.from_file(DEPLOY / "kubernetes/banditstream.toml").kafka
    scaler = load_documents("kubernetes/autoscaling.yaml")[0]["spec"]
    trigger = scaler["triggers"][0]["metadata"]
    assert trigger["consumerGroup"] == get_group_id(kafka)
    assert trigger["bootstrapServers"] == kafka.brokers
    assert scaler["maxReplicaCount"] == kafka.partitions


def test_compose_mounts_files_that_exist():
    services = load_documents("compose/compose.yaml")[0]["services"]
    volumes = services["prometheus"]["volumes"] + services["grafana"]["volumes"]
    files = [volume.partition(":")[0] for volume in volumes if volume.startswith(".")]
    assert files
    assert [name for name in files if not (DEPLOY / "compose" / name).is_file()] == []
