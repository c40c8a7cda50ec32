"""Two workers on a real broker, seen over HTTP and in Chromium."""

import json
import re
import signal
import time
from contextlib import closing, contextmanager
from datetime import datetime
from statistics import mean
from urllib.parse import urlsplit

import msgspec
import pytest
from console_shop import BASELINE, COST, LONG_STORES, MARKUP, REJECTION_COUNT, SPORT_ARMS, STORES
from playwright.sync_api import expect
from service import wait_until

from banditstream.engine.feed.monitor import MAX_UNREWARDED_DECISIONS
from banditstream.kafka.global_records import PartitionMap
from banditstream.kafka.global_store import GlobalStore
from banditstream.kafka.producer import RecordProducer
from banditstream.kafka.topics import TopicAdmin
from banditstream.operations.pausing import publish_pause_command
from banditstream_agents.web.console import describe_status
from banditstream_agents.web.lift_process import summarize_lift
from banditstream_agents.web.sampler import TopicSampler
from banditstream_schemas.inspection import FeedAlarm

DESKTOP, PHONE = (1280, 720), (360, 640)


def locate_tile(page, name):
    return page.locator(".tiles > div", has=page.locator("dt", has_text=name)).locator("dd")


def expect_answer(page, question, answer):
    expect(locate_tile(page, question)).to_have_text(re.compile(f"^{answer}"))


def expect_refusal(page, message):
    expect(page.locator("#view-message")).to_contain_text(message)
    expect(page.locator("#view")).to_have_text("")


def list_clipped_elements(page):
    """The text of each element that overflows its own box or the page's width."""
    return page.evaluate("""() => [...document.querySelectorAll("body *:not(input, option)")]
        .filter((e) => (e instanceof HTMLElement && e.scrollWidth > e.clientWidth + 4)
            || e.getBoundingClientRect().right > innerWidth)
        .map((e) => e.textContent)""")


@contextmanager
def freeze_worker(deployment, name):
    deployment.workers[name].send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        deployment.workers[name].send_signal(signal.SIGCONT)


def expect_unresponsive_worker(page, pid, start_time):
    """The notice names the worker, and a last heartbeat near `start_time`."""
    notice = page.locator("#notices .fault", has_text=f":{pid}")
    expect(notice).to_be_visible(timeout=15_000)
    since = re.search(r"since (\S+ \S+) UTC", notice.inner_text())[1]
    assert datetime.fromisoformat(f"{since}Z").timestamp() == pytest.approx(start_time, abs=4)
    expect(page.locator("#verdict")).to_have_text("Needs attention")


def test_workers_on_default_options_each_serve_probes_metrics_and_json_logs(deployment):
    assert deployment.get_address("a") != deployment.get_address("b")
    assert sum(deployment.get_metric(name, "partitions")[""] for name in "ab") == 4
    for name in "ab":
        assert [deployment.get(name, path)[0] for path in ("/healthz", "/readyz")] == [200, 200]
        assert "boston" not in deployment.get(name, "/metrics")[1]
        lines = deployment.read_log(name).splitlines()
        assert any("serving" in json.loads(line)["message"] for line in lines)


def test_a_port_in_use_is_a_one_line_error(deployment):
    port = urlsplit(deployment.get_address("a")).port
    result = deployment.run("run", "--port", port, check=False)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert "already in use" in result.stderr


def test_any_worker_shows_the_whole_service(deployment):
    for worker in "ab":
        assert len(deployment.query_api("status", worker)["workers"]) == 2
        listing = deployment.query_api("contexts", worker, bandit="price")
        assert listing["paths"] == [["boston"], ["west"]]
        for path in STORES[1:]:
            view = deployment.query_api("view", worker, bandit="price", path=path)
            assert view["inspection"]["own_evidence"] == pytest.approx(100, rel=0.01)


def test_recent_actions_and_costs_are_the_contexts_own(deployment):
    view = deployment.query_api("view", bandit="price", path=["boston"])
    expected = sorted(decision.action for decision in deployment.decisions["price"][:20])
    assert sorted(action for _, action, _ in view["recent"]) == expected
    assert view["stake"] == COST
    assert view["inspection"]["actions"] == list(range(5, 31)), "the multiples of `round_to`"
    unvisited = deployment.query_api("view", bandit="price", path=["west", "s17"])
    assert (unvisited["recent"], unvisited["stake"]) == ([], 9)
    assert deployment.query_api("view", bandit="markup")["stake"] == 0.6


