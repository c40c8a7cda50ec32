"""Crossed hierarchies and the tried interval in the commands and the Engine, with no broker."""

import json
from types import SimpleNamespace
from unittest.mock import MagicMock

import polars as pl
import pytest
from click.testing import CliRunner
from logs import START, build_outcome

from banditstream import Config, Engine, InvalidEvent
from banditstream.commands import main
from banditstream.engine.learner import Learner
from banditstream.files.column_mapping import ColumnMapping
from banditstream.files.events import BadRows
from banditstream.files.export import write_log
from banditstream.files.observations import History
from banditstream.kafka.queries import Query, deserialize_query
from banditstream_agents.query_handler import handle_query
from banditstream_schemas import Prior
from banditstream_schemas.codec import Codec
from banditstream_schemas.inspection import CredibleInterval, Inspection
from banditstream_schemas.keys import hash_key
from banditstream_schemas.versioned import serialize

LEVELS = 'levels = ["region", "store"]\n'
CROSSED = 'crossed = [["category", "brand"]]\n'
SHELF = f"""
[bandits.b]
{LEVELS}{CROSSED}
action = {{ min = 1, max = 4, step = 1 }}
reward_type = "count"
reward_window = "1m"
"""
CONTEXT = {"region": "east", "store": "s1", "category": "juice", "brand": "acme"}


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "banditstream.toml").write_text(SHELF)
    return lambda *arguments: CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.fixture
def inspect_mock(monkeypatch):
    """Replaces `Inspector.inspect`. Its best action, 4, is outside the tried interval."""
    interval = CredibleInterval(*[[1.0, 2.0, 3.0, 4.0]] * 3)
    inspector = MagicMock()
    inspect = inspector.return_value.__enter__.return_value.inspect
    inspect.return_value = Inspection(
        actions=[1.0, 2.0, 3.0, 4.0],
        reward=interval,
        payoff=interval,
        probability_best=[0.1, 0.2, 0.3, 0.4],
        best_action=4.0,
        own_evidence=5.0,
        borrowed_evidence=0.0,
        prior=Prior(),
        noise=None,
        tried=(2.0, 3 - 1e-12),
    )
    monkeypatch.setattr("banditstream.kafka.queries.Inspector", inspector)
    return inspect


@pytest.fixture
def export_path(run_command, tmp_path):
    """An export in which only the category `juice` has the crossed level `brand`."""
    contexts = [CONTEXT, {"region": "west", "category": "milk"}]
    outcomes = [
        build_outcome(
            60 * index,
            1.0 + index % 4,
            float(index % 3),
            0.25,
            context=contexts[index % 2],
            source="holdout" if index % 5 == 0 else "policy",
            holdout=0.2,
        )
        for index in range(200)
    ]
    write_log(tmp_path / "log.parquet", Config.from_file().bandit("b"), [outcomes])
    return "log.parquet"


@pytest.fixture
def learned_contexts(monkeypatch):
    """Collects the `path` and `crossed` of every sample that any Learner learns."""
    contexts, learn = set(), Learner.learn

    def record_and_learn(learner, samples, now):
        contexts.update((sample.path, sample.crossed) for sample in samples)
        learn(learner, samples, now)

    monkeypatch.setattr(Learner, "learn", record_and_learn)
    return contexts


@pytest.mark.parametrize(
    ("arguments", "path", "crossed_path"),
    [
        ("", (), ()),
        ("east s1 juice", ("east", "s1"), ("juice",)),
        ("east brand=acme category=juice", ("east",), ("juice", "acme")),
        ("category=juice east", ("east",), ("juice",)),
        ("store=s1 a=b", ("a=b", "s1"), ()),
    ],
)
def test_inspect_takes_positional_names_and_pairs(
    run_command, inspect_mock, arguments, path, crossed_path
):
    report = json.loads(run_command("inspect", "b", *arguments.split(), "--json").stdout)
    inspect_mock.assert_called_once_with("b", path, {}, None, (crossed_path,))
    assert (report["context"], report["crossed"]) == (list(path), [list(crossed_path)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("inspect b brand=acme", "lacks `category`"),
        ("inspect b category=a category=b", "`category` is given twice"),
        ("inspect b 1 2 3 4 5", "(region, store, category, brand)"),
        ("pause b east s1 juice", "`category` is a crossed level"),
        ("resume b brand=acme", "`brand` is a crossed level"),
        ("rebuild b --skip-context brnd=acme", "the nearest known is `brand`"),
    ],
)
def test_an_invalid_context_is_named(run_command, arguments, message):
    result = run_command(*arguments.split())
    assert result.exit_code == 1
    assert message in result.stderr


def test_inspect_states_the_unit_of_a_relative_range(run_command, inspect_mock, tmp_path):
    assert "multiples of the reference" not in run_command("inspect", "b").stdout
    (tmp_path / "banditstream.toml").write_text(SHELF.replace("step = 1", "relative = true"))
    assert "multiples of the reference" in run_command("inspect", "b").stdout


