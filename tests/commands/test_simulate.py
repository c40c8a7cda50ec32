import json
import re

import pytest
from click.testing import CliRunner

from banditstream.commands import main
from banditstream.simulation import SCENARIOS

SHORT_RUN = ["--runs", "2", "--decisions", "120", "--rounds", "4"]
CONFIG = """
[bandits.price]
levels = ["region", "store"]
action = { min = 0.8, max = 1.4, relative = true }
reward_type = "count"
payoff = "margin"
reward_window = "7d"
holdout = 0.1

[bandits.shelf]
levels = ["store"]
crossed = [["category", "brand"]]
arms = ["low", "high"]
reward_type = "count"
reward_window = "1d"

[bandits.banner]
arms = "open"
features = { age = { min = 18, max = 90 }, device = { values = ["phone", "desktop"] } }
reward_type = "positive"
missing_reward = "skip"
reward_window = "1h"
"""
FEATURES_CONFIG = """
[bandits.headline]
arms = "open"
arm_features = { length = { min = 0, max = 120 }, topic = { values = ["sport", "food"] } }
features = { device = { values = ["phone", "desktop"], default = "phone" } }
reward_type = "binary"
reward_window = "5m"

[bandits.plan]
levels = ["country"]
arms = ["basic", "plus", "pro"]
arm_features = { seats = { min = 1, max = 50, default = 5 } }
reward_type = "positive"
missing_reward = "skip"
reward_window = "2d"
revision_window = "30d"

[bandits.shelf]
action = { min = 0.8, max = 1.3, step = 0.025, relative = true, round_to = 0.5 }
reward_type = "count"
payoff = "margin"
reward_window = "7d"
revision_window = "30d"
"""


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    (tmp_path / "shop.toml").write_text(CONFIG)
    monkeypatch.chdir(tmp_path)


def run_simulate(*arguments):
    return CliRunner().invoke(main, ["simulate", *arguments], catch_exceptions=False)


def test_a_seed_fixes_the_results():
    first, repeated, other = (
        json.loads(run_simulate("bidding", *SHORT_RUN, "--json", "--seed", seed).stdout)
        for seed in "112"
    )
    assert first == repeated
    assert first["over_prior"] != other["over_prior"]
    regret = first["one_truth"]["banditstream"]["share"]
    assert regret["low"] < regret["mean"] < regret["high"]


def test_the_report_has_every_agent_and_two_plots(tmp_path):
    compare_options = ["--compare", "zooming", "--compare", "doubling", "--compare", "bayes_ucb"]
    result = run_simulate(
        "dosing", *SHORT_RUN, *compare_options, "--change", "sudden", "--html", "out.html"
    )
    page = (tmp_path / "out.html").read_text()
    assert page.count("<svg") == 2
    for word in ("sudden", "banditstream", "zooming", "doubling", "bayes_ucb"):
        assert word in page
        assert word in result.stdout


def test_the_report_begins_with_a_verdict_and_the_period():
    output = run_simulate(
        "coins", "--runs=10", "--decisions=100", "--rounds=10", "--compare=uniform"
    )
    assert re.match(r"Over 1 day, banditstream lost \d.* It is better than uniform", output.stdout)


@pytest.mark.parametrize(("bandit", "context_count"), [("price", 36), ("shelf", 27), ("banner", 1)])
def test_a_users_configuration_is_simulated(bandit, context_count):
    result = run_simulate("-c", "shop.toml", "--bandit", bandit, *SHORT_RUN, "--json")
    report = json.loads(result.stdout)
    assert report["contexts"] == context_count
    assert 0 < report["over_prior"]["banditstream"]["share"]["mean"] < 1


@pytest.mark.parametrize(
    "arguments",
    [
        "--bandit headline --compare no-arm-features",
        "--bandit headline --count 2 --compare no-pooling",
        "--bandit headline --count 3 --refunds 0.1 --compare no-refunds",
        "--bandit plan --count 2 --compare full-pooling",
        "--bandit plan --delay 3d --compare no-early-learning",
        "--bandit shelf --compare fourier",
    ],
)
def test_a_configuration_with_arm_features_rounding_defaults_or_revisions(tmp_path, arguments):
    (tmp_path / "banditstream.toml").write_text(FEATURES_CONFIG)
    scores = json.loads(run_simulate(*arguments.split(), *SHORT_RUN, "--json").stdout)["over_prior"]
    assert [0 < score["share"]["mean"] < 1 for score in scores.values()] == [True, True]


@pytest.mark.parametrize(
    "option", ["--delay=never", "--delay=soon", "--refunds=nan", "--refunds=0.6", "--count=51"]
)
def test_an_option_outside_its_range_is_refused(option):
    result = run_simulate("arms", option)
    assert result.exit_code == 2
    assert option.split("=")[0] in result.stderr


def test_coins_have_a_bayes_optimal_baseline():
    result = run_simulate("coins", "--runs", "2", "--compare", "bayes-optimal", "--json")
    assert len(json.loads(result.stdout)["over_prior"]["bayes-optimal"]["cumulative"]) == 40


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("pricng", "nearest known is `pricing`"),
        ("", "simulate pricing"),
        ("-c shop.toml", "price, shelf, banner"),
        ("-c shop.toml --bandit prise", "nearest known is `price`"),
        ("pricing -c shop.toml", "not both"),
        ("pricing --compare zoming", "nearest known is `zooming`"),
        ("arms --compare exact-gp", "needs an `action` range"),
        ("pricing --compare bayes-optimal", "`coins`"),
        ("coins --decisions 500 --compare bayes-optimal", "at most 100"),
        ("pricing --count 2", "a list needs arms"),
        ("arms --count 9", "longer than the 8 arms"),
        ("pricing --compare no-early-learning", "give --delay"),
        ("coins --count 2 --compare bayes-optimal", "single actions"),
        ("pricing --compare gittins", "gittins"),
        ("coins --runs 2 --json --html nowhere/out.html", "cannot write"),
    ],
)
def test_a_user_error_prints_one_line(arguments, cause):
    result = run_simulate(*arguments.split())
    assert result.exit_code == 1
    (line,) = result.stderr.splitlines()
    assert cause in line


def test_the_help_names_every_scenario():
    text = "".join(run_simulate("--help").stdout.split())
    assert [name for name in SCENARIOS if name not in text] == []
