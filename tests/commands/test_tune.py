import tomllib

from click.testing import CliRunner
from logs import generate_arm_log

from banditstream.commands import main
from banditstream_schemas.values import Duration

CONFIG = '[bandits.b]\narms = "open"\nreward_type = "binary"\nreward_window = "1m"'


def test_tune_prints_lines_for_the_configuration(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "banditstream.toml").write_text(CONFIG)
    outcomes = generate_arm_log(0, 400, lambda n: (0.05, 0.95) if n // 100 % 2 else (0.95, 0.05))
    rows = [f"{o.time},{o.action},{o.reward}\n" for o in outcomes]
    (tmp_path / "log.csv").write_text("".join(["time,action,reward\n", *rows]))
    output = CliRunner().invoke(main, ["tune", "log.csv"]).stdout
    settings = tomllib.loads(output.partition("Put in the configuration:")[2])
    assert Duration.parse(settings["bandits"]["b"]["half_life"]) <= Duration.parse("1h")
