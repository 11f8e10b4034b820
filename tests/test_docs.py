"""Runs the Python in the manual, a page at a time, and follows its links."""

import re

import pytest

from tests.helpers import ROOT, code_blocks

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
NEEDS_RAY = {page: any(needs_ray for needs_ray, _ in code_blocks(page)) for page in PAGES if code_blocks(page)}


def run(page):
    namespace = {"__name__": "manual"}
    for _, code in code_blocks(page):
        exec(compile(code, page, "exec"), namespace)


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page, needs_ray in NEEDS_RAY.items() if not needs_ray])
def test_code(page, empty_folder):
    run(page)


@pytest.mark.parametrize("page", [page for page, needs_ray in NEEDS_RAY.items() if needs_ray])
@pytest.mark.slow
def test_code_that_needs_ray(page, cluster, empty_folder):
    run(page)


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", (ROOT / page).read_text(), flags=re.DOTALL)
    links = [link for link in re.findall(r"\]\(([^)]+)", prose) if "://" not in link]
    assert [link for link in links if not leads_somewhere(ROOT / page, link)] == []


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in (ROOT / "README.md").read_text()] == []
