import re
from datetime import timedelta

import pytest
from django.contrib import admin
from django.db import OperationalError, connections
from django.test import Client
from django.utils import timezone

from dirthara_messaging import operations
from dirthara_messaging.admin import actions
from dirthara_messaging.models import OutboxMessage
from dirthara_messaging.operations import batches, history
from dirthara_messaging.schema import Phase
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


def recorded():
    return [(entry.action, len(entry.rows)) for entry in history.read("default", 99)]


def table():
    return list(OutboxMessage.objects.order_by("id").values())


@pytest.mark.parametrize("action", ["retry", "send_now", "replay", "recover"])
def test_an_action_changes_the_selected_rows_that_fit_and_records_them(action):
    client = staff_client("view_outboxmessage", f"{action}_outboxmessage")
    chosen, _ = (Row(message=Job(number), **FITTING[action]) for number in (1, 2))
    busy = Row(processing=True)
    before = table()

    response = act(client, action, chosen, busy)

    assert table()[1:] == before[1:]
    assert OutboxMessage.objects.pending().filter(pk=chosen.pk, due_at__lte=timezone.now()).exists()
    assert "Some rows were left as they are" in said(response)[0]
    assert said(response)[1].startswith("1 row ")
    assert recorded() == [(action, 1)]
    page = client.get(row_url(chosen, "history")).text
    assert f"<td>{getattr(operations, action).past}</td>" in page
    assert f"staff-view_outboxmessage-{action}_outboxmessage" in page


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
    assert recorded() == [("retry", 200), ("retry", 1_000)]
    assert "Retried" in admin_client.get(row_url(OutboxMessage.objects.pending().latest("id"), "history")).text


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
    assert recorded() == [("discard", 1)]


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


@pytest.mark.parametrize("ticked", [False, True])
@pytest.mark.parametrize(("action", "state"), [("discard", "failed"), ("replay", "delivered")])
def test_a_confirmation_changes_no_row_that_it_did_not_count(admin_client, action, state, ticked):
    long_ago = timezone.now() - timedelta(hours=1)
    old = {"created_at": long_ago, "due_at": long_ago}
    first, young, busy = Row(**FITTING[action], **old), Row(**FITTING[action]), Row(processing=True)
    last = Row(**FITTING[action], **old)
    if ticked:
        question = act(
            admin_client, action, first, busy, last, select_across=int(action == "replay"), query="until=15m"
        )
    else:
        question = act(admin_client, action, query=f"state={state}&until=15m")
    # One row crosses the time limit, and one finishes with a time from before the question.
    changed = OutboxMessage.objects.filter(pk__in=[young.pk, busy.pk])
    changed.update(phase=first.phase, lease_token=None, lease_until=None, **old)

    (done,) = [text for text in said(confirm(admin_client, question)) if "left" not in text]

    assert f"{action.capitalize()} 2 rows?" in question.text
    assert done.startswith("2 rows ")
    assert changed.filter(phase=first.phase).count() == 2


def test_a_confirmation_spares_a_counted_row_that_no_longer_matches(admin_client):
    retried, _ = Row.create_batch(2, failed=True)
    question = act(admin_client, "discard", query="state=failed")
    operations.retry(OutboxMessage.objects.filter(pk=retried.pk))

    assert "Some rows were left" in said(confirm(admin_client, question))[0]
    assert list(OutboxMessage.objects.all()) == [retried]


def test_too_many_rows_for_one_form_are_left_to_the_command(admin_client, monkeypatch):
    monkeypatch.setattr(actions, "MOST_CONFIRMED", 2)
    fill(3, "failed")

    assert "use the command outbox_discard" in said(act(admin_client, "discard"))[0]
    assert OutboxMessage.objects.count() == 3


def test_replay_passes_over_a_destination_that_was_removed(admin_client):
    orphan, known = Row(delivered=True, destination="removed"), Row(delivered=True)

    assert "a destination in the settings" in said(act(admin_client, "replay", orphan, known))[0]
    assert said(act(admin_client, "replay", query="destination=removed"))[0].startswith("No row was changed")
    assert list(OutboxMessage.objects.delivered()) == [orphan]
    assert 'value="replay"' not in admin_client.get(row_url(orphan)).text


@pytest.mark.parametrize("delivered_between", [True, False])
def test_a_form_that_is_sent_twice_replays_once(admin_client, delivered_between):
    row = Row(message=Job(1), delivered=True)

    def open_page():
        return re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', admin_client.get(row_url(row)).text)[1]

    token = open_page()
    act(admin_client, "replay", row, csrfmiddlewaretoken=token)
    if delivered_between:
        drain_outbox()
    second = act(admin_client, "replay", row, csrfmiddlewaretoken=token)
    drain_outbox()

    assert said(second) == ["This form was sent twice. The action ran once, as History shows."]
    assert (Effect.objects.count(), recorded()) == (1, [("replay", 1)])
    act(admin_client, "replay", row, csrfmiddlewaretoken=open_page())
    drain_outbox()
    assert Effect.objects.count() == 2


@pytest.mark.django_db(transaction=True)
def test_a_second_click_that_overlaps_the_first_replays_nothing(admin_client, monkeypatch):
    row, commit = Row(message=Job(1), delivered=True), batches.commit

    def let_the_other_click_finish(*arguments):
        monkeypatch.setattr(batches, "commit", commit)
        act(admin_client, "replay", row, csrfmiddlewaretoken="same")
        drain_outbox()
        return commit(*arguments)

    monkeypatch.setattr(batches, "commit", let_the_other_click_finish)

    assert "sent twice" in said(act(admin_client, "replay", row, csrfmiddlewaretoken="same"))[-1]
    drain_outbox()
    assert (Effect.objects.count(), recorded()) == (1, [("replay", 1)])


def test_replaying_all_that_match_asks_first(admin_client):
    fill(12)

    question = act(admin_client, "replay")
    assert "Replay 12 rows?" in question.text
    assert "although it is not counted here" in question.text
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


def test_an_action_that_the_database_stops_reports_and_records_what_it_did(admin_client, monkeypatch):
    fill(3, "failed")
    outcomes = [batches.commit]

    def apply_once(*arguments):
        if not outcomes:
            raise OperationalError("the server went away")
        return outcomes.pop()(*arguments)

    monkeypatch.setattr(batches, "BATCH_ROWS", 2)
    monkeypatch.setattr(batches, "commit", apply_once)

    stopped, done = said(act(admin_client, "retry"))

    assert "(OperationalError). Run it again" in stopped
    assert done == "2 rows will be retried now."
    assert recorded() == [("retry", 2)]


@pytest.mark.django_db(transaction=True, databases=["default", "other"])
def test_each_batch_commits_by_itself_under_atomic_requests(admin_client, monkeypatch):
    seen, apply = [], batches.commit

    def spy(*arguments):
        seen.append([each.alias for each in connections.all() if each.in_atomic_block])
        return apply(*arguments)

    monkeypatch.setattr(batches, "commit", spy)
    for alias in connections:
        monkeypatch.setitem(connections.settings[alias], "ATOMIC_REQUESTS", True)

    act(admin_client, "retry", Row(failed=True))

    assert seen == [[]]
