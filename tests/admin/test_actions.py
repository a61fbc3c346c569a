from datetime import timedelta

import pytest
from django.contrib import admin
from django.contrib.admin.models import DELETION, LogEntry
from django.db import OperationalError, connections
from django.test import Client
from django.utils import timezone

from dirthara_messaging.models import OutboxMessage
from dirthara_messaging.operations import actions
from dirthara_messaging.schema import Phase
from dirthara_messaging.store import repair
from dirthara_messaging.testing import drain_outbox
from dirthara_messaging.testing.factories import OutboxMessageFactory as Row
from tests.support.bulk import fill
from tests.testapp.messages import Job
from tests.testapp.models import Effect

from .pages import LIST, OVERVIEW, act, confirm, row_url, said, staff_client

pytestmark = pytest.mark.django_db

FITTING = {
    "retry": {"failed": True},
    "send_now": {"due_at": timezone.now() + timedelta(days=9)},
    "replay": {"delivered": True},
    "recover": {"stale": True},
    "discard": {"failed": True},
}


def table():
    return list(OutboxMessage.objects.order_by("id").values())


@pytest.mark.parametrize("action", ["retry", "send_now", "replay", "recover"])
def test_an_action_changes_the_selected_rows_that_fit_and_logs_each(action):
    client = staff_client("view_outboxmessage", f"{action}_outboxmessage")
    chosen, _ = (Row(message=Job(number), **FITTING[action]) for number in (1, 2))
    busy = Row(processing=True)
    before = table()

    response = act(client, action, chosen, busy)

    assert table()[1:] == before[1:]
    assert OutboxMessage.objects.pending().filter(pk=chosen.pk, due_at__lte=timezone.now()).exists()
    assert "Some rows were left as they are" in said(response)[0]
    assert said(response)[1].startswith("1 row ")
    entry = LogEntry.objects.get()
    assert (entry.object_id, entry.object_repr) == (str(chosen.pk), str(chosen))
    assert entry.change_message in client.get(row_url(chosen, "history")).text


@pytest.mark.parametrize("action", FITTING)
def test_every_other_permission_together_does_not_allow_an_action(action):
    others = [f"{each}_outboxmessage" for each in FITTING if each != action]
    client = staff_client("view_outboxmessage", "view_payload", *others)
    row = Row(**FITTING[action])
    before = table()

    act(client, action, row, confirmed=timezone.now().isoformat())

    assert table() == before
    for url in (LIST, OVERVIEW, row_url(row)):
        assert f'value="{action}"' not in client.get(url).text


def test_an_action_needs_a_post_with_its_csrf_token(admin_client, admin_user):
    row, strict = Row(failed=True), Client(enforce_csrf_checks=True)
    strict.force_login(admin_user)

    admin_client.get(LIST, {"action": "retry", "index": 0, "_selected_action": row.pk})

    assert act(strict, "retry", row).status_code == 403
    assert OutboxMessage.objects.failed().count() == 1


def test_an_action_on_all_that_match_reaches_past_the_page_and_no_further(admin_client):
    fill(1_200, "failed"), fill(3, "failed", destination="local")

    response = act(admin_client, "retry", query="state=failed&destination=remote")

    assert said(response) == ["1,200 rows will be retried now."]
    assert set(OutboxMessage.objects.failed().values_list("destination", flat=True)) == {"local"}
    assert LogEntry.objects.exclude(object_id=None).count() == 1_000
    rest = LogEntry.objects.get(object_id=None)
    assert rest.object_repr == "200 more rows"
    assert "destination=remote" in rest.change_message
    assert "200 more rows" in admin_client.get("/admin/").text


@pytest.mark.parametrize("query", ["stat=failed", "state=faild", "since=yesterday-ish", "database=nowhere"])
def test_a_mistyped_filter_never_widens_an_action(admin_client, query):
    Row(failed=True)

    act(admin_client, "retry", query=query)

    assert OutboxMessage.objects.failed().count() == 1


