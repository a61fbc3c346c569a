from datetime import timedelta
from html import unescape

import pytest
from django.db import transaction
from django.utils import timezone

from dirthara_messaging import message_handler, outbox, publish
from dirthara_messaging.models import OutboxDestination, OutboxMessage
from dirthara_messaging.schema import Phase
from dirthara_messaging.testing import drain_outbox
from dirthara_messaging.testing.factories import OutboxMessageFactory as Row
from tests.support.bulk import fill
from tests.testapp.messages import Job, Parcel

from .pages import LIST, OVERVIEW, act, row_url, staff_client

pytestmark = pytest.mark.django_db


def test_a_failed_attempt_shows_its_payload_headers_traceback_and_next_time(admin_client, configure):
    configure(RETRY_SCHEDULE=[3_600, 3_600])
    with transaction.atomic():
        outbox.publish(Job(7, "fail"), headers={"tenant": "eu-west"})
    with pytest.raises(RuntimeError):
        drain_outbox()
    row = OutboxMessage.objects.get()

    response = admin_client.get(row_url(row))

    text = unescape(response.text)
    assert '{\n  "number": 7,\n  "script": "fail"\n}' in text
    assert "eu-west" in text
    assert "RuntimeError: scripted failure on attempt 1" in text
    assert "in do_job" in text
    assert "of at most 3" in text
    assert response.context["next_attempt"] == f"{timezone.localtime(row.due_at):%Y-%m-%d %H:%M:%S}"
    assert [repair.name for repair in response.context["fitting"]] == ["send_now", "discard", "erase"]
    assert 'value="send_now"' in response.text


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"message": Job(1)}, "As soon as a dispatcher reaches it"),
        ({"message": Job(1), "stale": True}, "stopped answering"),
        ({"message": Job(1), "version": 2}, "a handler for this name and version"),
        ({"destination": "gone"}, "knows this destination"),
        ({"destination": "remote"}, "It is down"),
        ({"failed": True}, "until someone retries it"),
    ],
)
def test_the_next_attempt_says_what_the_row_is_waiting_for(admin_client, fields, expected):
    OutboxDestination.objects.create(name="remote", down_since=timezone.now())

    assert expected in admin_client.get(row_url(Row(**fields))).context["next_attempt"]


def test_a_held_row_shows_the_rows_that_it_waits_for(admin_client):
    Row(key="key-0", destination="remote", delivered=True), Row(key="key-0", failed=True)
    head = Row(key="key-0", destination="remote", failed=True)
    fill(20, "held", keys=1)
    row = OutboxMessage.objects.order_by("-id")[3]

    page = admin_client.get(row_url(row)).context

    assert page["waits_for"][0].url == row_url(head)
    assert (len(page["waits_for"]), page["ahead"].count.value, page["behind"].count.value) == (10, 17, 3)
    assert admin_client.get(row_url(head)).context["waits_for"] == []


def test_a_row_links_to_the_message_whose_handler_published_it(admin_client, configure):
    configure(ROUTES={"tests.testapp.messages.Job": "local", "tests.testapp.messages.Parcel": "local"})

    @message_handler
    def unpack(parcel: Parcel) -> None:
        publish(Job(1))

    with transaction.atomic():
        publish(Parcel(1))
    drain_outbox()
    cause, effect = OutboxMessage.objects.order_by("id")

    page = admin_client.get(row_url(effect)).context

    assert [each.url for each in page["causes"]] == [row_url(cause)]
    assert admin_client.get(page["chain_url"]).context["cl"].result_list == [effect, cause]


def test_a_cause_that_is_no_kept_message_is_shown_by_its_id(admin_client):
    assert "request-17" in admin_client.get(row_url(Row(headers={"causation_id": "request-17"}))).text


@pytest.mark.parametrize("payload", ["{broken", "", "[" * 50_000 + "]" * 50_000], ids=["broken", "empty", "deep"])
def test_a_payload_that_cannot_be_indented_is_shown_as_stored(admin_client, payload):
    assert admin_client.get(row_url(Row(payload=payload))).context["payload"] == payload


@pytest.mark.parametrize("missing", ["abc", str(10**30), "nowhere_3A1"])
def test_a_row_that_is_not_there_is_reported_as_django_does(admin_client, missing):
    assert "Perhaps it was deleted?" in admin_client.get(f"{LIST}{missing}/change/", follow=True).text


def every_page(client, **fields):
    Row(failed=True, **fields)
    Row(attempts=1, due_at=timezone.now() + timedelta(hours=1), **fields | {"destination": "local"})
    OutboxDestination.objects.create(name="local", down_since=timezone.now(), last_error=fields["last_error"])
    held = Row(phase=Phase.HELD, **fields)
    pages = [client.get(url) for url in (OVERVIEW, LIST, row_url(held), row_url(held, "history"))]
    pages.append(act(client, "discard", held))
    assert [page.status_code for page in pages] == [200] * 5
    return [page.text for page in pages]


def test_payloads_headers_and_errors_need_their_own_permission():
    contents = {"payload": '"s3cret"', "headers": {"token": "s3cret"}, "last_error": "Error: s3cret", "key": "k"}
    client = staff_client("view_outboxmessage", "discard_outboxmessage")

    assert not any("s3cret" in text for text in every_page(client, **contents))
    assert client.get(LIST, {"error": "Error: s3cret"}).status_code == 403

    trusted = staff_client("view_outboxmessage", "view_payload")
    assert all("s3cret" in trusted.get(url).text for url in (OVERVIEW, LIST, row_url(OutboxMessage.objects.first())))


def test_no_page_opens_without_the_view_permission(client):
    row, staff = Row(), staff_client("view_payload", "retry_outboxmessage")

    for url in (OVERVIEW, LIST, row_url(row), row_url(row, "history")):
        assert staff.get(url).status_code == 403
        assert client.get(url).url.startswith("/admin/login/")


def test_stored_text_stays_text_on_every_page(admin_client):
    markup = '"><img src=x>\x1b[2J'
    fields = dict.fromkeys(["key", "payload", "last_error", "correlation_id", "worker", "destination"], markup)

    pages = every_page(admin_client, **fields, name='"><img src=x>', headers={markup: markup, "causation_id": markup})

    for text in pages:
        assert "&lt;img src=x&gt;" in text
        assert "<img src=x" not in text
        assert "\x1b" not in text
