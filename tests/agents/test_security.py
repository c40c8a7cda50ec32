"""Worker, client and commands over SASL with TLS, and within a provider's ACLs and limits."""

import base64
import calendar
import hashlib
import hmac
import os
import shutil
import ssl
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import pytest
from broker import Broker, find_free_port, get_classpath
from confluent_kafka.admin import AclBinding, AdminClient, ConfigResource
from loopback_servers import JsonServer, TokenEndpoint
from msgspec.structs import replace
from service import ONE_ARM

from banditstream.kafka.errors import ClusterError
from banditstream.kafka.topic_settings import build_topic_settings
from banditstream.kafka.topics import TopicAdmin
from banditstream_schemas import Kafka

PASSWORD = "correct-horse-battery"
ALT_NAMES = "subjectAltName=DNS:localhost,IP:127.0.0.1"
AWS_SECRET = "dummy-aws-secret"
TOKEN_LIFETIME_SECONDS = 3


class TokenValidator(JsonServer):
    """Tells the broker whether a token is the endpoint's, or is signed as MSK requires."""

    def __init__(self, endpoint):
        super().__init__("broker", "x")
        self.extensions, self.accepted_tokens, self._endpoint = set(), set(), endpoint

    def respond(self, path, body):
        if path == "/extensions":
            self.extensions.add(body)
            return 200, None
        expiry_time = self._endpoint.expiry_times.get(body) or verify_msk_token(body)
        if expiry_time <= time.time():
            return 401, None
        self.accepted_tokens.add(body)
        return 200, expiry_time * 1000


def verify_msk_token(token):
    """Return the expiry time of a URL presigned with AWS Signature Version 4; 0 if invalid."""
    url = urlsplit(base64.urlsafe_b64decode(token + "==").decode())
    query = dict(parse_qsl(url.query))
    signature, _ = query.pop("X-Amz-Signature"), query.pop("User-Agent")
    signing_time = query["X-Amz-Date"]
    scope = [signing_time[:8], "eu-west-1", "kafka-cluster", "aws4_request"]
    canonical_query = urlencode(sorted(query.items()), quote_via=quote)
    request = (
        f"GET\n/\n{canonical_query}\nhost:{url.netloc}\n\nhost\n{hashlib.sha256().hexdigest()}"
    )
    request_hash = hashlib.sha256(request.encode()).hexdigest()
    digest = f"AWS4{AWS_SECRET}".encode()
    for part in [*scope, f"AWS4-HMAC-SHA256\n{signing_time}\n{'/'.join(scope)}\n{request_hash}"]:
        digest = hmac.digest(digest, part.encode(), "sha256")
    start_time = calendar.timegm(time.strptime(signing_time, "%Y%m%dT%H%M%SZ"))
    return start_time + int(query["X-Amz-Expires"]) if digest.hex() == signature else 0


def grant_documented_access(broker, prefix, *, can_create=True):
    """The ACLs of docs/operating.md, for a worker and the commands."""
    operations = ["READ", "WRITE", "DESCRIBE", "DELETE", "DESCRIBE_CONFIGS"]
    operations += ["CREATE", "ALTER"] * can_create
    grants = [("TOPIC", f"{prefix}.", operation) for operation in operations]
    grants += [("GROUP", f"{prefix}.workers", "READ"), ("GROUP", f"{prefix}.readers", "DESCRIBE")]
    for grant in grants:
        create_acl(broker, *grant, "ALLOW")


def create_acl(broker, resource_type, name, operation, permission):
    admin = AdminClient({"bootstrap.servers": broker.address})
    acl = AclBinding(resource_type, name, "PREFIXED", "User:shop", "*", operation, permission)
    admin.create_acls([acl], request_timeout=60)[acl].result()


