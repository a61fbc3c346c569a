"""What version 0.1 stored goes on working."""

from django.core.management import call_command
from django.utils import timezone

from dirthara_messaging.schema import Phase
from dirthara_messaging.testing import drain_outbox
from dirthara_messaging.testing.factories import OutboxMessageFactory
from tests.support.outbox import effects, rows
from tests.testapp.messages import Job


def test_a_row_whose_handler_had_committed_when_its_dispatcher_died_becomes_delivered(transactional_db):
    committed = OutboxMessageFactory(message=Job(1), key="k", stale=True, delivered_at=timezone.now())
    OutboxMessageFactory(message=Job(2), key="k", phase=Phase.HELD)
    call_command("migrate", "dirthara_messaging", "0001", verbosity=0)

    call_command("migrate", "dirthara_messaging", verbosity=0)

    row = rows.delivered().get()
    assert (row.pk, row.attempts, row.payload, row.due_at) == (
        committed.pk,
        1,
        committed.payload,
        committed.delivered_at,
    )
    drain_outbox()
    assert effects() == [2]
