import json
import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner

from banditstream.commands import COMMANDS, main
from banditstream.commands.plots import Line, render_plot
from banditstream.report.table import escape_controls


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_an_example(run_command, name):
    assert f"banditstream {name}" in run_command(name, "--help").output.partition("Example")[2]


def test_the_command_list_truncates_no_summary(run_command):
    commands = run_command("--help").output.partition("Commands:")[2]
    assert "recommend" in commands
    assert "..." not in commands


def test_help_imports_no_large_library():
    command = [sys.executable, "-X", "importtime", "-m", "banditstream", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    module_names = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "click" in module_names
    assert not {"numpy", "faust", "polars", "rich", "matplotlib"} & module_names


def test_init_writes_a_valid_file_and_never_overwrites_one(run_command):
    assert run_command("init").exit_code == 0
    assert "is valid" in run_command("check", "--offline").output
    result = run_command("init")
    assert (result.exit_code, result.output) == (
        1,
        "Error: cannot create banditstream.toml: File exists\n",
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "-c", "absent.toml"], "there is no absent.toml"),
        (["inspect", "prize"], "the nearest known is `price`"),
        (["inspect", "price", "a", "b", "c", "d"], "more than the bandit has levels"),
        (["pause", "price", "city=boston"], "lacks `region`"),
        (["rebuild", "price", "--skip-context", "town=x"], "unknown level `town`"),
    ],
)
def test_a_user_error_prints_one_line(run_command, arguments, cause):
    run_command("init")
    result = run_command(*arguments)
    assert result.exit_code == 1
    assert cause in result.output
    assert len(result.output.splitlines()) == 1


def test_a_pair_needs_its_value_and_has_only_one(run_command):
    assert "`region` has no =" in run_command("rebuild", "price", "--skip-context", "region").output
    assert (
        "`cost` is given twice" in run_command("tune", "--set", "cost=1", "--set", "cost=2").output
    )


@pytest.mark.parametrize("table", ["", '[kafka]\nbrokers = "localhost:9092"\n'])
def test_check_validates_the_cluster_if_there_is_a_kafka_table(
    run_command, tmp_path, monkeypatch, table
):
    monkeypatch.setattr("banditstream.operations.check.check_cluster", lambda config: [])
    bandit = '[bandits.b]\narms = ["a", "b"]\nreward_type = "binary"\nreward_window = "1m"'
    (tmp_path / "banditstream.toml").write_text(table + bandit)
    assert ("suits it" in run_command("check").output) == bool(table)


def test_control_characters_are_escaped():
    assert escape_controls("Zürich\x1b[2J") == "Zürich\\x1b[2J"


def test_a_missing_candidate_is_reported_before_connecting(run_command):
    result = run_command("backtest", "--candidate", "other.toml")
    assert "'--candidate': File 'other.toml' does not exist" in result.output


def test_the_x_axis_of_a_plot_has_no_scientific_notation():
    plot = render_plot("", [Line([50, 4300], [0, 1], "green")], 80, 10)
    labels = plot.plain.splitlines()[-1].split()
    assert labels == ["50", "900", "1,750", "2,600", "3,450", "4,300"]
    assert "50" in render_plot("", [Line([50], [1], "green")], 80, 10).plain.splitlines()[-1]


def test_the_demo_learns(tmp_path):
    command = [sys.executable, "-m", "banditstream", "demo", "--seconds", "12"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as demo:
        curl_command = next(line for line in demo.stdout if "curl" in line)
        response = subprocess.check_output([*shlex.split(curl_command), "--silent"])
        output = demo.stdout.read()
    assert demo.returncode == 0
    assert json.loads(response)["source"] == "policy"
    percentages = [
        float(line.split(": ")[1].partition("%")[0])
        for line in output.splitlines()
        if "After" in line
    ]
    assert percentages[0] < 70 and percentages[-1] > 85
    assert not list(tmp_path.iterdir())