def test_discard_asks_first_and_then_frees_the_key(admin_client):
    head = Row(message=Job(1), key="k", failed=True)
    Row(message=Job(2), key="k", phase=Phase.HELD)

    question = act(admin_client, "discard", head)
    assert "Discard 1 row?" in question.text
    assert OutboxMessage.objects.count() == 2

    assert said(confirm(admin_client, question)) == ["1 row was discarded."]
    drain_outbox()
    assert list(Effect.objects.values_list("number", flat=True)) == [2]
    assert LogEntry.objects.get().action_flag == DELETION


def test_a_confirmation_does_not_cover_rows_that_came_or_failed_after_it_was_asked(admin_client):
    fill(3, "failed")
    old = Row()
    question = act(admin_client, "discard", query="state=failed")
    soon = timezone.now() + timedelta(seconds=1)
    OutboxMessage.objects.filter(pk=old.pk).update(phase=Phase.FAILED, due_at=soon)
    new = Row(failed=True, created_at=soon)

    confirm(admin_client, question)

    assert "Discard 3 rows?" in question.text
    assert set(OutboxMessage.objects.all()) == {old, new}


def test_replaying_all_that_match_asks_first(admin_client):
    fill(12)

    question = act(admin_client, "replay")
    assert "Replay 12 rows?" in question.text
    assert not OutboxMessage.objects.pending()

    confirm(admin_client, question)
    assert OutboxMessage.objects.pending().count() == 12


def test_discard_leaves_delivered_rows_and_those_in_hand(admin_client):
    response = act(admin_client, "discard", Row(delivered=True), Row(processing=True))

    assert said(response)[0].startswith("No row was changed. Delivered rows")
    assert OutboxMessage.objects.count() == 2


def test_even_a_superuser_cannot_add_edit_or_delete(admin_client):
    row = Row(failed=True, key="k")
    before = table()

    assert admin_client.get(f"{LIST}add/").status_code == 403
    assert admin_client.post(row_url(row), {"payload": "{}"}).status_code == 403
    assert admin_client.post(row_url(row, "delete"), {"post": "yes"}).status_code == 403
    assert said(act(admin_client, "delete_selected", row, post="yes")) == ["No action selected."]
    assert table() == before


def test_site_wide_actions_are_not_offered(admin_client, monkeypatch):
    def export(model_admin, request, rows):
        raise AssertionError("This would show payloads.")

    monkeypatch.setitem(admin.site._actions, "export", export)

    assert said(act(admin_client, "export", Row())) == ["No action selected."]


@pytest.mark.parametrize("fields", [{"_selected_action": "x"}, {"confirmed": "soon"}])
def test_a_damaged_form_is_a_bad_request(admin_client, fields):
    assert act(admin_client, "discard", Row(), **fields).status_code == 400
    assert OutboxMessage.objects.count() == 1


def test_an_action_that_the_database_stops_reports_and_logs_what_it_did(admin_client, monkeypatch):
    fill(3, "failed")
    outcomes = [repair.apply]

    def apply_once(*arguments):
        if not outcomes:
            raise OperationalError("the server went away")
        return outcomes.pop()(*arguments)

    monkeypatch.setattr(actions, "BATCH_ROWS", 2)
    monkeypatch.setattr(repair, "apply", apply_once)

    stopped, done = said(act(admin_client, "retry"))

    assert "(OperationalError). Run it again" in stopped
    assert done == "2 rows will be retried now."
    assert LogEntry.objects.count() == 2


@pytest.mark.django_db(transaction=True, databases=["default", "other"])
def test_each_batch_commits_by_itself_under_atomic_requests(admin_client, monkeypatch):
    seen, apply = [], repair.apply

    def spy(*arguments):
        seen.append([each.alias for each in connections.all() if each.in_atomic_block])
        return apply(*arguments)

    monkeypatch.setattr(repair, "apply", spy)
    for alias in connections:
        monkeypatch.setitem(connections.settings[alias], "ATOMIC_REQUESTS", True)

    act(admin_client, "retry", Row(failed=True))

    assert seen == [[]]