@pytest.fixture(scope="module")
def cluster(kafka_tools, tmp_path_factory):
    """A broker with ACLs and a SASL_SSL listener, and a token endpoint. The CA has no key usage."""
    directory = tmp_path_factory.mktemp("security")
    openssl = shutil.which("openssl") or pytest.skip("needs openssl")
    new_key = "-newkey rsa:2048 -nodes -keyout"
    for arguments in (
        f"req -new -x509 {new_key} ca.key -out ca.pem -subj /CN=ca",
        f"req -new {new_key} broker.key -out broker.csr -subj /CN=localhost -addext {ALT_NAMES}",
        "x509 -req -in broker.csr -CA ca.pem -CAkey ca.key -copy_extensions copy -out broker.pem",
        "pkcs12 -export -in broker.pem -inkey broker.key -out keys.p12 -passout pass:keystore",
    ):
        subprocess.run(
            [openssl, *arguments.split()], cwd=directory, check=True, capture_output=True
        )
    sources = Path(__file__).with_name("broker_plugins").glob("*.java")
    javac = ["javac", "-J-XX:TieredStopAtLevel=1", "-cp", get_classpath(), "-d", directory]
    subprocess.run([*javac, *sources], check=True)
    ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ssl_context.load_cert_chain(directory / "broker.pem", directory / "broker.key")
    endpoint = TokenEndpoint(TOKEN_LIFETIME_SECONDS, ssl_context)
    validator = TokenValidator(endpoint)
    address = f"127.0.0.1:{find_free_port()}"
    module = "org.apache.kafka.common.security.plain.PlainLoginModule"
    users = f'{module} required user_shop="{PASSWORD}";'
    bearer_login = (
        "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required "
        f'unsecuredLoginStringClaim_sub="broker" validatorUrl="{validator.url}";'
    )
    settings = {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
        "create.topic.policy.class.name": "ProviderPolicy",
        "sasl.enabled.mechanisms": "PLAIN,OAUTHBEARER",
        "listener.name.sasl_ssl.oauthbearer.sasl.jaas.config": bearer_login,
        "listener.name.sasl_ssl.oauthbearer.sasl.server.callback.handler.class": "RemoteValidator",
        # A session ends when its token expires.
        "listener.name.sasl_ssl.oauthbearer.connections.max.reauth.ms": 3_600_000,
        "listener.name.sasl_ssl.plain.sasl.jaas.config": users,
        "ssl.keystore.type": "PKCS12",
        "ssl.keystore.location": directory / "keys.p12",
        "ssl.keystore.password": "keystore",
    }
    broker = Broker(
        directory / "kafka", secure_address=address, settings=settings, plugin_directory=directory
    )
    with endpoint, validator, broker:
        yield SimpleNamespace(
            broker=broker,
            address=address,
            ca_file=directory / "ca.pem",
            tls_settings=f'tls = true\nca_file = "{directory}/ca.pem"\n',
            endpoint=endpoint,
            validator=validator,
        )


