"""One service of two workers, and one browser, for all the console's tests."""

import json
import shutil
import uuid
from contextlib import closing
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest
from console_shop import BANDITS, generate_traffic
from playwright.sync_api import expect, sync_playwright
from service import Service

from banditstream.kafka.topics import TopicAdmin


class ConsoleService(Service):
    def get(self, worker, path):
        try:
            response = urlopen(self.get_address(worker) + path, timeout=30)
        except HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def query_api(self, route, worker="a", **parameters):
        status, text = self.get(worker, f"/api/{route}?{urlencode({'q': json.dumps(parameters)})}")
        return json.loads(text) if status == 200 else (status, text)


@pytest.fixture(scope="module")
def shared_service(brokers, tmp_path_factory):
    directory, prefix = tmp_path_factory.mktemp("service"), f"test-{uuid.uuid4().hex[:8]}"
    with closing(ConsoleService(directory, brokers, prefix, BANDITS)) as service:
        # So that a frozen worker keeps its partitions for the length of a test.
        service.environment["BANDITSTREAM_SESSION_SECONDS"] = "30"
        service.start("a", "b")
        generate_traffic(service)
        yield service


@pytest.fixture
def deployment(shared_service):
    if "b" not in shared_service.workers:  # An earlier test stopped it.
        shared_service.start("b")
    return shared_service


@pytest.fixture
def empty_service(service):
    """Topics with no worker."""
    deployment = service(BANDITS, partitions=2)
    TopicAdmin(deployment.config.kafka).create_topics(deployment.config)
    return deployment


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        arguments = ["--disable-gpu", "--disable-software-rasterizer"]
        yield playwright.chromium.launch(executable_path=chromium, args=arguments)


@pytest.fixture(scope="module")
def shared_page(browser):
    return browser.new_context(has_touch=True).new_page()


@pytest.fixture
def visit(shared_page, deployment):
    """Opens the console at a context. Fails on a script's error or an external request."""
    page, errors = shared_page, []
    addresses = tuple(map(deployment.get_address, "ab"))
    listeners = {
        "pageerror": lambda error: errors.append(error),
        "console": lambda message: "Failed to" in message.text or errors.append(message.text),
        "request": lambda request: request.url.startswith(addresses) or errors.append(request.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)

    def open_context(*names, worker="a", size=(1280, 720), responses=(), **parameters):
        """`responses` replaces those of the API, by route."""
        page.set_viewport_size({"width": size[0], "height": size[1]})
        for route, body in dict(responses).items():
            page.route(
                f"**/api/{route}*", lambda intercepted, _, body=body: intercepted.fulfill(json=body)
            )
        fragment = urlencode([*(("at", name) for name in names), *parameters.items()])
        # Only the fragment changes, since loading a page is costly. The first clears the view.
        address = f"{deployment.get_address(worker)}/#"
        page.goto(f"{address}at=none")
        expect(page.locator("#view-message")).to_contain_text("no bandit none")
        page.goto(address + fragment)
        return page

    yield open_context
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    page.unroute_all(behavior="ignoreErrors")
    assert errors == []
