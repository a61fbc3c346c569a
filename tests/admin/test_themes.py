"""An operator's round in Chromium, with Django's own look and with the two common themes.

With SCREENSHOTS=folder a picture of each page is kept there.
"""

import json
import os
import re
from pathlib import Path

import pytest
from django.db import connection
from playwright.sync_api import expect

from dirthara_messaging.models import OutboxMessage
from dirthara_messaging.testing.factories import OutboxMessageFactory as Row
from tests.support.browser import log_in
from tests.support.bulk import fill
from tests.support.servers import free_port
from tests.support.waiting import wait_until

from .pages import LIST, OVERVIEW

pytestmark = [pytest.mark.service("browser"), pytest.mark.only_on("postgresql", "mysql")]

DESKTOP, PHONE = 1280, 390
LONG_NAME = "shop." + "VeryLongName" * 6 + "End"
WRITING = "\u0645\u06cc\u200c\u062e\u0648\u0627\u0647\u0645 👩\u200d👩\u200d👧"

# The cells that reach past the window, or past a box around them that scrolls or clips.
CUT_OFF = """cells => cells.filter(cell => {
    const right = cell.getBoundingClientRect().right - 1;
    for (let box = cell.parentElement; box; box = box.parentElement)
        if (getComputedStyle(box).overflowX != "visible" && right > box.getBoundingClientRect().right) return true;
    return right > innerWidth;
}).map(cell => cell.className)"""


@pytest.fixture(params=["django", "unfold", "grappelli"])
def theme(request):
    return request.param


@pytest.fixture
def site(theme, page, spawn, settings, admin_user):
    """A theme replaces the admin's site or its templates at start-up, so each gets a server of its own."""
    apps = [theme] * (theme != "django") + settings.INSTALLED_APPS
    urls = "tests.admin.grappelli_urls" if theme == "grappelli" else "tests.urls"
    port = free_port()
    server = spawn("runserver", f"127.0.0.1:{port}", "--noreload", "--insecure", INSTALLED_APPS=apps, ROOT_URLCONF=urls)
    server.wait_for_output("Quit the server")
    page.set_default_timeout(15_000)
    log_in(page, f"http://127.0.0.1:{port}", "admin", "password")
    return f"http://127.0.0.1:{port}"


@pytest.fixture
def look(theme, page):
    def look(name, cells=None):
        """Check that the page fits a phone and a desktop, and that these cells need no scrolling sideways."""
        page.wait_for_load_state()
        for width in (PHONE, DESKTOP):
            page.set_viewport_size({"width": width, "height": 900})
            if folder := os.environ.get("SCREENSHOTS"):
                page.screenshot(path=Path(folder) / f"{connection.vendor}-{theme}-{name}-{width}.png")
            # django-grappelli has no layout for phones.
            if (theme, width) != ("grappelli", PHONE):
                page.wait_for_function("document.documentElement.scrollWidth <= innerWidth")
                if cells:
                    expect(page.locator(cells).first).to_be_visible()
                    wait_until(lambda: not page.locator(cells).evaluate_all(CUT_OFF), 5, f"{name} to fit")

    return look


def test_every_page_can_be_read_and_every_kind_of_button_works(theme, site, page, look):
    fill(60, "failed")
    payload = json.dumps({"note": WRITING, "file": "\u202egpj.exe\x1b"})
    fields = {"name": LONG_NAME, "destination": "projection:order_summary", "key": "shop.Order:" + "7" * 36}
    Row(failed=True, payload=payload, **fields)
    rows = OutboxMessage.objects

    def shows(text):
        expect(page.get_by_text(text).locator("visible=true").first).to_be_visible()

    page.goto(site + OVERVIEW)
    shows("Failures by error")
    look("overview", ":is(.outbox-failures, .outbox-blocked) tbody :is(th, td)")

    page.goto(site + LIST)
    look("list", "#result_list tbody :is(th, td)")
    page.locator("#result_list").get_by_role("link", name=LONG_NAME).click()
    expect(page.locator("h1", has_text=LONG_NAME).last).to_contain_text("Failed")
    expect(page.locator("#payload")).to_contain_text(WRITING)
    expect(page.locator("#payload")).to_contain_text(r"\u202egpj.exe\u001b")
    look("row")
    page.get_by_role("button", name="Retry").click()
    shows("1 row will be retried now.")
    page.get_by_role("link", name="History").first.click()
    shows("Retried")
    look("row-history", ".outbox-history tbody :is(th, td)")

    page.goto(site + LIST)
    if theme != "django":
        page.locator("a.grp-pulldown-handler, a:has-text('Filters')").first.click()
        look("filters")
    page.locator(".outbox-filter").get_by_role("link", name="Failed", exact=True).click()
    page.get_by_role("link", name="Next page").first.click()
    expect(page.locator(".action-select")).to_have_count(10)
    page.wait_for_load_state()
    page.check("#action-toggle")
    page.get_by_text(re.compile("Select all .*60")).click()
    page.select_option("[name=action]", "discard")
    look("selected")
    page.click("[name=index]")
    expect(page.get_by_role("heading", name="Discard 60 rows?")).to_be_visible()
    look("confirm")
    page.get_by_role("button", name="Yes, I").click()
    shows("60 rows were discarded.")
    assert [row.name for row in rows.pending()] == [row.name for row in rows.all()] == [LONG_NAME]

    page.get_by_role("link", name="History").click()
    shows("All 60 rows")
    look("history", ".outbox-history tbody :is(th, td)")
