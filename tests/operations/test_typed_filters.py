"""Filters as people type them choose the same rows as clean ones, or are refused."""

import pytest

from dirthara_messaging import operations
from dirthara_messaging.operations.selection import Selection
from dirthara_messaging.testing.factories import OutboxMessageFactory
from tests.support.commands import manage
from tests.support.outbox import rows

pytestmark = pytest.mark.django_db

LIST = "/admin/dirthara_messaging/outboxmessage/"


@pytest.mark.parametrize(
    ("name", "text", "count"),
    [
        ("error", "échec", 1),
        ("error", "ÉCHEC 503", 1),
        ("error", " 503 ", 1),
        ("error", "…", 0),
        ("error_group", " Refused: Échec 503 ", 1),
    ],
)
def test_an_error_is_found_in_any_case_and_with_stray_spaces(name, text, count):
    OutboxMessageFactory(failed=True, last_error="Refused: Échec 503")
    OutboxMessageFactory()
    assert Selection.parse({name: [text]}, ["default"]).apply(rows.all()).count() == count


@pytest.mark.parametrize("name", ["id", "key", "destination", "error"])
def test_an_empty_filter_widens_no_action(admin_client, settings, name):
    settings.ROOT_URLCONF = "tests.admin.urls"
    row = OutboxMessageFactory(failed=True)
    form = {"action": "retry", "select_across": "1", "_selected_action": row.pk}

    assert "is empty" in admin_client.get(f"{LIST}?state=failed&{name}=").text
    admin_client.post(f"{LIST}?state=failed&{name}=", form)
    assert "is empty" in manage("outbox_retry", f"--{name}", "").err
    assert rows.failed().count() == 1

    admin_client.post(f"{LIST}?state=failed&q=&since=&until=", form)
    assert rows.failed().count() == 0


def test_the_history_takes_ids_as_the_other_commands_do():
    ids = [str(row.message_id) for row in OutboxMessageFactory.create_batch(3, failed=True)]
    operations.retry(rows.all())
    (entry,) = manage("outbox_history", "--json", "--id", f"{ids[0]}, {ids[2].upper()}").json
    assert [row["message_id"] for row in entry["rows"]] == [ids[0], ids[2]]
