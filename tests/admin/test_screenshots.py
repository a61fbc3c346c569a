"""Each page in both themes and on a phone. With SCREENSHOTS=folder the pictures are kept there."""

import os
from pathlib import Path

import pytest

from tests.support.browser import log_in

from . import shop
from .pages import LIST, OVERVIEW, row_url

pytestmark = [pytest.mark.service("browser"), pytest.mark.only_on("sqlite")]

STRICT_POLICY = "default-src 'self'"


def with_strict_policy(route):
    response = route.fetch()
    route.fulfill(response=response, headers=response.headers | {"content-security-policy": STRICT_POLICY})


def test_pages_fit_every_screen_and_theme_under_a_strict_content_policy(
    page, live_server, admin_user, configure, tmp_path
):
    folder = Path(os.environ.get("SCREENSHOTS", tmp_path))
    configure(**shop.SETTINGS)
    failed = shop.stock()
    log_in(page, live_server.url, "admin", "password")
    page.route(f"{live_server.url}{LIST}**", with_strict_policy)
    assert page.goto(live_server.url + OVERVIEW).headers["content-security-policy"] == STRICT_POLICY
    complaints = []
    page.on("console", lambda message: "Content Security Policy" in message.text and complaints.append(message.text))
    pages = {"overview": OVERVIEW, "list": f"{LIST}?state=blocking", "row": row_url(failed)}

    for look, theme, width in (("", "light", 1400), ("-dark", "dark", 1400), ("-phone", "light", 390)):
        page.emulate_media(color_scheme=theme)
        page.set_viewport_size({"width": width, "height": 900})
        for name in (*pages, "discard"):
            if name in pages:
                page.goto(live_server.url + pages[name])
            else:
                page.get_by_role("button", name="Discard").click()
                page.get_by_role("heading", name="Discard 1 row?").wait_for()
            page.screenshot(path=folder / f"admin-{name}{look}.png", full_page=name != "list")
            assert page.evaluate("document.documentElement.scrollWidth") <= width, f"{name}{look} is too wide"

    assert complaints == []
