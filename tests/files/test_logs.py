import polars as pl
import pytest
from logs import START, build_bandit, build_outcome
from msgspec.structs import replace

from banditstream.files import export
from banditstream.files.column_mapping import ColumnMapping
from banditstream.files.events import BadRows
from banditstream.files.export import write_log
from banditstream.files.log_blocks import convert_outcomes, convert_rows
from banditstream.files.outcomes import build_outcomes, read_log_rows
from banditstream_schemas import UserError

BANDIT = build_bandit(
    levels=["unit", "store"],
    action={"min": 1, "max": 20, "step": 1},
    features={"value": {"min": 0, "max": 1}},
    payoff="margin",
)


def read_outcomes(path, bad_rows=None):
    blocks = read_log_rows([path], ColumnMapping(), "b", BANDIT, bad_rows or BadRows(print))
    return [outcome for rows in blocks for outcome in build_outcomes("b", BANDIT, rows)]


def test_an_export_round_trips(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "BLOCK_ROWS", 2)
    request = {"features": {"value": 0.5}, "cost": 4.0, "context": {"unit": "007"}}
    written = [
        build_outcome(
            0.25, 9.0, 1.0, 0.3, payoff=4.0, applied_action=8.0, allowed=[8.0, 9.0], **request
        ),
        build_outcome(1, 9.0, 0.0, source="holdout", holdout=0.1, unit="NA", max=12.0, **request),
        build_outcome(2, 9.0, None, status="withdrawn", **request),
        build_outcome(
            3, 9.0, 1.0, None, status="observed", source=None, payoff=None, features={"value": 1.0}
        ),
    ]
    path = tmp_path / "log.parquet"
    assert write_log(path, BANDIT, [written[:2], written[2:]]) == 4
    assert read_outcomes(path) == [replace(o, decision_id=None, config_version="") for o in written]
    assert list(tmp_path.iterdir()) == [path]


def test_an_export_keeps_tags_and_the_levels_of_earlier_configurations(tmp_path):
    old = build_outcome(0, 9.0, 1.0, context={"city": "x"}, tags={"a": [1]})
    write_log(tmp_path / "log.parquet", BANDIT, [[old]])
    assert pl.read_parquet(tmp_path / "log.parquet")["context.city", "tags"].row(0) == (
        "x",
        '{"a":[1]}',
    )


def test_an_export_is_detected_after_a_spreadsheet_has_saved_it(tmp_path):
    held_out = build_outcome(0, 9.0, 1.0, source="holdout", cost=4.0, features={"value": 0.5})
    write_log(tmp_path / "log.parquet", BANDIT, [[held_out]])
    table = pl.read_parquet(tmp_path / "log.parquet").drop("allowed")
    table.rename(lambda name: name.replace("_", " ").title()).write_csv(tmp_path / "log.csv")
    assert [outcome.source for outcome in read_outcomes(tmp_path / "log.csv")] == ["holdout"]


def test_a_failed_export_leaves_the_old_file(tmp_path):
    def generate_then_fail():
        yield [build_outcome(0, 9.0, 1.0)]
        raise UserError("the broker went away")

    path = tmp_path / "log.parquet"
    path.write_text("old")
    with pytest.raises(UserError):
        write_log(path, BANDIT, generate_then_fail())
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_another_systems_log_is_read_without_its_invalid_rows(tmp_path):
    path, messages = tmp_path / "log.csv", []
    path.write_text(
        "time,unit,store,value,action,reward,cost,propensity,allowed,status,source\n"
        f"{START},kg,s,0.5,9,yes,4,0.5,8|9,paid,google\n"
        f"{START},kg,s,0.5,9,1,4,50,,paid,google\n"
        f"{START},kg,s,0.5,9,1,4,0,,paid,google\n"
    )
    (outcome,) = read_outcomes(path, BadRows(messages.append, skip=True))
    assert (outcome.payoff, outcome.closed_at, outcome.allowed) == (5, START + 60, [8, 9])
    assert (outcome.status, outcome.source, outcome.unit) == ("rewarded", "policy", None)
    assert "line 3: `propensity` is a probability" in messages[0]
    assert "line 4: `propensity` holds '0'" in messages[1]


def test_rows_and_their_outcomes_give_the_same_log_block(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text(
        "time,unit,store,value,action,applied_action,reward,cost,propensity,allowed,max\n"
        + f"{START},kg,s,0.5,9,,1,4,0.5,8|9,\n" * 2
        + f"{START},kg,s,0.5,9,8,1,4,0.5,7|8|9,\n"
        + f"{START},,,0.25,7,,0,5,,,12\n"
    )
    (rows,) = read_log_rows([path], ColumnMapping(), "b", BANDIT, BadRows(print))
    block = convert_rows("b", BANDIT, rows)
    expected = convert_outcomes(BANDIT, read_outcomes(path))
    assert block.drop("source").equals(expected.select(block.columns).drop("source"))
    assert block["payoff"].to_list() == [5, 5, 4, 0]
    assert block["request"].n_unique() == 3
