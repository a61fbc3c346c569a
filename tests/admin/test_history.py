import pytest

from dirthara_messaging import operations
from dirthara_messaging.admin import OutboxMessageAdmin, history
from dirthara_messaging.models import ActionRecord
from dirthara_messaging.operations import batches
from dirthara_messaging.testing.factories import OutboxMessageFactory as Row
from tests.support.commands import manage
from tests.support.outbox import rows

from .pages import LIST, OVERVIEW, act, confirm, row_url, staff_client

pytestmark = pytest.mark.django_db

HISTORY = f"{LIST}history/"


def shown(client, url=HISTORY):
    return [(entry["action"], entry["count"]) for entry in client.get(url).context["entries"]]


def test_any_operator_sees_what_the_admin_a_command_and_python_did_to_a_discarded_row(admin_client):
    row, other = Row(delivered=True), Row(failed=True)
    operations.replay(rows.all(), by="<b>nightly</b>")
    rows.update(phase=other.phase)
    manage("outbox_retry", "--all")
    confirm(admin_client, act(admin_client, "discard", row))
    viewer = staff_client("view_outboxmessage")

    page = viewer.get(row_url(row, "history"))

    assert [(each["action"], each["via"]) for each in page.context["entries"]] == [
        ("Discarded", "in the admin"),
        ("Retried", "by a command"),
        ("Replayed", "from Python"),
    ]
    assert "&lt;b&gt;nightly" in page.text
    assert (str(row.message_id) in page.text, str(other.message_id) in page.text) == (True, False)
    assert shown(viewer) == [("Discarded", "1"), ("Retried", "2"), ("Replayed", "1")]
    assert shown(viewer, f"{HISTORY}?q={other.message_id.hex.upper()}") == [("Retried", "1")]
    assert all(HISTORY in viewer.get(url).text for url in (LIST, OVERVIEW))
    assert [
        staff_client(f"{each}_outboxmessage").get(url).status_code
        for each, url in [("retry", HISTORY), ("discard", row_url(row, "history"))]
    ] == [403, 403]


def test_the_links_lead_to_every_row_of_every_entry(admin_client, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_ROWS", 5)
    monkeypatch.setattr(history, "ENTRIES_SHOWN", 2)
    made = Row.create_batch(25, failed=True)
    operations.discard(rows.all())
    found, query = [], ""

    while query is not None:
        page = admin_client.get(HISTORY + query).context
        for entry in page["entries"]:
            (whole,) = admin_client.get(entry["url"]).context["entries"]
            found += [message_id for *_, message_id in whole["rows"]]
        query = page.get("older_url")

    assert sorted(found) == sorted(row.message_id for row in made)


@pytest.mark.parametrize(
    ("rest", "code"),
    [
        ("history/?q=%00x", 200),
        ("history/?before=x", 404),
        (f"history/?entry={'9' * 30}", 404),
        ("history/?database=nowhere", 404),
        ("x/history/", 404),
        ("77/history/", 200),
    ],
)
def test_a_mistyped_address_is_no_server_error(admin_client, rest, code):
    assert admin_client.get(LIST + rest).status_code == code


def test_a_restricted_queryset_binds_the_actions_and_the_history(admin_client, monkeypatch):
    monkeypatch.setattr(OutboxMessageAdmin, "get_queryset", lambda *_: rows.using("default").exclude(name="Secret"))
    Row(delivered=True, key="k")
    overtaker, hidden, gone = (
        Row(name="Secret", delivered=True, key="k"),
        *Row.create_batch(2, name="Secret", failed=True),
    )
    mine = Row(failed=True)
    operations.retry(rows.all())
    operations.discard(rows.filter(pk=gone.pk))
    (secret_entry,) = ActionRecord.objects.filter(action="discard")
    assert shown(admin_client) == [("Retried", "1")]

    confirm(admin_client, act(admin_client, "discard", mine, hidden))
    confirm(admin_client, act(admin_client, "replay"))

    assert {row.pk: row.state for row in rows.filter(name="Secret")} == {
        overtaker.pk: "delivered",
        hidden.pk: "pending",
    }
    assert shown(admin_client) == [("Replayed", "1"), ("Discarded", "1")]
    for url in (
        row_url(hidden, "history"),
        row_url(gone, "history"),
        f"{HISTORY}?q={gone.message_id}",
        f"{HISTORY}?entry={secret_entry.id}",
    ):
        assert shown(admin_client, url) == []
        assert "Secret" not in admin_client.get(url).text