def test_recent_actions_and_costs_follow_the_crossed_names(deployment):
    def get_view(*crossed_path):
        view = deployment.query_api("view", bandit="shelf", crossed=[crossed_path])
        return len(view["recent"]), view["stake"], view["parent"] is not None

    assert get_view() == (6, 7, False)
    assert get_view("juice", "best") == (2, 8, True)
    assert get_view("milk") == (0, 7, True)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"crossed": [["a", "b", "c"]]}, "only 2 levels in [category, brand]"),
        ({"crossed": [[], []]}, "has 1 crossed hierarchies"),
        ({"hierarchy_index": 1}, "has 1 crossed hierarchies"),
        ({"path": [""]}, "name has 1 to 256 characters"),
    ],
)
def test_invalid_paths_are_a_bad_request(deployment, parameters, message):
    status, text = deployment.query_api("view", bandit="shelf", **parameters)
    assert status == 400
    assert message in text


def test_the_sampler_reads_a_bounded_fraction_of_each_partitions_newest(empty_service):
    for partition, count in enumerate([6000, 2000]):
        values = [b"%d" % (10_000 * partition + i) for i in range(count)]
        empty_service.publish("rejected", values, partition=partition)
    with closing(TopicSampler(TopicAdmin(empty_service.config.kafka), "rejected", int)) as sampler:
        assert sorted(sampler.get_sample()) == [*range(4500, 6000), *range(11_500, 12_000)]


@pytest.mark.parametrize("size", [DESKTOP, PHONE])
def test_the_first_screen_answers_four_questions(visit, deployment, size):
    page = visit("trial", size=size)
    rewards_by_source = {"policy": [], "holdout": []}
    for decision, reward in zip(
        deployment.decisions["trial"], deployment.trial_rewards, strict=True
    ):
        rewards_by_source[decision.source].append(reward)
    net_total = len(rewards_by_source["policy"]) * (
        mean(rewards_by_source["policy"]) - mean(rewards_by_source["holdout"])
    )
    expect_answer(page, "Is it serving?", rf"Yes.* requests/s, 2 workers{REJECTION_COUNT} reject")
    expect_answer(page, "Are rewards arriving?", "Yes200 of 200 decisions rewardedlast reward")
    expect_answer(page, "Is it learning?", "Yes200 trials of evidence")
    expect_answer(page, "Earned over the holdout", rf"\+{net_total:.0f}better.*measured")
    expect(page.locator("#verdict")).to_have_text("Healthy")
    expect(page.locator("#status-age")).to_have_text(re.compile(r"updated \d s ago"))
    for element in page.locator("#overview > div, #verdict, #status-age").all():
        expect(element).to_be_in_viewport(ratio=0.99)
    assert list_clipped_elements(page) == []


def test_lift_reads_only_the_newest_outcomes_of_a_long_topic(deployment, empty_service):
    def count_units(max_outcomes):
        summary = summarize_lift(empty_service.config, "trial", max_outcomes)
        overall = json.loads(bytes(summary.report))["overall"]
        return summary.is_partial, overall["policy_units"] + overall["holdout_units"]

    assert "was part of a holdout" in summarize_lift(empty_service.config, "trial", 1000).message
    outcomes = [o for o in deployment.read("outcomes") if o.bandit == "trial" and not o.revision]
    empty_service.publish("outcomes", outcomes, partition=0)
    assert (count_units(1000), count_units(50)) == ((False, 200), (True, 50))


def test_a_bandit_is_not_healthy_until_a_reward_has_arrived(visit, deployment):
    page, request = visit("orphan"), {"bandit": "orphan", "allowed": ["a"]}
    expect(page.locator("#verdict")).to_have_text("Waiting for rewards")
    expect_answer(page, "Are rewards arriving?", "None yet")
    expect_answer(page, "Is it learning?", "Not yet")
    expect_refusal(page, "No arm has any evidence here yet.")
    with deployment.create_client() as client:
        client.decide_many([request] * MAX_UNREWARDED_DECISIONS, timeout=30)
        expect(page.locator("#verdict")).to_have_text("Needs attention", timeout=60_000)
        expect_answer(page, "Are rewards arriving?", "Never arrived0 of 5,000 decisions")
        expect(page.locator("#notices .fault")).to_contain_text("orphan has had no reward for")
        client.reward(client.decide_many([request], timeout=30)[0].decision_id, 1)
    expect(page.locator("#verdict")).to_have_text("Healthy")


