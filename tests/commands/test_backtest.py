import json
import re

import numpy as np
import pytest
from click.testing import CliRunner
from logs import START, generate_price_log

from banditstream.commands import main

PRICE = """
[bandits.b]
levels = ["region"]
action = { min = 5, max = 30 }
reward_type = "binary"
payoff = "margin"
reward_window = "1m"
"""
BANNER = """
[bandits.banner]
levels = ["site"]
arms = ["red", "green"]
reward_type = "binary"
reward_window = "2s"
explore_share = 0.2
"""
MAPPING = ["--column", "action=price", "--column", "reward=sold", "--set", "cost=4"]


@pytest.fixture
def run_backtest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "banditstream.toml").write_text(PRICE)
    rows = [
        f"{o.time},{o.context['region']},{o.action},{o.reward}\n"
        for o in generate_price_log(0, 300)
    ]
    (tmp_path / "log.csv").write_text("".join(["Time,Region,Price,Sold\n", *rows]))
    return lambda *arguments: CliRunner().invoke(
        main, ["backtest", "log.csv", *MAPPING, *arguments]
    )


def test_another_systems_log_gives_a_table_and_a_page(run_backtest, tmp_path):
    result = run_backtest(
        "--set", "propensity=0.04", "--html", "report.html", "--to", f"{START + 6000}"
    )
    assert "over 100 decisions" in result.stdout
    assert "rejection replay" in result.stdout
    page = (tmp_path / "report.html").read_text()
    assert page.count("<svg") >= 3
    assert "By region" in page


def test_without_propensities_weighted_estimates_are_omitted(run_backtest):
    output = run_backtest("--learning", "frozen").stdout
    assert "cannot tell, because the log has no propensities" in output
    assert output.count("not given") == 4
    assert "For a verdict, log each action's `propensity`" in output


def test_a_table_without_any_estimate_is_omitted(run_backtest, monkeypatch):
    monkeypatch.setattr("banditstream.backtest.study.find_misfit", lambda model: "it misfits")
    output = run_backtest("--learning", "frozen").stdout
    assert "The direct estimate is withheld" in output
    assert "not given" not in output


def test_an_unsupported_candidate_gets_advice(run_backtest, tmp_path):
    (tmp_path / "high.toml").write_text(PRICE.replace("min = 5, max = 30", "min = 31, max = 40"))
    output = run_backtest(
        "--set", "propensity=0.04", "--candidate", "high.toml", "--learning", "frozen"
    ).stdout
    assert "high.toml: cannot tell, because the log has no support for" in output
    assert "`holdout` and run `banditstream lift`" in output


def test_candidates_of_several_kinds_share_one_report(run_backtest, tmp_path):
    directory = tmp_path / "candidates for the winter season"
    directory.mkdir()
    candidates = {
        "half_life": PRICE + 'half_life = "1h"',
        "window": PRICE.replace("1m", "2h") + 'missing_reward = "skip"',  # not learned early
        "flat": PRICE.replace('"region"', ""),
        "policy": PRICE + 'policy = "uniform"',
    }
    options = ["--set", "propensity=0.04", "--to", f"{START + 9000}", "--html", "report.html"]
    for name, text in candidates.items():
        (directory / f"{name}.toml").write_text(text)
        options += ["--candidate", f"{directory.name}/{name}.toml"]
    report = json.loads(run_backtest(*options, "--json").stdout)
    gains = {item["estimates"]["direct"]["gain"]["mean"] for item in report["candidates"]}
    assert len(gains) == 5
    page = (tmp_path / "report.html").read_text()
    legends = " ".join(re.findall(r">([^<]*)</text>", page))
    assert all(f"{name}.toml" in legends for name in candidates)
    assert "<code>reward_window</code>" in page and "`" not in page


def test_the_margin_decides_what_is_equivalent(run_backtest, tmp_path):
    (tmp_path / "banditstream.toml").write_text(PRICE + 'policy = "uniform"')
    options = "--set", "propensity=0.04"
    assert "as configured: cannot tell" in run_backtest(*options).stdout
    assert "equivalent to the log, within 50%" in run_backtest(*options, "--margin", "0.5").stdout
    for margin in ("2", "-0.1", "nan"):
        assert "must be a fraction" in run_backtest("--margin", margin).stderr


def test_a_candidate_with_another_payoff_is_refused(run_backtest, tmp_path):
    (tmp_path / "other.toml").write_text(PRICE.replace("margin", "reward"))
    result = run_backtest("--candidate", "other.toml")
    assert result.exit_code == 1
    assert "other.toml maximises `reward`" in result.stderr


def test_served_traffic_ranks_the_live_configuration_above_a_worse_one(service):
    deployment = service(BANNER, partitions=2).start()
    rng, rates = np.random.default_rng(0), {"red": 0.15, "green": 0.6}
    with deployment.create_client() as client:
        for round_number in (1, 2):
            requests = [{"bandit": "banner", "context": {"site": f"s{n % 3}"}} for n in range(1000)]
            for decision in client.decide_many(requests, timeout=30):
                if rng.random() < rates[decision.action]:
                    client.reward(decision.decision_id, 1)
            deployment.read("outcomes", min_count=1000 * round_number)
    (deployment.directory / "worse.toml").write_text(BANNER + 'policy = "uniform"')

    def backtest_service(*files):
        process = deployment.run("backtest", *files, "--candidate", "worse.toml", "--json")
        return json.loads(process.stdout)

    report = backtest_service()
    live, worse = report["candidates"]
    assert (live["name"], worse["name"], worse["verdict"]) == (
        "as configured",
        "worse.toml",
        "worse",
    )
    values = [item["estimates"]["doubly robust"]["value"]["mean"] for item in (live, worse)]
    assert values[0] > values[1] == pytest.approx(0.375, abs=0.06)

    assert "Wrote 2,000 outcomes" in deployment.run("export", "log.parquet").stdout
    exported = backtest_service("log.parquet")["candidates"][1]
    actual, expected = (r["estimates"]["inverse propensity"]["value"] for r in (exported, worse))
    assert actual == pytest.approx(expected)
