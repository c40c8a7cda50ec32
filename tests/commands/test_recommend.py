import csv
import io
import time
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

from banditstream import Engine
from banditstream.commands import main
from banditstream.files.results import encode_csv

CONFIG = """
[bandits.price]
levels = ["region", "store"]
crossed = [["brand"]]
action = { min = 5.0, max = 30.0, step = 0.5 }
features = { reward = { values = ["none", "points"], default = "none" } }
reward_type = "binary"
payoff = "margin"
reward_window = "1h"
half_life = "never"
"""
CONTEXTS = [("east", None, "x"), ("east", "007", "x"), ("west", "=1+1", None), ("west", "é", "y")]
ROWS = "sku,Region,store,brand,unit cost\nA,east,007,x,4\nB,west,=1+1,,21\nC,east,007,x,4\n"
COST_OPTIONS = "--column", "cost=unit cost"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("recommend"), np.random.default_rng(0)
    (directory / "banditstream.toml").write_text(CONFIG)
    engine = Engine.from_file(directory / "banditstream.toml")
    engine.save(directory / "empty.bin")
    history = pl.DataFrame(CONTEXTS * 500, ["region", "store", "brand"], orient="row")
    prices = rng.uniform(5, 20, history.height)
    sales = rng.random(history.height) < 1 / (1 + np.exp((prices - 14) / 2))
    history = history.with_columns(action=prices, reward=sales)
    engine.observe_frame("price", history.with_columns(pl.lit("none").alias("features.reward")))
    engine.save(directory / "model.bin")
    return directory


@pytest.fixture
def recommend(directory, monkeypatch):
    monkeypatch.chdir(directory)
    Path("rows.csv").write_text(ROWS)

    def run_recommend(*arguments, exit_code=0, model="model.bin"):
        command = ["recommend", "--model", model, *arguments]
        result = CliRunner().invoke(main, command, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    return run_recommend


def read_rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_each_row_of_a_file_gets_the_engines_recommendation(recommend):
    result = recommend("rows.csv", *COST_OPTIONS, "-o", "out.parquet")
    table = pl.read_parquet("out.parquet")
    assert table.columns[:5] == ["region", "store", "brand", "cost", "action"]
    assert table["store"].to_list() == ["007", "=1+1", "007"]
    expected = Engine.load("model.bin").recommend(
        "price", table[:, :4], time.time(), action_interval=True
    )
    assert table[:, 4:].equals(expected)
    # The margin (price - 4) / (1 + exp((price - 14) / 2)) peaks at 11.9.
    assert table["action_low"][0] <= 12 <= table["action_high"][0] < 14
    assert table["is_extrapolated"].to_list() == [False, True, False]
    assert "1 of 3" in result.stderr and "Wrote 3 " in result.stdout


def test_known_contexts_need_the_other_fields(recommend):
    error = recommend(exit_code=1).stderr
    assert "pass --set cost=VALUE, or a FILE" in error and "--column" not in error
    rows = read_rows(recommend("--set", "cost=4", "--set", "reward=points", "--raw").stdout)
    assert [(r["region"], r["store"] or None, r["brand"] or None) for r in rows] == CONTEXTS
    assert {(row["cost"], row["features.reward"]) for row in rows} == {("4.0", "points")}


def test_csv_is_for_a_spreadsheet_by_default(recommend):
    recommend("--set", "cost=4", "-o", "out.csv")
    text = Path("out.csv").read_text()
    assert text.startswith("\ufeffregion,")
    assert [row["store"] for row in read_rows(text)] == ["", "'007", "'=1+1", "é"]


def test_only_text_that_a_spreadsheet_would_change_is_escaped():
    changed = ["=A1", "+1", "-x", "@a", " =1", "\t1", "\uff1d1", "'a", "007", "1E5", "1.50", "1-2"]
    changed += ["123456789012", "MARCH1", "2-Sep", "10:30", "5%"]
    unchanged = ["0", "17", "s17", "7up", "east", "a=b", "may", 'say "hi", ok', "4x4", "mayfair"]
    table = pl.DataFrame({"=name": changed + unchanged}).with_columns(
        number=-1.5, prices=pl.lit([-1.0, 2.0]), arms=pl.lit(["=a", "b"])
    )
    rows = read_rows(encode_csv(table, for_spreadsheet=True).decode("utf-8-sig"))
    assert [row["'=name"] for row in rows] == [f"'{name}" for name in changed] + unchanged
    assert (rows[0]["number"], rows[0]["arms"]) == ("-1.5", "'=a|b")
    assert rows[0]["prices"] == "'-1.0|2.0"


def test_bad_rows_stop_the_command_unless_skipped(recommend):
    Path("rows.csv").write_text(ROWS + "D,east,1,x,31\nE,east,1,x,n/a\nF,,1,x,4\nG,east,2,x,5\n")
    errors = recommend("rows.csv", *COST_OPTIONS, "-o", "none.csv", exit_code=1).stderr
    for message in ("line 5: no action", "line 6: `unit cost` holds", "line 7: `context` lacks"):
        assert message in errors
    assert not Path("none.csv").exists()
    rows = read_rows(recommend("rows.csv", *COST_OPTIONS, "--skip-bad-rows").stdout)
    assert [(row["store"], row["cost"]) for row in rows[2:]] == [("'007", "4.0"), ("2", "5.0")]
    errors = recommend("rows.csv", "--set", "cost=99", "--skip-bad-rows", exit_code=1).stderr
    assert "no row is valid" in errors


@pytest.mark.parametrize(
    ("arguments", "model", "message"),
    [
        (("rows.csv", *COST_OPTIONS, "-o", "rows.csv"), "model.bin", "would replace the input"),
        (("rows.csv", *COST_OPTIONS, "-o", "out.xlsx"), "model.bin", ".csv or .parquet"),
        (
            ("rows.csv", *COST_OPTIONS, "-o", "missing/out.csv"),
            "model.bin",
            "cannot write missing/out",
        ),
        (("rows.csv", *COST_OPTIONS), "rows.csv", "not written by `Engine.save`"),
        (("--set", "cost=4"), "empty.bin", "learned nothing yet"),
    ],
)
def test_invalid_arguments_are_refused_and_leave_the_input_unchanged(
    recommend, arguments, model, message
):
    assert message in recommend(*arguments, model=model, exit_code=1).stderr
    assert Path("rows.csv").read_text() == ROWS
