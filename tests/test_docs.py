"""The README and the manual are run, and their links lead somewhere."""

import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    """Each block that runs, padded so that a traceback gives its line in the page, with the output that follows it."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(
        r"(<!-- not run: [^\n]+ -->\n+)?```python\n(.*?)```(?:\n+```output\n(.*?)```)?", text, re.DOTALL
    )
    return [("\n" * text.count("\n", 0, match.start(2)) + match[2], match[3]) for match in found if not match[1]]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_code_on_a_page_runs_and_prints_what_is_shown(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    script = types.ModuleType("page")  # a real module, so that dataclasses and pickle can find its classes
    monkeypatch.setitem(sys.modules, "page", script)
    for code, shown in blocks(page):
        exec(compile(code, str(page), "exec"), vars(script))
        printed = capsys.readouterr().out
        assert shown is None or printed.rstrip() == shown.rstrip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_pictures_exist(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
