import json

import numpy as np
import pytest
from click.testing import CliRunner
from service import ONE_ARM

from banditstream.commands import main
from banditstream.files.rejections import match_ids
from banditstream.kafka.topics import TopicAdmin

CHEESE = """
[bandits.cheese]
levels = ["market", "chain"]
action = { min = 1, max = 5 }
reward_type = "positive"
missing_reward = "skip"
reward_window = "7d"
"""
MAPPING = "--column market,chain=RETAILER --column action=PRICE --column reward=VOLUME"
HEADER = "RETAILER,PRICE,VOLUME\n"
OPTIONS = [*MAPPING.split(), "--set", "time=2020-01-01"]


@pytest.fixture
def run_dry_import(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "banditstream.toml").write_text(CHEESE)
    return lambda *arguments: CliRunner().invoke(
        main, ["import", "--dry-run", *map(str, arguments)]
    )


def test_the_cheese_data_loads_unmodified(run_dry_import, shared_data):
    report = json.loads(run_dry_import(shared_data / "cheese.csv", *OPTIONS, "--json").stdout)
    assert (report["rows"], report["bad_rows"], report["sent"]) == (5555, 0, False)
    assert report["evidence"] < 1


def test_an_import_needs_a_time(run_dry_import, tmp_path):
    (tmp_path / "a.csv").write_text(HEADER + "A - B,2,10\n")
    result = run_dry_import("a.csv", *MAPPING.split())
    assert result.exit_code == 1
    assert "--set time=VALUE" in result.stderr
    assert "--column action=COLUMN --column reward=COLUMN" in run_dry_import("a.csv").stderr
    assert "Little is left" in run_dry_import("a.csv", *OPTIONS).stdout


def test_actions_outside_the_range_are_counted(run_dry_import, tmp_path):
    (tmp_path / "a.csv").write_text(HEADER + "A - B,1,10\nA - B,5,10\nA - B,299,10\n")
    assert (
        "1 to 5, teach little or nothing: 1 of the 3 rows"
        in run_dry_import("a.csv", *OPTIONS).stdout
    )


def test_each_row_is_learned_once_and_a_bad_file_sends_nothing(service):
    deployment = service(CHEESE + 'half_life = "never"', partitions=2)
    TopicAdmin(deployment.config.kafka).create_topics(deployment.config)
    rows = HEADER + "A - B,2,10\n" * 3 + "A - C,3,5\n"
    files = {"bad": rows + "X - Y,2,10\nX - Y,2,-1\n", "first": rows, "later": rows + "A - B,2,10"}
    for name, text in files.items():
        (deployment.directory / f"{name}.csv").write_text(text)

    rejected = deployment.run("import", "bad.csv", *OPTIONS, check=False)
    assert rejected.returncode == 1
    assert "bad.csv, line 7: `reward` must be above 0" in rejected.stderr
    assert "No worker is running" in deployment.run("import", "first.csv", *OPTIONS).stderr
    deployment.start()
    assert json.loads(deployment.run("import", "later.csv", *OPTIONS, "--json").stdout)["learned"]
    chains = [outcome.context["chain"] for outcome in deployment.read("outcomes")]
    assert sorted(chains) == ["B", "B", "B", "B", "C"]

    def run_command(*arguments):
        return (
            CliRunner()
            .invoke(main, [*arguments, "-c", deployment.directory / "banditstream.toml"])
            .output
        )

    assert "spelt right" not in run_command("pause", "cheese", "A")
    assert "spelt right" in run_command("pause", "cheese", "a")
    assert "check its spelling" in run_command("inspect", "cheese", "a")


def test_rows_that_the_workers_reject_fail_the_import(service):
    deployment = service(ONE_ARM, partitions=2).start()
    assert "starting; the first start compiles" in deployment.read_log("a").splitlines()[0]
    deployment.configure(ONE_ARM + CHEESE)
    (path := deployment.directory / "a.csv").write_text(HEADER + "A - B,2,10\n" * 2 + "C - D,3,5")
    arguments = "import", path, "--bandit", "cheese", *OPTIONS
    for _ in range(2):  # The second run must not count the rejections of the first.
        output = deployment.invoke(*arguments, exit_code=1)
        assert "rejected 3 of the 3 rows (the first: unknown bandit `cheese`" in output
        assert "Imported" not in output
    deployment.stop("a")
    deployment.start()
    assert "Imported 3 rows" in deployment.invoke(*arguments)
    assert len(deployment.read("outcomes", min_count=3)) == 3


def test_only_the_ids_of_imported_rows_match():
    digests = np.array([0, 5, 2**64 - 2], np.uint64)
    imported_ids = ["0-0", "5-3", f"{2**64 - 2}-0"]
    other_ids = [None, "order-77", "5", "4-0", f"{2**64 - 1}-0", f"{2**64}-0"]
    assert match_ids(imported_ids, digests).all()
    assert not match_ids(other_ids, digests).any()
    assert match_ids([], digests).size == 0
