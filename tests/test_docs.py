"""The examples, commands and links in README.md and docs/."""

import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from service import wait_until

from banditstream import Config, Engine
from banditstream.commands import main
from banditstream_schemas import Bandit, Kafka

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def find_code_blocks(page, *languages):
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, text) for language, text in blocks if language in languages]


def parse_commands(script):
    lines = (shlex.split(line, comments=True) for line in script.replace("\\\n", "").splitlines())
    return [words[1:] for words in lines if words[:1] == ["banditstream"]]


def run_python(code, directory):
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=directory, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


@for_each_page
def test_commands_and_their_options_exist(page):
    for _, script in find_code_blocks(page, "sh"):
        for name, *words in parse_commands(script):
            known_flags = {
                flag
                for option in main.get_command(None, name).params
                for flag in (*option.opts, *option.secondary_opts)
            }
            assert {word for word in words if word.startswith("--")} <= known_flags


@for_each_page
def test_whole_configurations_are_valid(page):
    for _, text in find_code_blocks(page, "toml"):
        document = tomllib.loads(text)
        if "reward_window" in text:
            Engine(Config.from_dict(document))


@for_each_page
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        linked_path = page.parent / target if target else page
        assert linked_path.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked_path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
            ]


def test_every_key_is_documented():
    page = (ROOT / "docs" / "configuration.md").read_text()
    assert [
        key
        for key in (*Bandit.__struct_fields__, *Kafka.__struct_fields__)
        if f"`{key}`" not in page
    ] == []


def test_the_recipes_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for language, text in find_code_blocks(ROOT / "docs" / "recipes.md", "toml", "python"):
        if language == "toml":
            Path("banditstream.toml").write_text(text)
        else:
            exec(text, {})


def test_the_python_examples_run(service):
    (_, settings), *_ = find_code_blocks(ROOT / "docs" / "configuration.md", "toml")
    deployment = service(settings[settings.index("[bandits") :]).start()
    for name in ("README.md", "docs/python.md", "docs/engine.md", "docs/local-client.md"):
        for _, code in find_code_blocks(ROOT / name, "python"):
            run_python(code, deployment.directory)
    wait_until(lambda: sum(row.pending for row in deployment.get_status().partitions))


def test_the_steps_of_getting_started_give_their_documented_results(service):
    steps = find_code_blocks(ROOT / "docs" / "getting-started.md", "sh", "toml", "csv", "python")
    (_, settings), (_, candidate) = (step for step in steps if step[0] == "toml")
    deployment, output = service(settings[settings.index("[bandits") :]), {}
    (deployment.directory / "sale.toml").write_text(candidate)
    for language, text in steps:
        if language == "csv":
            (deployment.directory / "sales.csv").write_text(text)
        elif language == "python":
            run_python(text, deployment.directory)
        for words in parse_commands(text) if language == "sh" else ():
            if words == ["run"]:
                deployment.start()
            elif words != ["init"]:
                if words == ["status"]:
                    deployment.read("outcomes", min_count=1005)
                output[words[0]] = deployment.run(*words).stdout
    assert "Best action" in output["inspect"]
    assert "The policy is better than the baseline." in output["lift"]
    assert "sale.toml: worse than the log." in output["backtest"]
