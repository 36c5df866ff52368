"""The snippet that opens each page runs as pasted, and prints what the page says. CMake tests the C++ page's."""

import re
from pathlib import Path

import pytest
from test_programs import output_of

ROOT = Path(__file__).parents[2]
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_first_snippet_runs_as_pasted(page):
    code, printed = re.search(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", page.read_text(), re.DOTALL).groups("")
    assert output_of("-c", code, PYTHONIOENCODING="utf-8") == printed


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w-]", "", x.lower().replace(" ", "-")) for x in headings], (
                anchor
            )
