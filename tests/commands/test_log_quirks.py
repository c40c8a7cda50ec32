"""Logs and exports with repeated rows, rounded prices and earlier settings."""

import json

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from logs import START, build_bandit, build_outcome

from banditstream import Config
from banditstream.commands import main
from banditstream.files import tables
from banditstream.files.column_mapping import ColumnMapping
from banditstream.files.events import BadRows
from banditstream.files.export import write_log
from banditstream.files.observations import History
from banditstream.files.outcomes import read_log_rows

SETTINGS = '[bandits.b]\nreward_type = "count"\nreward_window = "1m"\n'


@pytest.fixture
def configure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_config(settings):
        (tmp_path / "banditstream.toml").write_text(SETTINGS + settings)
        return Config.from_file()

    return write_config


def run_command(*arguments):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def count_imported_rows(config, path):
    history = History(config, "b", BadRows(print), START + 1e6)
    history.read_files([path], ColumnMapping(), lambda _: None)
    return history.summary.rows


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(("ids", "expected_count"), [([1, 2, 3] * 3, 3), ([None] * 9, 9)])
def test_every_reader_gives_the_same_count_for_repeated_rows(
    configure, tmp_path, monkeypatch, suffix, ids, expected_count
):
    monkeypatch.setattr(tables, "BLOCK_ROWS", 2)
    config, path = configure('arms = ["a"]'), tmp_path / f"log.{suffix}"
    table = pl.DataFrame({"id": ids}).with_columns(time=START, action=pl.lit("a"), reward=1)
    getattr(table, f"write_{suffix}")(path)
    blocks = read_log_rows([path], ColumnMapping(), "b", config.bandit("b"), BadRows(print))
    assert sum(map(len, blocks)) == count_imported_rows(config, path) == expected_count


def test_an_export_with_a_removed_arm_and_shadow_rows_is_read(configure, tmp_path):
    config = configure('arms = ["a", "b"]')
    outcomes = [
        build_outcome(n, arm, 1.0 + n % 2, 1 / 3, source=source, holdout=0.5)
        for n, (arm, source) in enumerate(
            [("a", "policy"), ("old", "policy"), ("b", "holdout")] * 200
        )
    ]
    outcomes += [build_outcome(600 + n, "a", None, status="shadow", shadow=True) for n in range(9)]
    write_log(tmp_path / "log.parquet", build_bandit(arms=["a", "b", "old"]), [outcomes])
    assert count_imported_rows(config, tmp_path / "log.parquet") == 400
    assert (
        json.loads(run_command("lift", "log.parquet", "--json"))["overall"]["policy_units"] == 400
    )
    assert json.loads(run_command("backtest", "log.parquet", "--json"))["decisions"] == 400


@pytest.mark.parametrize("cents_per_unit", [1, 100])
def test_a_log_of_relative_prices_in_cents_is_supported(configure, tmp_path, cents_per_unit):
    configure('action = { min = 0.9, max = 1.1, step = 0.05, relative = true }\npolicy = "uniform"')
    rng = np.random.default_rng(0)
    references, multiples = rng.integers(199, 999, 600), rng.integers(18, 23, 600) / 20
    prices = {"reference": references, "action": (references * multiples).round()}
    table = pl.DataFrame({name: cents / cents_per_unit for name, cents in prices.items()})
    table = table.with_columns(time=START + pl.int_range(600), reward=1, propensity=0.2)
    table.write_csv(tmp_path / "log.csv")
    [candidate] = json.loads(run_command("backtest", "log.csv", "--json"))["candidates"]
    for estimate in candidate["estimates"].values():
        assert estimate["unsupported"] == pytest.approx(0, abs=1e-9)
