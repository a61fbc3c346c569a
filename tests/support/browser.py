"""Headless Chromium from PATH. Import `page` into a conftest.py, and mark the test service("browser")."""

import shutil
from urllib.parse import urlsplit

import pytest
from django.db import connections

_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
]


@pytest.fixture
def page(monkeypatch, transactional_db):
    """A Playwright page. A server error, a script error or a request beyond loopback fails the test."""
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "Install Chromium, for instance with: apt-get install chromium"
    # Playwright runs an event loop in this thread, which Django takes for async code. The loop ends with each
    # test, so the guard is back for the tests that follow.
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "true")
    problems = []

    def note_foreign(request):
        if urlsplit(request.url).hostname not in (None, "localhost", "127.0.0.1"):
            problems.append(f"Asked another host for {request.url}")

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET)
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.on("request", note_foreign)
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("response", lambda response: response.status == 500 and problems.append(f"500 from {response.url}"))
        yield page
        browser.close()
        # Under the loop Django gave this thread connections of its own, which nothing else would close.
        connections.close_all()
    assert problems == []


def log_in(page, site_url, username, password):
    """Sign in to the admin at `site_url`/admin/."""
    page.goto(f"{site_url}/admin/login/?next=/admin/")
    page.fill("[name=username]", username)
    page.fill("[name=password]", password)
    page.click("[type=submit]")
    page.wait_for_url(f"{site_url}/admin/")