@pytest.mark.parametrize(
    ("cause", "path", "answer"),
    [
        ("stopped", (), "Stopped"),
        ("stopped", (MARKUP,), "Stopped in part"),
        ("shortfall", ("west",), "Too few in part"),
        ("only_sales", (), "Only sales"),
    ],
)
def test_each_feed_alarm_is_a_fault(visit, deployment, cause, path, answer):
    status = deployment.get_status()
    status.feed_alarms = [FeedAlarm("price", path, cause, f"`{MARKUP}` has a fault")]
    page = visit("price", responses={"status": msgspec.to_builtins(describe_status(status))})
    expect_answer(page, "Are rewards arriving?", rf"{answer}\d")
    expect_answer(page, "Is it learning?", "Impaired")
    expect(page.locator("#notices .fault")).to_contain_text(f"Reward feed: {MARKUP} has a fault")
    expect(page.locator("#verdict")).to_have_text("Needs attention")


def test_many_rejections_are_a_fault_with_a_reason(deployment):
    status = deployment.get_status()
    assert status.rejections.count == REJECTION_COUNT
    assert not any("rejections" in fault for fault in describe_status(status)["faults"])
    status.rejections.input_count = 100
    fault = describe_status(status)["faults"][-1]
    assert fault.startswith("Many rejections: 3 for 100 input records in 10 minutes")
    assert "unknown bandit `prize`" in fault


def test_a_resumed_context_is_shown_as_an_exception(visit, deployment):
    try:
        publish_pause_command(deployment.config, "price", (), paused=True)
        publish_pause_command(deployment.config, "price", ("west",), paused=False)
        expected = "Paused: price, except price / west"
        page = visit("price", "west")
        expect(page.locator("#notices .warning")).to_have_text(expected)
        expect(page.get_by_text("paused")).to_have_count(1)
        assert expected in deployment.run("status").stdout
        publish_pause_command(deployment.config, "price", (), paused=True)
        assert deployment.query_api("status")["pauses"] == ["Paused: price"]
    finally:
        publish_pause_command(deployment.config, "price", (), paused=False)


def test_a_store_is_shown_beside_its_parent(visit, deployment):
    page = visit()
    page.locator("#contexts").get_by_text("boston").click()
    page.locator("#contexts").get_by_text("s17").click()
    expect(page.locator("#reward .legend")).to_have_text("s17boston")
    inspection, parent_inspection = (
        deployment.inspect("price", *STORES[0][:n], cost_or_value=COST) for n in (2, 1)
    )
    assert inspection.best_action != parent_inspection.best_action
    expect_answer(page, "Best action", f"{inspection.best_action:g}90% likely")
    expect_answer(page, "Parent's best: boston", f"{parent_inspection.best_action:g}90% likely")
    for mark, count in {"band.own": 2, "band.parent": 2, "best.parent": 2, "dot": 20}.items():
        expect(page.locator(f"#charts .{mark}")).to_have_count(count)
    expect(page.locator("#delay .readout")).to_contain_text("arrive within")
    page.locator("#reward svg").hover()
    expect(page.locator("#reward .readout")).to_contain_text("%); boston")


def test_holdouts_are_labelled_apart_from_the_policys_share(visit, deployment):
    page = visit("trial")
    decisions = deployment.decisions["trial"]
    count = sum(decision.source == "holdout" for decision in decisions)
    expect(page.locator("#recent .legend")).to_have_text(f"policy ({200 - count})holdout ({count})")
    expect(page.locator("#recent .dot.holdout")).to_have_count(count)
    page.locator("#chances svg").press("End")  # The baseline, which every holdout got.
    baseline_fraction = mean(d.action == BASELINE for d in decisions if d.source == "policy")
    readout = re.match(r"10\b.*; ([\d.]+)% of", page.locator("#chances .readout").inner_text())
    assert float(readout[1]) == pytest.approx(100 * baseline_fraction, abs=0.06)


