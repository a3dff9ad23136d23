"""A headless Chromium. The tests leave a picture of each page in the folder SIDESTEP_SCREENSHOTS, if set."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="session")
def browser():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "these tests need Chromium: put `chromium` on PATH, or set CHROMIUM to its path"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture
def tab(browser):
    """A script error, a Content-Security-Policy breach, a Referer or a foreign request fails the test."""
    tab, faults = browser.new_page(viewport={"width": 1280, "height": 800}), []
    tab.set_default_timeout(60_000)
    tab.on("pageerror", faults.append)
    tab.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))

    def check(request):
        if not request.url.startswith("http://127.0.0.1:") or request.headers.get("referer"):
            faults.append((request.url, request.headers))

    tab.on("request", check)
    yield tab
    tab.close()
    assert faults == []
