"""`backtest` and `lift` on exports of an Engine with lists, arm features and revisions."""

import json
import tomllib
from collections import Counter, deque
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from logs import START

from banditstream import Config, Engine
from banditstream.commands import main
from banditstream.files.column_mapping import ColumnMapping
from banditstream.files.events import BadRows
from banditstream.files.export import write_log
from banditstream.files.observations import History
from banditstream_schemas.codec import Codec

BINARY = '[bandits.b]\nreward_type = "binary"\nreward_window = "1m"\n'
RATES = dict(zip("abcdef", (0.6, 0.5, 0.4, 0.2, 0.15, 0.1), strict=True))
ARMS = f"arms = {json.dumps(list(RATES))}\n"


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export_log(settings, fields, send_rewards, round_count=10, round_size=300, round_seconds=600):
    """`send_rewards(engine, decisions, now)` follows each round of requests with `fields`."""
    Path("banditstream.toml").write_text(settings)
    engine, outcomes = Engine.from_file(seed=0), []
    for index in range(round_count):
        now = START + index * round_seconds
        outcomes += engine.advance(now)
        requests = [{"bandit": "b", "id": f"{index}-{n}"} | fields for n in range(round_size)]
        outcomes += send_rewards(engine, engine.decide(requests, now), now) or []
    outcomes += engine.advance(now + 30 * 86_400)
    write_log(Path("log.parquet"), engine.config.bandit("b"), [outcomes])


def build_reward_sender(get_rate):
    rng = np.random.default_rng(0)

    def send_rewards(engine, decisions, now):
        rewards = [
            {"decision_id": d.decision_id, "reward": 1, "position": index if d.actions else None}
            for d in decisions
            for index, action in enumerate(d.actions or [d.action])
            if rng.random() < get_rate(action, index)
        ]
        engine.reward(rewards, now + 1)

    return send_rewards


