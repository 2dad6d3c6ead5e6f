"""The manual's links work and its examples run. One that cannot has a title after `python`."""

import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FENCED = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
BLOCK = re.compile(r"^( *)```python *\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def examples(text):
    """Each block's code, on the lines that it has in the page, so that tracebacks point there."""
    return [
        "\n" * text.count("\n", 0, match.start(2)) + textwrap.dedent(match[2])
        for match in BLOCK.finditer(text)
    ]


def pages_with_examples():
    for page in PAGES:
        if code := "".join(examples(page.read_text(encoding="utf-8"))):
            marks = [pytest.mark.model] if "from_pretrained" in code else []
            yield pytest.param(page, id=page.name, marks=marks)


def test_plain_blocks_are_found_and_titled_ones_are_not():
    text = '```python\na\n```\n```python title="x"\nb\n```\n- item\n  ```python\n  c\n  ```\n'
    assert examples(text) == ["\na\n", "\n" * 8 + "c\n"]


@pytest.mark.parametrize("page", list(pages_with_examples()))
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for code in examples(page.read_text(encoding="utf-8")):
        exec(compile(code, str(page), "exec"), namespace)


def anchors(page):
    """As GitHub makes them from the headings."""
    prose = FENCED.sub("", page.read_text(encoding="utf-8"))
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_within_the_manual_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        prose = FENCED.sub("", page.read_text(encoding="utf-8"))
        for path, anchor in re.findall(r"\]\(([^)#: ]*)(?:#([^)]*))?\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
