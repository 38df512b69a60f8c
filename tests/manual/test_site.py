"""The built manual, opened from disk in a browser with no network."""

import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from pages import ROOT
from playwright.sync_api import expect

pytestmark = pytest.mark.full

OVERFLOWING = """[...document.querySelectorAll("article :is(pre, code, .highlight-ipynb, .md-typeset__scrollwrap)")]
    .filter((part) => part.scrollWidth > part.clientWidth + 1).map((part) => part.textContent.slice(0, 60))"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--quiet", "--site-dir", folder]
    subprocess.run(command, cwd=ROOT, check=True)
    return folder


@pytest.fixture
def page(browser):
    page = browser.new_page(offline=True, viewport={"width": 1280, "height": 900})
    failed = []
    page.on("requestfailed", lambda request: failed.append((request.url, request.failure)))
    yield page
    page.close()
    # Leaving a page aborts what it was still loading.
    assert [url for url, failure in failed if "ABORTED" not in failure] == []


def test_every_link_leads_to_a_page_and_all_code_fits(site, page):
    links = set()
    anchors = {}
    for file in sorted(set(site.rglob("*.html")) - {site / "404.html"}):
        page.goto(file.as_uri())
        links.update(page.evaluate("[...document.links].map((link) => link.href)"))
        anchors[file] = page.evaluate("[...document.querySelectorAll('[id]')].map((part) => part.id)")
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth)"), file
        assert page.evaluate(OVERFLOWING) == [], file
    ours = [urlsplit(link) for link in links if link.startswith("file:")]
    assert len(ours) > 200
    for link in ours:
        file = Path(unquote(link.path))
        assert file in anchors, link.geturl()
        assert unquote(link.fragment) in ("", *anchors[file]), link.geturl()


def test_a_lesson_unfolds_its_solution_and_leads_to_the_next(site, page):
    page.goto((site / "notebooks/1-what-a-probe-is.html").as_uri())
    solution = page.locator("article details").first
    expect(solution.locator("pre")).to_be_hidden()
    solution.locator("summary").click()
    expect(solution.locator("pre")).to_contain_text("auc_at_2")
    page.locator("article").get_by_role("link", name="2. One prompt").click()
    expect(page.locator("h1")).to_contain_text("2. One prompt")


def test_search_works_from_disk(site, page):
    page.goto((site / "index.html").as_uri())
    page.locator(".md-search__input").press_sequentially("load_example")
    expect(page.locator(".md-search-result__link[href*='anchorlens.load_example']")).to_have_count(
        1, timeout=30_000
    )