def run_command(*arguments):
    result = CliRunner().invoke(main, [*arguments, "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def run_backtest(candidate, *options, log="log.parquet"):
    """The results of the configuration and of `candidate`."""
    Path("candidate.toml").write_text(candidate)
    report = run_command("backtest", log, "--candidate", "candidate.toml", *options)
    return sorted(report["candidates"], key=lambda result: result["name"])


def assert_covers(result, estimator, expected):
    value = result["estimates"][estimator]["value"]
    assert value["low"] <= expected <= value["high"] < 1.5 * expected


def test_lists_are_valued_by_position():
    settings = BINARY + ARMS + "explore_share = 0.2\nholdout = 0.2\n"
    fields = {"count": 3, "baseline": "f", "allowed": list("fedcba")}
    export_log(settings, fields, build_reward_sender(lambda arm, index: RATES[arm] / (index + 1)))
    configured, uniform = run_backtest(BINARY + ARMS + 'policy = "uniform"', "--margin=0.05")
    assert (configured["verdict"], uniform["verdict"]) == ("equivalent", "worse")
    for estimator in ("direct", "doubly robust"):
        assert_covers(uniform, estimator, np.mean(list(RATES.values())) * (1 + 1 / 2 + 1 / 3) / 3)
    lift = run_command("lift", "log.parquet")["overall"]
    assert lift["verdict"] == "better"
    assert lift["policy_units"] + lift["holdout_units"] == 3000
    assert lift["baseline_payoff"] == pytest.approx((0.1 + 0.15 / 2 + 0.2 / 3) / 3, abs=0.02)


def test_arm_features_give_estimates_for_rarely_chosen_arms():
    lengths = {f"story-{index}": index / 59 for index in range(60)}
    base_settings = BINARY + 'arms = "open"\n'
    settings = base_settings + "arm_features = { length = { min = 0, max = 1 } }\n"
    fields = {
        "allowed": list(lengths),
        "arm_features": {k: {"length": v} for k, v in lengths.items()},
    }
    send_rewards = build_reward_sender(lambda arm, index: 0.1 + 0.6 * lengths[arm])
    export_log(settings + "explore_share = 0.2", fields, send_rewards, round_size=150)
    _, uniform = run_backtest(base_settings + 'policy = "uniform"')
    assert uniform["verdict"] == "worse"
    assert_covers(uniform, "direct", 0.4)


def test_rounded_prices_have_weights():
    settings = BINARY + 'payoff = "margin"\naction = { min = 5, max = 15, round_to = 0.5 }\n'
    send_rewards = build_reward_sender(lambda price, index: 1.4 - price / 12)
    export_log(settings + "explore_share = 0.3", {"cost": 4}, send_rewards)
    _, uniform = run_backtest(settings + 'policy = "uniform"')
    prices = np.arange(10, 31) / 2
    for estimator in ("direct", "doubly robust", "inverse propensity"):
        assert uniform["estimates"][estimator]["unsupported"] == 0
        assert_covers(uniform, estimator, np.mean((prices - 4) * (1.4 - prices / 12)))


def test_only_the_highest_revision_counts():
    """Every decision sells, and after its window every sale of arm a is refunded."""

    def send_rewards(engine, decisions, now):
        sales = [{"decision_id": d.decision_id, "reward": 1, "id": "sale"} for d in decisions]
        engine.reward(sales, now + 1)
        outcomes = engine.advance(now + 200)
        refunded = [sale for sale, d in zip(sales, decisions, strict=True) if d.action == "a"]
        engine.reward([sale | {"reward": 0, "replace": True} for sale in refunded], now + 300)
        return outcomes + engine.advance(now + 400)

    settings = BINARY + 'revision_window = "1h"\npolicy = "uniform"\n'
    logged = settings + 'arms = ["a", "b"]\nholdout = 0.2'
    export_log(logged, {"baseline": "a"}, send_rewards, round_count=4)
    assert pl.read_parquet("log.parquet")["revision"].max() == 1
    _, only_b = run_backtest(BINARY + 'arms = ["a", "b"]', "--learning=frozen")
    assert only_b["verdict"] == "better"
    assert only_b["estimates"]["direct"]["gain"]["mean"] == pytest.approx(0.5, abs=0.06)
    lift = run_command("lift", "log.parquet")["overall"]
    assert lift["baseline_payoff"] == 0
    assert sum(lift["stages"][0][f"{side}_decisions"] for side in ("policy", "holdout")) == 1200


def test_a_service_that_learned_before_its_windows_ended_is_equivalent_to_its_log():
    settings = BINARY.replace("1m", "7d") + ARMS + 'levels = ["site"]'
    send_rewards = build_reward_sender(lambda arm, index: RATES[arm])
    fields = {"context": {"site": "news"}}
    export_log(settings, fields, send_rewards, round_count=28, round_size=200, round_seconds=43_200)
    report = run_command("backtest", "log.parquet")
    assert report["candidates"][0]["verdict"] == "equivalent"
    assert "Candidates learn rewards after 10 hours" in report["notes"][0]


def test_the_open_bandit_log_backtests_as_lists(shared_data):
    settings = BINARY + f"arms = {json.dumps(list(map(str, range(34))))}\n"
    Path("banditstream.toml").write_text(settings + "exploration = 1.0")
    columns = ("time=timestamp", "action=item_id", "reward=click", "propensity=propensity_score")
    options = [f"--column={pair}" for pair in columns]
    log = str(shared_data / "obd_bts_men.csv.gz")
    configured, uniform = run_backtest(settings + 'policy = "uniform"', *options, log=log)
    for result, observed in ((configured, 0.0069), (uniform, 0.0046)):
        value = result["estimates"]["direct"]["value"]
        assert value["low"] <= observed <= value["high"]
        assert value["mean"] == pytest.approx(observed, rel=0.3)


def test_refunds_of_one_price_move_the_policy_and_lift_is_net_of_them():
    """Gross margins are 1.8, 2.2 and 1.2. Refunds of 30% leave the second 1.54."""
    rates, rng, refunds = {10: 0.3, 15: 0.2, 20: 0.075}, np.random.default_rng(0), deque([[]] * 3)

    def send_rewards(engine, decisions, now):
        sales = [d for d in decisions if rng.random() < rates[d.action]]
        engine.reward([{"decision_id": d.decision_id, "reward": 1} for d in sales], now + 1)
        refunds.append([d.decision_id for d in sales if d.action == 15 and rng.random() < 0.3])
        refunded_ids = refunds.popleft()
        engine.reward(
            [{"decision_id": id, "reward": 0, "replace": True} for id in refunded_ids], now + 1
        )

    settings = BINARY + 'action = { min = 10, max = 20, step = 5 }\npayoff = "margin"\n'
    settings += 'revision_window = "1d"\nholdout = 0.3'
    export_log(settings, {"cost": 4, "baseline": 15}, send_rewards, 80, 500)
    log = pl.read_parquet("log.parquet").filter(source="policy").sort("time")
    assert (log["action"].tail(5000) == 10).mean() > 0.9
    lift = run_command("lift", "log.parquet")["overall"]
    assert lift["baseline_payoff"] == pytest.approx(1.54, abs=0.1)


def test_overlapping_exports_count_only_the_highest_revision():
    def send_sales(engine, decisions, now):
        engine.reward([{"decision_id": d.decision_id, "reward": 1} for d in decisions], now)
        outcomes = engine.advance(now + 60)
        write_log(Path("early.parquet"), engine.config.bandit("b"), [outcomes])
        refunds = [{"decision_id": d.decision_id, "reward": 0, "replace": True} for d in decisions]
        engine.reward(refunds[:75], now + 100)

    export_log(BINARY + ARMS + 'revision_window = "1h"', {}, send_sales, 1, 100)
    report = run_command("import", "--dry-run", "early.parquet", "log.parquet")
    assert (report["rows"], report["mean_reward"]) == (100, pytest.approx(0.25))


def test_the_open_bandit_log_imports_as_lists(shared_data):
    """Its positions count from 1."""
    config = Config.from_dict(tomllib.loads(BINARY + f"arms = {list(range(34))}"))
    path = shared_data / "obd_random_men.csv.gz"
    history = History(config, "b", BadRows(print), START)
    columns = {"time": "timestamp", "action": "item_id", "reward": "click"}
    history.read_files([path], ColumnMapping(columns), lambda _: None)
    records = [record for block in history.iterate_records(1) for record in block]
    decoded = [Codec().observation_columns(record.value) for record in records]
    engine = Engine(config)
    engine.observe([c.build_observation(row) for c in decoded for row in range(len(c.ids))], START)
    expected = Counter(pl.read_csv(path)["position"] - 1)
    assert Counter(outcome.position for outcome in engine.advance(START)) == expected
    assert sorted(expected) == [0, 1, 2]
