from html.parser import HTMLParser

import pytest

from banditstream.report import Line, Page, Plot, Section, Table, format_number
from banditstream_schemas import UserError


class ParsedPage(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(page.render_html())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data.strip())


def build_page(text):
    line = Line(text, [0, 1], [1, 2], [0, 1], [2, 3])
    plot = Plot(text, text, text, [line], categories=[text, "other"])
    return Page(text, [Section(text, [text, Table(text, [text], [[text]]), plot])], text)


@pytest.mark.parametrize("text", ["<script>x</script>", r"$5 or $\frac", "_hidden", "東京 & co"])
def test_user_text_is_escaped(text):
    parsed = ParsedPage(build_page(text))
    assert "script" not in parsed.tags
    assert parsed.texts.count(text) == 13


def test_a_page_needs_no_other_file():
    plots = [
        Plot("", "", "", [Line("a", [1, 1e9], [1, 2])], **{k: True}) for k in ("dates", "log_x")
    ]
    parsed = ParsedPage(Page("", [Section("", plots)]))
    assert "svg" in parsed.tags
    assert all(link.startswith("#") for link in parsed.links)
    assert "1980" in parsed.texts
    assert not any("mathdefault" in text for text in parsed.texts)


def test_terminal_output_escapes_markup_and_control_characters(capsys):
    build_page("[red]x\x1b[2J").sections[0].print()
    output = capsys.readouterr().out
    assert r"[red]x\x1b[2J" in output
    assert "\x1b" not in output


def test_long_labels_stay_distinct():
    labels = [
        f"/srv/shop/configurations/2026/{name}/banditstream.toml" for name in ("wide", "narrow")
    ]
    labels += [f"{'x' * 40}{digit}" for digit in "12"]
    plot = Plot("", "", "", [Line(label, [0], [0]) for label in labels])
    truncated_labels = [
        text for text in ParsedPage(Page("", [Section("", [plot])])).texts if "…" in text
    ]
    assert len(set(truncated_labels)) == 4
    assert max(map(len, truncated_labels)) <= 33


def test_code_spans_are_marked_and_escaped():
    parsed = ParsedPage(Page("", [Section("", ["Set `<b>x</b>`, not ` alone"])]))
    assert "code" in parsed.tags and "b" not in parsed.tags
    assert {"<b>x</b>", ", not ` alone"} <= set(parsed.texts)


def test_numbers_are_formatted():
    values = [None, float("nan"), 0.0045312, 12345.6, 7, -2.5]
    assert list(map(format_number, values)) == ["-", "-", "0.004531", "12,346", "7", "-2.5"]


def test_a_missing_directory_is_reported(tmp_path):
    with pytest.raises(UserError, match=r"cannot write .*absent"):
        Page("", []).write(tmp_path / "absent" / "report.html")
