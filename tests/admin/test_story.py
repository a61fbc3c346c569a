"""An operator's night, in a real browser beside a real dispatcher."""

import json
from collections import defaultdict

import pytest
from django.db import transaction
from playwright.sync_api import expect

from dirthara_messaging import outbox
from dirthara_messaging.models import OutboxMessage
from dirthara_messaging.operations import history
from dirthara_messaging.schema import Phase
from tests.support.browser import log_in
from tests.support.bulk import fill
from tests.support.waiting import wait_until
from tests.testapp.messages import Job
from tests.testapp.models import Effect

from .pages import LIST

pytestmark = [pytest.mark.service("browser"), pytest.mark.urls("tests.admin.urls")]

KEYS, EACH = 500, 3


def test_a_handler_fails_500_keys_and_one_action_fixes_them_in_order(
    page, live_server, admin_user, configure, spawn, tmp_path
):
    configure(RETRY_SCHEDULE=[0], POLL_SECONDS=0.05)
    dispatcher = spawn("outbox_dispatch").wait_for_output("serves")

    def readiness():
        return page.request.get(f"{live_server.url}/outbox/ready/backlog/").status

    assert readiness() == 200

    # The handler starts failing.
    fault = tmp_path / "fault"
    fault.touch()
    with transaction.atomic():
        for number in range(KEYS * EACH):
            outbox.publish(Job(number, f"fail-while {fault}"), key=f"order-{number % KEYS}")
    rows = OutboxMessage.objects
    wait_until(lambda: (rows.failed().count(), rows.filter(phase=Phase.HELD).count()) == (500, 1_000), 90)

    # The probe and outbox_ready show which and why, and the site stays in service.
    wait_until(lambda: readiness() == 503)
    assert page.request.get(f"{live_server.url}/outbox/ready/").status == 200
    report = spawn("outbox_ready")
    assert report.wait(60) != 0
    for fact in ("500", "RuntimeError: scripted failure", "500 blocked keys", "order-"):
        assert fact in report.output

    # So does the overview.
    log_in(page, live_server.url, "admin", "password")
    page.click("#content .model-outboxdestination th a")
    local = page.locator("[data-destination=local]")
    expect(local.locator("[data-figure=failed]")).to_have_text("500")
    expect(local.locator("[data-figure=held]")).to_have_text("1,000")
    group = page.locator(".outbox-failures tbody tr")
    expect(group).to_contain_text("RuntimeError: scripted failure")
    expect(group).to_contain_text("500")
    expect(page.locator(".outbox-blocked")).to_contain_text("Blocked keys in all: 500")
    page.locator(".outbox-blocked").get_by_role("link", name="testapp.Job").first.click()
    expect(page.locator("#last-error")).to_contain_text("in do_job")

    # The handler is fixed, and one action retries them all.
    fault.unlink()
    page.locator(".object-tools").get_by_role("link", name="Overview").click()
    page.get_by_role("button", name="Retry all").click()
    expect(page.locator(".messagelist")).to_have_text("500 rows will be retried now.")

    # They arrive once each and in order, and readiness is green.
    wait_until(lambda: rows.delivered().count() == KEYS * EACH, 90)
    by_key = defaultdict(list)
    for number in Effect.objects.order_by("id").values_list("number", flat=True):
        by_key[number % KEYS].append(number)
    assert by_key == {key: list(range(key, KEYS * EACH, KEYS)) for key in range(KEYS)}
    wait_until(lambda: readiness() == 200)
    report = spawn("outbox_ready", "--json")
    assert report.wait(60) == 0
    assert json.loads(report.output)["findings"] == []
    page.reload()
    expect(local.locator(".outbox-badge")).to_have_text("OK")
    expect(page.locator(".outbox-chart")).to_contain_text("1,500")
    assert sum(len(entry.rows) for entry in history.read("default", 9)) == 500
    assert dispatcher.stop() == 0


@pytest.mark.only_on("sqlite")
def test_selecting_all_that_match_and_the_buttons_of_a_row(page, live_server, admin_user):
    fill(120, "failed"), fill(2, "failed", destination="local")
    log_in(page, live_server.url, "admin", "password")
    page.goto(live_server.url + LIST)

    page.locator("#changelist-filter").get_by_role("link", name="remote").click()
    page.check("#action-toggle")
    page.get_by_text("Select all that match (120 rows)").click()
    page.select_option("[name=action]", "discard")
    page.click("[name=index]")
    expect(page.locator("#content h1")).to_have_text("Discard 120 rows?")
    page.get_by_role("button", name="Yes, I").click()
    expect(page.locator(".messagelist")).to_have_text("120 rows were discarded.")

    page.get_by_role("link", name="Clear all filters").click()
    page.locator("#result_list tbody th a").first.click()
    page.get_by_role("button", name="Retry").click()
    expect(page.locator("#content h1")).to_contain_text("Due")
    assert (OutboxMessage.objects.pending().count(), OutboxMessage.objects.failed().count()) == (1, 1)
