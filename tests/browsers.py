"""Fixtures for the tests that need a browser. Each of those tests is marked `full`."""

import os
import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium. It ends with the module, because Playwright holds an event loop while it runs."""
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        if os.environ.get("CI"):
            pytest.fail("CI needs chromium on PATH for the browser tests.")
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=executable)
        yield chromium
        chromium.close()


@pytest.fixture
def open_page(browser):
    """`open_page(path, view)` gives a Playwright page, at `#view`. A console error or a request fails the test."""
    problems = []

    with ExitStack() as pages:

        def open_file(path, view="", **options):
            address = path.resolve().as_uri()
            page = browser.new_page(
                **{"offline": True, "viewport": {"width": 1280, "height": 900}, **options}
            )
            pages.callback(page.close)
            page.on("console", lambda message: message.type == "error" and problems.append(message.text))
            page.on("pageerror", lambda error: problems.append(str(error)))
            page.on("request", lambda request: request.url != address and problems.append(request.url[:200]))
            page.goto(f"{address}#{view}" if view else address)
            return page

        yield open_file
    assert problems == []


def saved(page, button):
    """The file that a click on the button downloads."""
    page.wait_for_timeout(100)  # Chromium drops downloads beyond ten a second
    with page.expect_download() as download:
        button.click()
    return download.value.path()


@pytest.fixture
def wait_until_drawn():
    """`wait_until_drawn(page, views)` returns once that many attention views have both heatmaps painted."""
    painted = """count => [...document.querySelectorAll(".al-chart canvas")].filter((canvas) => {
        const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return data.some((red, index) => index % 4 === 0 && data[index + 2] - red > 30);
    }).length === count"""
    return lambda page, views: page.wait_for_function(painted, arg=2 * views, polling=100)
