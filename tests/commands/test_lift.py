import json

import pytest
from click.testing import CliRunner
from logs import START, build_bandit, build_outcome

from banditstream.commands import main
from banditstream.files.export import write_log

CONFIG = (
    '[bandits.b]\narms = ["a"]\nlevels = ["region"]\nreward_type = "count"\nreward_window = "1m"'
)


def test_lift_from_an_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "banditstream.toml").write_text(CONFIG)
    groups = [("policy", 5.0), ("holdout", 4.0)] * 600
    outcomes = [
        build_outcome(
            n, "a", units + n % 3, source=source, holdout=0.5, context={"region": "<süd>"}
        )
        for n, (source, units) in enumerate(groups)
    ]
    write_log(tmp_path / "log.parquet", build_bandit(arms=["a"], levels=["region"]), [outcomes])

    def run_lift(*arguments):
        return CliRunner().invoke(main, ["lift", "log.parquet", *arguments]).output

    assert "The policy is better than the baseline" in run_lift("--html", "lift.html")
    assert "from 2026-09-21 14:13 UTC to 2026-09-21 14:33 UTC" in run_lift()
    assert "&lt;süd&gt;" in (tmp_path / "lift.html").read_text("utf-8")
    ascii_result = CliRunner(charset="ascii").invoke(main, ["lift", "log.parquet"])
    assert "<s\\xfcd>" in ascii_result.stdout
    later_report = json.loads(run_lift("--json", "--from", f"{START + 600}"))
    assert later_report["overall"]["total"]["mean"] == pytest.approx(300)
    (tmp_path / "sales.csv").write_text("time,action,reward\n")
    assert "sales.csv was not written by `export`" in run_lift("sales.csv")