def test_sasl_with_tls(cluster, service, prefix, monkeypatch):
    broker = cluster.broker
    grant_documented_access(broker, prefix)
    monkeypatch.setenv("BANDITSTREAM_PASSWORD", PASSWORD)
    kafka_settings = cluster.tls_settings + 'sasl = "PLAIN"\nusername = "shop"'
    deployment = service(ONE_ARM, brokers=cluster.address, kafka=kafka_settings).start()
    with deployment.create_client() as client:
        client.reward(client.decide("b").decision_id, 1)
    assert [outcome.status for outcome in deployment.read("outcomes", min_count=1)] == ["rewarded"]
    assert "Workers: 1" in deployment.run("status").stdout
    assert "suits it" in deployment.run("check").stdout
    assert deployment.stop("a") == 0
    assert PASSWORD not in deployment.read_log("a")

    create_acl(broker, "TOPIC", f"{prefix}.pool", "READ", "DENY")
    for command in ("status", "run"):
        assert "authorization failed" in deployment.run(command, check=False).stderr

    deployment.environment["BANDITSTREAM_PASSWORD"] = "wrong-horse"
    result = deployment.run("status", check=False)
    assert "Invalid username or password" in result.stderr
    assert "horse" not in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_oauth_tokens_are_renewed_on_topics_created_beforehand(
    cluster, service, prefix, monkeypatch, caplog
):
    endpoint = cluster.endpoint
    grant_documented_access(cluster.broker, prefix, can_create=False)
    monkeypatch.setenv("BANDITSTREAM_CLIENT_SECRET", endpoint.CLIENT_SECRET)
    kafka_settings = f"""{cluster.tls_settings}sasl = "OAUTHBEARER"
        [kafka.oauth]
        token_url = "{endpoint.url}"
        client_id = "{endpoint.CLIENT_ID}"
        scope = "{endpoint.SCOPE}"
        ca_file = "{cluster.ca_file}"
        extensions = {{ logicalCluster = "lkc-1" }}"""
    bandit = ONE_ARM.replace("= 1", "= 10")  # An answer can wait over a second for a reconnection.
    deployment = service(bandit, partitions=1, brokers=cluster.address, kafka=kafka_settings)
    config = deployment.config
    with pytest.raises(ClusterError, match=rf"cannot create {prefix}\..*Authorization failed"):
        TopicAdmin(config.kafka).create_topics(config)
    owner_settings = Kafka(brokers=cluster.broker.address, prefix=prefix)
    TopicAdmin(owner_settings).create_topics(config)

    cluster.validator.extensions.clear()
    decision_count = 0
    with deployment.start().create_client() as client:
        deadline = max(endpoint.expiry_times.values()) + TOKEN_LIFETIME_SECONDS
        while time.time() < deadline:
            client.reward(client.decide("b").decision_id, 1)
            decision_count += 1
            time.sleep(0.1)
    outcomes = deployment.read("outcomes", min_count=decision_count)
    assert [outcome.status for outcome in outcomes] == ["rewarded"] * decision_count
    assert cluster.validator.extensions == {"{logicalCluster=lkc-1}"}
    assert deployment.stop("a") == 0
    log = deployment.read_log("a")
    assert log.count('"serving') == 1
    assert not any(secret in log for secret in [endpoint.CLIENT_SECRET, *endpoint.expiry_times])

    oauth = replace(config.kafka.oauth, client_secret="wrong-horse")
    with pytest.raises(ClusterError, match=r"refused shop:\*\*\*"):
        TopicAdmin(replace(config.kafka, oauth=oauth)).get_partition_counts()
    assert "refused shop:***" in caplog.text
    assert "horse" not in caplog.text


def test_msk_iam(cluster, service, prefix, tmp_path, monkeypatch):
    grant_documented_access(cluster.broker, prefix)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    kafka_settings = cluster.tls_settings + 'sasl = "AWS_MSK_IAM"\naws_region = "eu-west-1"'
    deployment = service(ONE_ARM, partitions=1, brokers=cluster.address, kafka=kafka_settings)
    with pytest.raises(ClusterError, match="found no AWS credentials"):
        deployment.get_status()

    for name, value in {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": AWS_SECRET}.items():
        monkeypatch.setenv(name, value)
        deployment.environment[name] = value
    with deployment.start().create_client() as client:
        client.reward(client.decide("b").decision_id, 1)
    assert [outcome.status for outcome in deployment.read("outcomes", min_count=1)] == ["rewarded"]
    assert deployment.stop("a") == 0
    log = deployment.read_log("a")
    assert not any(secret in log for secret in [AWS_SECRET, *cluster.validator.accepted_tokens])


@pytest.mark.parametrize("provider", ["confluent", "serverless"])
def test_topics_are_created_within_a_providers_limits(cluster, service, provider):
    config = service(ONE_ARM, partitions=1, brokers=cluster.broker.address).config
    admin = TopicAdmin(replace(config.kafka, prefix=provider))
    admin.create_topics(config)
    for name, expected in build_topic_settings(config).items():
        resource = ConfigResource("topic", f"{provider}.{name}")
        actual = admin.admin.describe_configs([resource])[resource].result()
        for key, value in expected.items():
            is_dropped = provider == "serverless" and key.startswith("segment.")
            assert (actual[key].value == value) != is_dropped, (name, key)
