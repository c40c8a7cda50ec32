import subprocess
from pathlib import Path

from broker import get_classpath
from gateway_process import GatewayProcess
from service import build_pricing_toml

from banditstream_schemas.keys import build_record_key, hash_key

EXAMPLES = Path(__file__).parents[2] / "examples" / "java"


def run_example(name, *arguments, environment=None):
    command = ["java", "-XX:TieredStopAtLevel=1", "-cp", get_classpath(), EXAMPLES / name]
    result = subprocess.run([*command, *arguments], capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_java_example_is_answered_and_its_sale_is_counted(service, kafka_tools):
    deployment = service(build_pricing_toml("3s"), partitions=7, kafka='encoding = "json"').start()
    kafka = deployment.config.kafka
    output = run_example("Shop.java", kafka.brokers, kafka.prefix)

    (outcome,) = deployment.read("outcomes", min_count=1)
    assert output == f"Sold at {outcome.action}\n"
    assert (outcome.status, outcome.payoff) == ("rewarded", outcome.action - 4)
    key = build_record_key("price", deployment.config.bandits["price"], ("east", "boston", "s17"))
    for topic in ("requests", "rewards"):
        assert [
            (record.key(), record.partition()) for record in deployment.read_records(topic)
        ] == [(key, hash_key(key) % 7)]


def test_the_java_example_prices_and_rewards_through_the_gateway(service, kafka_tools):
    deployment = service(build_pricing_toml("3s")).start()
    deployment.environment["BANDITSTREAM_GATEWAY_TOKEN"] = "s3cret"
    with GatewayProcess(deployment) as gateway:
        gateway.wait_until_ready()
        output = run_example("HttpShop.java", gateway.address, environment=deployment.environment)

    (outcome,) = deployment.read("outcomes", min_count=1)
    assert output == f"Sold at {outcome.action} (policy)\n"
    assert (outcome.status, outcome.payoff) == ("rewarded", outcome.action - 4)
