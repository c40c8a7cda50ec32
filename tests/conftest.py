import gc
import os
import uuid
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from broker import Broker, find_missing_tools
from forking import ForkedProcess
from hypothesis import HealthCheck, settings
from scheduling import PriorityScheduling, is_cpu_bound
from threadpoolctl import threadpool_limits
from xdist import is_xdist_worker

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
gc.set_threshold(100_000)  # As in a worker. The default costs a twentieth of the CPU time.

# For child processes. A JVM's optimizing compiler would cost more than it saves in a short run.
os.environ |= {"OPENBLAS_NUM_THREADS": "1", "JDK_JAVA_OPTIONS": "-XX:TieredStopAtLevel=1"}


def pytest_xdist_setupnodes(config):
    """Start one broker for all xdist workers, which inherit TEST_BROKERS."""
    if not os.getenv("TEST_BROKERS") and not find_missing_tools():
        stack = ExitStack()
        config.add_cleanup(stack.close)
        directory = Path(stack.enter_context(TemporaryDirectory()))
        os.environ["TEST_BROKERS"] = stack.enter_context(Broker(directory)).address


def pytest_xdist_make_scheduler(config, log):
    return PriorityScheduling(config, log)


def pytest_runtest_setup(item):
    if is_xdist_worker(item.session) and is_cpu_bound(item.nodeid):
        os.setpriority(os.PRIO_PROCESS, 0, 19)


@pytest.fixture(scope="session", autouse=True)
def _one_blas_thread():
    with threadpool_limits(1):
        yield


@pytest.fixture(scope="session")
def shared_data():
    """The directory of public data sets, which are not part of the project."""
    if not SHARED_DATA.is_dir():
        pytest.skip("../shared/data is absent")
    return SHARED_DATA


@pytest.fixture(scope="session")
def kafka_tools():
    if missing := find_missing_tools():
        stop = pytest.fail if os.getenv("REQUIRE_KAFKA") else pytest.skip
        stop(f"real Kafka needs {' and '.join(missing)}")


@pytest.fixture(scope="session")
def brokers(request, tmp_path_factory):
    """The address of real Kafka: TEST_BROKERS if set, else a broker started for this run."""
    if address := os.getenv("TEST_BROKERS"):
        yield address
        return
    request.getfixturevalue("kafka_tools")
    with Broker(tmp_path_factory.mktemp("kafka")) as broker:
        yield broker.address


@pytest.fixture
def prefix():
    return f"test-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def service(brokers, prefix, tmp_path):
    """Makes a `Service` from the TOML of its bandits. `.start("a", "b")` starts two workers.

    A further service needs a `name`, for its directory and its prefix.
    """
    from service import Service

    services = []

    def make(bandits, name="", **options):
        (directory := tmp_path / name).mkdir(exist_ok=True)
        address = options.pop("brokers", brokers)
        options.setdefault("process_class", ForkedProcess)
        services.append(Service(directory, address, prefix + name, bandits, **options))
        return services[-1]

    yield make
    for instance in services:
        instance.close()