def test_a_shared_address_opens_the_same_view_on_another_worker(visit, deployment):
    page = visit("price", *STORES[0])
    page.get_by_role("spinbutton", name="cost").fill("29.5")
    page.keyboard.press("Enter")
    expect_answer(page, "Best action", "3090% likely")
    page.get_by_label("Search contexts").fill("paulo")
    expect(page.locator("#contexts a")).to_have_count(1)
    page.goto(f"{deployment.get_address('b')}/#{urlsplit(page.url).fragment}")
    expect_answer(page, "Best action", "3090% likely")
    expect(page.get_by_role("spinbutton", name="cost")).to_have_value("29.5")
    expect(page.locator("#contexts a")).to_have_text("São Paulowest")

    visit("banner", worker="b")
    expect_answer(page, "Best arm", "red")
    expect(page.get_by_label("device")).to_have_value("phone")
    expect(page.get_by_role("spinbutton", name="age")).to_have_attribute("placeholder", "30")
    page.get_by_label("device").select_option("desktop")
    page.reload()
    expect_answer(page, "Best arm", "<b>green</b>")
    expect(page.get_by_label("device")).to_have_value("desktop")


def test_a_name_from_each_hierarchy_is_kept_in_the_address(visit):
    page = visit("shelf")
    for name in ("juice", "east", "best"):
        page.locator("#contexts").get_by_text(name).click()
        expect(page.locator("h1")).to_contain_text(name)
    assert page.url.endswith("#at=shelf&at=east&crossed.category=juice&crossed.brand=best")
    page.reload()
    expect(page.locator("h1 a")).to_have_text(["shelf", "east", "juice", "best"])
    expect(page.locator("#charts .dot")).to_have_count(2)


def test_a_wrong_address_or_cost_gets_a_message_and_no_figures(visit):
    page = visit("price")
    for fragment, message in {
        "at=prize": "There is no bandit prize",
        "at=price&at=bostn": "no evidence and no recent decision for bostn. Check its spelling",
        "at=price&at=a&at=b&at=c": "has only 2 levels",
        "at=shelf&crossed.category=jucie": "no recent decision for jucie",
        "at=shelf&crossed.brand=acme": "The address lacks crossed.category",
        "at=price&cots=4": "a parameter cots, which price does not take",
        "at=banner&feature.device=fone": "unknown value fone; the nearest known is phone",
        "at=price&cost=35": "At a cost of 35, no action from 5 to 30 earns a margin.",
        "at=price&cost=1e30": "The cost must be a number of at most 1e+15 in size",
    }.items():
        page.evaluate("location.hash = 'at=price'")
        expect(locate_tile(page, "Best action")).to_be_visible()
        page.evaluate("(fragment) => (location.hash = fragment)", fragment)
        expect_refusal(page, message)


def test_search_ignores_accents_spans_levels_and_leaves_names_as_text(visit):
    page = visit()
    for text, expected in {
        "sao paulo": ["São Paulowest"],
        "S17": ["s17boston", "s17west"],
        "boston s17": ["s17boston"],
        "<img": [f"{MARKUP}boston"],
    }.items():
        page.get_by_label("Search contexts").fill(text)
        expect(page.locator("#contexts a")).to_have_text(expected)
    page.locator("#contexts a").click()
    expect(page.locator("h1 a")).to_have_text(["price", "boston", MARKUP])
    expect_answer(page, "Own evidence", "100")
    expect(page.locator("img")).to_have_count(0)


def test_open_arms_are_the_contexts_own_with_their_features_and_positions(visit):
    page = visit("news")
    expect_answer(page, "Best arm", "pie")
    page.locator("#contexts").get_by_text("sport").click()
    expect_answer(page, "Best arm", "spring-campaign")
    assert sorted(page.locator("#arms td:first-child").all_text_contents()) == [
        f"{arm}length {41 + index}" for index, arm in enumerate(SPORT_ARMS)
    ]
    expect(page.locator("#arms .dot")).to_have_count(6)
    first, second = page.locator("#positions td:last-child").all_text_contents()
    assert float(first.split()[1]) == 1 > 0.9 > float(second.split()[1])


