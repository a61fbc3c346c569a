import socket
from datetime import timedelta

import pytest
from django.utils import timezone

from dirthara_messaging import operations
from dirthara_messaging.models import ActionRecord
from dirthara_messaging.testing.factories import OutboxMessageFactory as Row
from tests.support.commands import manage
from tests.support.outbox import rows
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db


def test_it_tells_who_did_what_to_which_rows_and_not_what_was_searched_for(monkeypatch):
    monkeypatch.setenv("SUDO_USER", "ann")
    first, second = Row.create_batch(2, failed=True, last_error="card 4111-x", key="ann@example.com")
    assert manage("outbox_history").out == "No action is recorded.\n"
    manage("outbox_retry", "--all", "--dry-run")
    manage("outbox_retry", "--error", "4111-x", "--key", "ann@example.com")
    operations.discard(rows.filter(pk=first.pk), by="bob\x00\x1b" + "b" * 300)

    discarded, retried = manage("outbox_history", "--json").json

    assert (retried["actor"], retried["via"], retried["action"]) == (f"ann@{socket.gethostname()}", "command", "retry")
    assert [row["message_id"] for row in retried["rows"]] == [str(first.message_id), str(second.message_id)]
    assert discarded["actor"].startswith("bob\\x00\\x1b")
    stored = str(list(ActionRecord.objects.values()))
    assert ("4111-x" in stored, "example.com" in stored) == (False, False)
    assert manage("outbox_history", 1, "--json").json == [discarded]
    _heading, line = manage("outbox_history", "--id", second.message_id.hex).out.splitlines()
    assert line.split()[-7:] == [
        "command",
        "retry",
        "default",
        "local",
        str(second.pk),
        str(second.message_id),
        second.name,
    ]
    assert [len(manage("outbox_history", *options).out.splitlines()) for options in ([], ["--rows"])] == [3, 4]


@pytest.fixture
def old_and_new():
    for name, days in (("old", 91), ("new", 89)):
        Row(failed=True)
        operations.discard(rows.all(), by=name)
        ActionRecord.objects.filter(actor=name).update(created_at=timezone.now() - timedelta(days=days))
    return lambda: [record.actor for record in ActionRecord.objects.order_by("id")]


def test_the_command_prunes_it_and_is_not_recorded(old_and_new, configure):
    Row(delivered=True, due_at=timezone.now() - timedelta(days=8))

    assert manage("outbox_prune", "--dry-run", "--json").json["history_entries"] == 1
    result = manage("outbox_prune", "--json").json
    assert (result["count"], result["history_entries"], old_and_new()) == (1, 1, ["new"])

    for seconds, left in ((None, ["new"]), (timedelta(days=1), [])):
        configure(HISTORY_SECONDS=seconds)
        assert (manage("outbox_prune").code, old_and_new()) == (0, left)


@pytest.mark.django_db(transaction=True)
def test_a_dispatcher_prunes_it(old_and_new, broker, spawn):
    spawn("outbox_dispatch")

    wait_until(lambda: old_and_new() == ["new"])
