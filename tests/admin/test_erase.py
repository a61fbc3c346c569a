from uuid import uuid4

import pytest
from playwright.sync_api import expect

from dirthara_messaging.testing.factories import OutboxMessageFactory as Row
from tests.support.browser import log_in
from tests.support.compensation import compensated
from tests.support.outbox import rows

from .pages import LIST, act, confirm, listed, restrict_admin, row_url, said, staff_client

pytestmark = [pytest.mark.django_db, pytest.mark.urls("tests.admin.urls")]


def test_it_needs_its_own_permission_and_a_confirmation():
    row = Row(delivered=True, payload='"ann"')
    others = staff_client("view_outboxmessage", "view_payload", "discard_outboxmessage", "replay_outboxmessage")
    eraser = staff_client("view_outboxmessage", "erase_outboxmessage")

    assert 'value="erase"' not in others.get(row_url(row)).text
    question = act(eraser, "erase", row)
    confirm(others, question)
    assert (question.context["title"], rows.get().payload) == ("Erase 1 row?", '"ann"')

    assert said(confirm(eraser, question)) == ["1 row was erased."]
    page = others.get(row_url(row))
    assert ("The contents were erased" in page.text, page.context["fitting"]) == (True, [])
    assert "which erased rows do not" in said(act(others, "replay", row))[0]


def test_the_question_counts_copies_and_shows_the_rows_that_keep_the_contents(admin_client, monkeypatch):
    original, copy = compensated()
    sibling, hidden = (Row(message_id=original.message_id, destination=name) for name in ("remote", "hidden"))
    restrict_admin(monkeypatch, destination="hidden")

    question = act(admin_client, "erase", original)

    assert question.context["title"] == "Erase 2 rows?"
    assert ([each.url for each in question.context["other_rows"]], question.context["other_count"]) == (
        [row_url(sibling)],
        "1",
    )
    assert set(listed(admin_client, question.context["all_rows_url"])) == {original.pk, copy.pk, sibling.pk}
    assert said(confirm(admin_client, question)) == ["2 rows were erased."]
    assert set(rows.all()) == {sibling, hidden}


def test_a_leased_row_is_reported(admin_client):
    leased, _ = Row(processing=True), Row()

    warning, success = said(confirm(admin_client, act(admin_client, "erase")))

    assert ("in use" in warning, success, list(rows.all())) == (True, "1 row was erased.", [leased])


@pytest.mark.parametrize("action", ["discard", "erase"])
def test_the_address_of_a_row_that_is_gone_leads_to_its_history(admin_client, action):
    row = Row()
    confirm(admin_client, act(admin_client, action, row))

    page = admin_client.get(row_url(row), follow=True)

    assert page.redirect_chain == [(row_url(row, "history"), 302)]
    assert [entry["action"] for entry in page.context["entries"]] == [f"{action.capitalize().removesuffix('e')}ed"]
    assert staff_client().get(row_url(row), follow=True).status_code == 403


@pytest.mark.parametrize("action", ["retry", "erase"])
@pytest.mark.parametrize(("query", "reason"), [("state=faild", "is no state"), ("tennant=a", "There is no filter")])
def test_under_a_mistyped_filter_an_action_names_the_mistake(admin_client, action, query, reason):
    Row(failed=True)

    (message,) = said(act(admin_client, action, query=query))

    assert (message.startswith("No row was changed."), reason in message, rows.failed().count()) == (True, True, 1)


@pytest.mark.service("browser")
@pytest.mark.only_on("sqlite")
@pytest.mark.django_db(transaction=True)
def test_erasing_one_tenants_event_in_a_browser(page, live_server, admin_user):
    event = {"message_id": uuid4(), "tenant": "acme & co", "key": "user-7", "payload": '{"to":"ann@example.com"}'}
    Row(**event, delivered=True), Row(**event, destination="remote", failed=True)
    other = Row(tenant="globex", key="user-7")
    log_in(page, live_server.url, "admin", "password")
    page.goto(f"{live_server.url}{LIST}?key=user-7")
    expect(page.locator("#result_list .field-tenant_name")).to_have_text(["globex", "acme & co", "acme & co"])

    page.get_by_role("textbox", name="Tenant").fill("acme & co")
    page.keyboard.press("Enter")
    expect(page.locator("#result_list tbody tr")).to_have_count(2)
    page.locator("#result_list tbody th a").first.click()
    page.get_by_role("button", name="Erase").click()
    expect(page.locator("#content h1")).to_have_text("Erase 1 row?")
    page.get_by_role("link", name="List all rows of these messages").click()
    page.wait_for_url("**/?id=*")
    page.check("#action-toggle")
    page.select_option("[name=action]", "erase")
    page.click("[name=index]")
    page.get_by_role("button", name="Yes, I").click()

    expect(page.locator(".messagelist")).to_have_text("2 rows were erased.")
    expect(page.locator("#result_list .outbox-badge")).to_have_text("Erased")
    assert list(rows.filter(size__gt=0)) == [other]