@pytest.mark.parametrize("size", [DESKTOP, PHONE])
def test_long_names_are_never_clipped(visit, size):
    page = visit("price", "boston", LONG_STORES[0], size=size)
    expect(page.locator("#reward .legend")).to_have_text(f"{LONG_STORES[0]}boston")
    expect(page.locator("#contexts a", has_text="supermarket")).to_have_text(LONG_STORES)
    assert list_clipped_elements(page) == []
    page.evaluate("location.hash = 'at=news&at=sport'")
    expect(page.locator("#arms td:first-child")).to_have_count(len(SPORT_ARMS))
    assert list_clipped_elements(page) == []


def test_touch_and_keyboard_read_charts_and_a_refresh_keeps_the_focus(visit):
    page = visit("price", "boston", size=PHONE)
    chart, readout = page.locator("#payoff svg"), page.locator("#payoff .readout")
    chart.tap()
    expect(readout).to_have_text(re.compile(r"^1\d: .*; price"))
    for key in ("Home", "ArrowRight"):
        chart.press(key)
    curve = page.locator("#payoff .line.own").element_handle()
    wait_until(lambda: not curve.evaluate("(element) => element.isConnected"), 30, "a refresh")
    expect(chart).to_be_focused()
    expect(readout).to_have_text(re.compile("^6: "))

    page.locator("#contexts").get_by_text("s17").press("Enter")
    expect(page.locator("#contexts [aria-current=true]")).to_have_text("s17")
    expect(page.locator("#contexts [aria-current=true]")).to_be_focused()


def test_charts_shade_the_actions_outside_the_data(visit, deployment):
    view = deployment.query_api("view", bandit="price", path=["boston"])
    view["inspection"] |= {"tried": [8, 14], "best_action": 16}
    page = visit("price", "boston", responses={"view": view})
    expect(page.locator("#tried")).to_contain_text("The data covers actions from 8 to 14; shaded")
    expect(page.locator("#charts .untried")).to_have_count(6)
    expect_answer(page, "Best action", "16outside the data")
    view["inspection"]["tried"] = [5, 30 - 1e-12]
    expect(page.locator("#tried")).to_have_text("The data covers actions from 5 to 30.")
    expect(page.locator("#charts .untried, #facts mark")).to_have_count(0)


def test_a_relative_range_is_in_multiples_of_the_reference(visit):
    page = visit("markup")
    expect(locate_tile(page, "Best action")).to_contain_text("\N{MULTIPLICATION SIGN}")
    expect(page.locator("#charts .dot")).to_have_count(5)


def test_while_state_is_moved_workers_are_live_but_not_ready(deployment):
    kafka = deployment.config.kafka
    with closing(GlobalStore(TopicAdmin(kafka), RecordProducer(kafka))) as global_store:
        try:
            global_store.publish(
                PartitionMap(0, 4, "msgpack", active_migration="banditstream rescale")
            )
            global_store.catch_up()
            wait_until(lambda: not deployment.is_ready("a"))
            assert deployment.get("a", "/healthz")[0] == 200
            assert "wait for `banditstream rescale`" in deployment.query_api("status")["faults"][0]
        finally:
            global_store.publish(PartitionMap(0, 4, "msgpack"))
            global_store.catch_up()
    wait_until(lambda: all(map(deployment.is_ready, "ab")))


def test_another_frozen_worker_is_named_within_seconds(visit, deployment):
    page = visit("price")
    expect(page.locator("#verdict")).to_have_text("Healthy")
    with freeze_worker(deployment, "b"):
        expect_unresponsive_worker(page, deployment.workers["b"].pid, time.time())
        expect_answer(page, "Is it serving?", "Partly")
    expect(page.locator("#verdict")).to_have_text("Healthy")


def test_the_pages_own_worker_is_named_when_it_freezes_or_stops(visit, deployment):
    page, pid = visit("price", worker="b"), deployment.workers["b"].pid
    expect(page.locator("#verdict")).to_have_text("Healthy")
    with freeze_worker(deployment, "b"):
        expect_unresponsive_worker(page, pid, time.time())
        expect_answer(page, "Is it serving?", "Unknown")
        expect(page.locator("#status-age")).to_have_text(re.compile(r"updated ([3-9]|\d\d) s"))
    expect(page.locator("#verdict")).to_have_text("Healthy")
    stop_time = time.time()
    deployment.stop("b")
    expect_unresponsive_worker(page, pid, stop_time)
    expect(page.locator("body")).not_to_contain_text("Failed to fetch")
