"""What is left of a row after its retention."""

from datetime import timedelta

import pytest
from django.db import connection, transaction
from django.urls import reverse
from django.utils import timezone

from dirthara_messaging import operations, outbox
from dirthara_messaging.registry import get_catalog
from dirthara_messaging.store import Store, prune, retention
from dirthara_messaging.store.copy import copy_to
from dirthara_messaging.testing import drain_outbox
from dirthara_messaging.testing.factories import OutboxMessageFactory
from tests.support.bulk import fill
from tests.support.commands import manage
from tests.support.outbox import rows
from tests.testapp.messages import Job, Parcel

pytestmark = pytest.mark.django_db(transaction=True)


def publish_private(kind=Parcel):
    with transaction.atomic():
        outbox.publish(kind(1, "private"), dedup_key="once", key="private", headers={"x-note": "private"})


def new_pruner():
    return retention.Pruner(retention.expired_rows(get_catalog()), Store(connection).lend)


@pytest.mark.parametrize("kind", [Parcel, Job])
@pytest.mark.parametrize("seconds", [0, 3_600])
def test_only_what_deduplication_needs_outlasts_the_retention(configure, kind, seconds):
    configure(RETENTION_SECONDS=seconds)
    publish_private(kind)
    rows.update(last_error="private", correlation_id="private")
    drain_outbox()
    if seconds:
        assert not list(new_pruner().messages())
        rows.update(due_at=timezone.now() - timedelta(hours=2))
        assert manage("outbox_prune", "--dry-run", "--json").json["payloads"] == 1
        assert "private" in rows.get().payload
        assert "(only the payloads)" in manage("outbox_prune").out
        assert manage("outbox_prune", "--json").json["payloads"] == 0

    assert "private" not in str(rows.values().get())
    assert rows.get().lane is None
    publish_private(kind)
    assert rows.count() == rows.delivered().count() == 1


def test_a_row_without_its_payload_is_never_sent_again(configure, admin_client):
    configure(RETENTION_SECONDS=0)
    publish_private()
    drain_outbox()
    row = rows.get()

    assert operations.replay(rows.all()) == 0
    with (store := Store(connection)).transaction():
        assert copy_to(store, "other", [row.id]) == []
    page = admin_client.get(reverse("admin:dirthara_messaging_outboxmessage_change", args=[row.id]))
    assert "The payload is not kept." in page.text
    assert manage("outbox_inspect", "--id", str(row.message_id)).code == 0


def test_a_delivered_row_is_left_until_its_batch_is_settled_or_its_lease_ends(configure):
    configure(RETENTION_SECONDS=0)
    OutboxMessageFactory(delivered=True, processing=True, due_at=timezone.now() - timedelta(minutes=5))
    pruner = new_pruner()
    assert sum(batch.deleted for batch in pruner.messages()) == 0
    rows.update(lease_until=timezone.now() - timedelta(seconds=1))
    assert sum(batch.deleted for batch in pruner.messages()) == 1


def test_a_batch_of_large_payloads_is_cut_short(configure):
    configure(RETENTION_SECONDS=0)
    fill(25, "delivered")
    rows.update(size=prune.PRUNE_BATCH_BYTES // 10)
    assert [batch.deleted for batch in new_pruner().messages()] == [10, 10, 5]
