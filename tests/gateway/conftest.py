import uuid
from contextlib import closing

import pytest
from forking import ForkedProcess
from gateway_process import GatewayProcess
from service import Service, build_pricing_toml

BANDITS = f"""{build_pricing_toml("2s")}
[bandits.banner]
arms = ["red", "green"]
reward_type = "count"
reward_window = "2s"
"""


@pytest.fixture(scope="module")
def deployment(brokers, tmp_path_factory):
    """One worker, for all of a file's tests."""
    directory, prefix = tmp_path_factory.mktemp("gateway"), f"test-{uuid.uuid4().hex[:8]}"
    service = Service(directory, brokers, prefix, BANDITS, process_class=ForkedProcess)
    with closing(service):
        yield service.start()


@pytest.fixture(scope="module")
def gateway(deployment):
    with GatewayProcess(deployment) as process:
        yield process.wait_until_ready()