def test_inspect_marks_extrapolated_actions(run_command, inspect_mock):
    lines = run_command("inspect", "b", "east", "category=juice").stdout.splitlines()
    assert lines[0] == "b / east x juice"
    assert "The data covers actions from 2 to 3; * marks an extrapolation." in lines
    assert "Best action: 4 * (outside the data)" in lines
    assert [line.split()[0] for line in lines if "*" in line and "%" in line] == ["1", "4"]
    inspect_mock.return_value.tried = (1.0, 4.0)
    output = run_command("inspect", "b").stdout
    assert "The data covers actions from 1 to 4." in output
    assert "*" not in output


def test_the_engine_predicts_for_crossed_names_and_pauses_only_levels(run_command, monkeypatch):
    engine, predict = Engine.from_file(), MagicMock()
    monkeypatch.setattr(Learner, "predict", predict)
    engine.predict("b", CONTEXT, [2.0], now=5)
    predict.assert_called_once_with(("east", "s1"), [2.0], {}, 5, (("juice", "acme"),), [{}])
    with pytest.raises(InvalidEvent, match="`category` is a crossed level"):
        engine.pause("b", CONTEXT)


def test_a_worker_passes_the_crossed_fields_of_a_query_to_its_learner():
    learner = MagicMock(**{"inspect.return_value": 0, "list_crossed_contexts.return_value": []})
    state = SimpleNamespace(learners={"b": learner})
    for query in (
        Query(b"1", 10, "b", ("east",), crossed=(("juice",),)),
        Query(b"2", 10, "b", ("juice",), containing="ac", limit=7, hierarchy_index=0),
    ):
        handle_query(deserialize_query(serialize(query)), state, MagicMock(), 5)
    learner.inspect.assert_called_once_with(("east",), {}, None, 5, (("juice",),))
    learner.list_crossed_contexts.assert_called_once_with(0, ("juice",), "ac", 7)


def test_import_reads_crossed_columns_and_keys_by_levels_only(run_command, tmp_path):
    rows = ["time,action,reward,region,store,category,brand", "east,s1,juice,acme", "east,,juice,"]
    (tmp_path / "sales.csv").write_text(f"\n{START:.0f},2,7,".join(rows))
    history = History(Config.from_file(), "b", BadRows(print), START)
    history.read_files([tmp_path / "sales.csv"], ColumnMapping(), lambda _: None)
    ((record,),) = history.iterate_records(1)
    full, coarse = map(Codec().observation_columns(record.value).build_observation, (0, 1))
    assert (full.context, coarse.context) == (CONTEXT, {"region": "east", "category": "juice"})
    (records,) = history.iterate_records(2**16)
    keys = [b"b/east/s1", f"b/east/{coarse.id}".encode()]
    assert {record.partition for record in records} == {hash_key(key) % 2**16 for key in keys}


def test_an_export_has_a_column_for_every_crossed_level(run_command, tmp_path):
    write_log(
        tmp_path / "log.parquet", Config.from_file().bandit("b"), [[build_outcome(0, 1.0, 1.0)]]
    )
    assert pl.read_parquet("log.parquet")["context.brand"].to_list() == [None]


def test_a_backtest_gives_each_candidate_its_own_hierarchies(
    run_command, export_path, learned_contexts, tmp_path
):
    (tmp_path / "crossed.toml").write_text(SHELF)
    (tmp_path / "banditstream.toml").write_text(SHELF.replace(CROSSED, ""))
    assert (
        run_command(
            "backtest", export_path, "--candidate", "crossed.toml", "--learning=all"
        ).exit_code
        == 0
    )
    assert learned_contexts == {
        (("east", "s1"), ()),
        (("west",), ()),
        (("east", "s1"), (("juice", "acme"),)),
        (("west",), (("milk",),)),
    }


def test_tune_learns_from_crossed_names(run_command, export_path, learned_contexts):
    assert run_command("tune", export_path).exit_code == 0
    assert {crossed for _, crossed in learned_contexts} == {(("juice", "acme"),), (("milk",),)}


@pytest.mark.parametrize("command", ["backtest", "lift"])
def test_without_levels_reports_group_by_the_first_crossed_level(
    run_command, export_path, tmp_path, command
):
    (tmp_path / "banditstream.toml").write_text(SHELF.replace(LEVELS, ""))
    assert json.loads(run_command(command, export_path, "--json").stdout)["level"] == "category"


def test_rebuild_skips_by_a_crossed_level(run_command, monkeypatch):
    rebuild = MagicMock(return_value=(MagicMock(learned_count=1, excluded_count=1), 0.0))
    monkeypatch.setattr("banditstream.operations.rebuild.rebuild", rebuild)
    assert run_command("rebuild", "b", "--skip-context", "brand=acme").exit_code == 0
    should_exclude = rebuild.call_args.args[3]
    assert should_exclude(SimpleNamespace(time=0, context=CONTEXT))
    assert not should_exclude(SimpleNamespace(time=0, context=CONTEXT | {"brand": "other"}))
