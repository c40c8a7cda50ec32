import gzip
from datetime import UTC, date, datetime

import polars as pl
import pytest

from banditstream.files import tables
from banditstream.files.column_mapping import ColumnMapping, Field
from banditstream.files.rows import Rows
from banditstream_schemas import UserError

FIELDS = {
    "time": Field("time", required=True),
    "context.store": Field("text", required=True),
    "action": Field("number", required=True),
}
PLAIN_CSV = "time,store,action\n2026-11-01,007,9.5\n2026-11-13,NA,1250.25\n"
NOVEMBER = datetime(2026, 11, 1, tzinfo=UTC).timestamp()
ROWS = [(NOVEMBER, "007", 9.5), (NOVEMBER + 12 * 86_400, "NA", 1250.25)]


@pytest.fixture
def read_rows(tmp_path):
    def read_rows(content, name="a [1].csv", **mapping):
        path = tmp_path / name
        if isinstance(content, pl.DataFrame):
            content.write_parquet(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return pl.concat(Rows(path, ColumnMapping(**mapping), FIELDS))

    return read_rows


def get_values(rows):
    assert rows["problem"].to_list() == [None] * rows.height
    return rows.select(*FIELDS).rows()


@pytest.mark.parametrize(
    "text",
    [
        PLAIN_CSV,
        "\ufeff" + PLAIN_CSV.replace("\n", "\r\n"),
        PLAIN_CSV.replace("\n", "\r"),
        PLAIN_CSV.replace(",", "\t"),
        PLAIN_CSV.replace(",", ";").replace(".", ","),
        PLAIN_CSV.replace(",", ";").replace(".", ",").replace("1250", "1.250"),
        PLAIN_CSV.replace("1250.25", '"1,250.25"'),
        PLAIN_CSV.replace("9.5", "$9.50").replace("1250.25", '"$1,250.25"'),
        PLAIN_CSV.replace(",", ";").replace("9.5", "9,50 €").replace("1250.25", "1.250,25\xa0€"),
        PLAIN_CSV.replace(",", " , ").replace("\n", ",\n"),
        PLAIN_CSV.replace("\n", "\n\n,,\n  \n"),
        "Sales by store, 2026\n\n" + PLAIN_CSV.replace("time,store,action", "Time,STORE ,Action"),
    ],
)
def test_csv_dialects(read_rows, text):
    assert get_values(read_rows(text)) == ROWS


def test_a_file_has_one_currency(read_rows):
    amounts = ["-$2", "$ -3", "4", "€5", "$", "6$7"]
    rows = read_rows(
        "\n".join(["action", *amounts]), constants={"time": "2026-11-01", "store": "a"}
    )
    assert rows["action"].to_list() == [-2, -3, 4, None, None, None]
    assert "'€5', which is not a finite number, plain or in $" in rows["problem"][3]


def test_letters_for_yes_and_no_are_read_as_numbers(read_rows):
    rows = read_rows("action\nY\nN\nt\nf", constants={"time": "2026-11-01", "store": "a"})
    assert rows["action"].to_list() == [1, 0, 1, 0]


def test_spaces_in_a_header_stand_for_underscores(read_rows):
    assert (
        get_values(
            read_rows(PLAIN_CSV.replace("action", "List price"), columns={"action": "list_price"})
        )
        == ROWS
    )


def test_gzip_and_utf_16(read_rows):
    assert get_values(read_rows(gzip.compress(PLAIN_CSV.encode()), "a.csv.gz")) == ROWS
    assert get_values(read_rows(PLAIN_CSV.encode("utf-16"), encoding="utf-16")) == ROWS


def test_typed_parquet_columns(read_rows):
    typed = {
        "time": [date(2026, 11, 1)],
        "store": [17.0],
        "action": pl.Series([9.99], dtype=pl.Float32),
    }
    assert get_values(read_rows(pl.DataFrame(typed))) == [(NOVEMBER, "17", 9.99)]
    assert get_values(read_rows(pl.read_csv(PLAIN_CSV.encode(), infer_schema=False))) == ROWS


@pytest.mark.parametrize(
    "time_text",
    [
        "2026-11-13 14:30:00",
        "2026-11-13T14:30:00.000Z",
        "2026-11-13T20:00:00+05:30",
        "2026-11-13 09:30 -0500",
        "2026/11/13 14:30",
        "13/11/2026 14:30",
        "11/13/26 2:30 PM",
        "13.11.2026 14:30:00",
        "13 Nov 2026 14:30",
        "13-Nov-26 14:30",
        "November 13, 2026 2:30pm",
        "1794580200",
    ],
)
def test_time_formats(read_rows, time_text):
    rows = read_rows(f'time,store,action\n"{time_text}",a,1\n')
    assert get_values(rows)[0][0] == datetime(2026, 11, 13, 14, 30, tzinfo=UTC).timestamp()


def test_a_zone_applies_only_to_times_without_one(read_rows):
    text = "time,store,action\n20261101,a,1\n2026-11-01 00:00Z,a,1\n"
    assert read_rows(text, time_zone="Europe/Paris")["time"].to_list() == [
        NOVEMBER - 3600,
        NOVEMBER,
    ]


@pytest.mark.parametrize(
    ("row", "message", "option", "expected"),
    [
        ("01/11/2026;a;1", "day or the month", {"time_format": "%d/%m/%Y"}, 1),
        ("2026-11-01;a;1.250", "decimals or thousands", {"decimal": ","}, 1250),
        ("2026-11-01;a;1,250", "decimals or thousands", {"decimal": ","}, 1.25),
    ],
)
def test_an_ambiguous_format_needs_an_option(read_rows, row, message, option, expected):
    text = f"time;store;action\n{row}\n"
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        read_rows(text)
    assert get_values(read_rows(text, **option)) == [(NOVEMBER, "a", expected)]


def test_a_later_block_determines_the_format_of_earlier_ones(read_rows, monkeypatch):
    monkeypatch.setattr(tables, "_BLOCK_CHARACTER_COUNT", 40)
    rows = read_rows("time;store;action\n" + "11/01/2026;a;1.250\n" * 9 + "11/13/2026;a;9,5\n")
    assert get_values(rows)[0] == (NOVEMBER, "a", 1250)


@pytest.mark.parametrize("block_size", [10, 1000])
def test_bad_rows_have_line_numbers(read_rows, monkeypatch, block_size):
    monkeypatch.setattr(tables, "_BLOCK_CHARACTER_COUNT", block_size)
    rows = read_rows(
        "Title\ntime,store,action\n"
        '2026-11-01,"two\nlines",1.5\n\n'
        "2026-11-01,a,NaN\n"
        "2026-11-01,a,9,5\n"
        "2026-11-01,a\n"
        "46327,a,1\n"
        "1794580200000,a,1\n"
        "2026-02-30,a,1\n"
        '2026-11-01,a,"1,5"\n'
    )
    problems = dict(rows.select("line", "problem").rows())
    assert problems.pop(3) is None
    causes = ["'NaN'", "more cells", "is empty", "'46327'", "'1794580200000'", "-30'", "'1,5'"]
    assert list(problems) == list(range(6, 13))
    assert all(cause in problem for cause, problem in zip(causes, problems.values(), strict=True))


def test_a_row_of_totals_is_rejected(read_rows):
    rows = read_rows(
        "store,note,action\nTotal,,1\nb,,2\nTotal,,3\n", constants={"time": "2026-11-01"}
    )
    assert rows["problem"].to_list() == [None, None, "a row of totals"]


def test_one_column_can_hold_two_fields(read_rows):
    columns = {"store, action": "both"}
    rows = read_rows("time,Both\n2026-11-01,007 - 9.5\n2026-11-01,x\n", columns=columns)
    assert get_values(rows[:1]) == ROWS[:1]
    assert "does not split into 2 parts" in rows["problem"][1]


@pytest.mark.parametrize(
    ("content", "mapping", "message"),
    [
        ("", {}, "is empty"),
        (b"time,store,action\n2026-11-01,Caf\xe9,1\n", {}, "--encoding"),
        (b"PK\3\4", {}, "workbook"),
        (b"PAR1 cut short", {}, "cannot read"),
        (PLAIN_CSV, {"encoding": "nonesuch"}, "unknown encoding"),
        (PLAIN_CSV + '2026-11-01,12" pizza,1\n' + PLAIN_CSV, {}, "line 4: a stray quote"),
        (PLAIN_CSV.replace("action", "price"), {}, "--column action=COLUMN.*'price'"),
        ("day,store,price\n", {}, "no column holds `time`, `action`"),
        (PLAIN_CSV.replace("action", "action,action"), {}, "2 columns are called"),
        (PLAIN_CSV, {"columns": {"stor": "store"}}, "nearest known is `store`"),
        (PLAIN_CSV, {"columns": {"store": "shop"}}, "no column `shop`"),
        (PLAIN_CSV, {"constants": {"time": "now"}}, "write a fixed time"),
        (PLAIN_CSV, {"constants": {"action": "cheap"}}, "not a finite number"),
    ],
)
def test_an_unreadable_file_reports_the_cause(read_rows, content, mapping, message):
    with pytest.raises(UserError, match=message):
        read_rows(content, **mapping)
