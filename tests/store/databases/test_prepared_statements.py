"""With these options PostgreSQL prepares every statement, so each must stand alone and type its parameters."""

from collections import deque

import pytest
from django.db import transaction

from dirthara_messaging import operations, outbox
from dirthara_messaging.cqrs import command_bus, command_handler, projection_handler
from dirthara_messaging.schema import Phase
from dirthara_messaging.testing.factories import OutboxMessageFactory
from tests.cqrs.app.commands import PlaceOrder, place_order
from tests.inbox.test_inbox import ListReader
from tests.support.commands import manage
from tests.support.databases import default_database
from tests.support.outbox import commit, effects, rows, wait_for_deliveries
from tests.support.traffic import assert_traffic_arrives, publish_traffic
from tests.support.waiting import wait_until
from tests.testapp.messages import Job, Parcel
from tests.transports.helpers import JOBS, event

pytestmark = pytest.mark.only_on("postgresql")


@pytest.fixture(autouse=True)
def _prepare_everything(transactional_db):
    with default_database(OPTIONS={"server_side_binding": True, "prepare_threshold": 0}):
        yield


def succeed(*arguments):
    result = manage(*arguments)
    assert result.code == 0, result


def test_a_dispatcher_delivers_retries_and_tidies(broker, configure, spawn):
    configure(RETRY_SCHEDULE=[0], RETENTION_SECONDS=3_600)
    expired = OutboxMessageFactory(delivered=True, due_at="2020-01-01T00:00Z")
    broker.go_down()
    publish_traffic(3, script="fail 1")
    publish_traffic(57, start=3)

    dispatcher = spawn("outbox_dispatch").wait_for_output("the test broker is down")
    wait_until(lambda: not rows.filter(id=expired.id).exists())
    broker.come_back()

    assert_traffic_arrives(broker, 60)
    commit([Job(-1, "permanent"), Job(-2), Job(-3)], key="k")
    wait_until(lambda: rows.filter(phase=Phase.HELD).count() == 2)
    assert operations.discard(rows.failed()) == 1
    wait_for_deliveries(122)
    assert dispatcher.stop() == 0
    assert "is failing" not in dispatcher.output
    assert "django.db" not in dispatcher.output


def test_repairs_readiness_and_pruning(broker):
    OutboxMessageFactory.create_batch(2, message=Job(1), key="k", failed=True)
    OutboxMessageFactory(message=Job(2), stale=True)
    OutboxMessageFactory(message=Parcel(3), key="stranded", phase=Phase.HELD)
    with transaction.atomic():
        outbox.publish(Job(4), delay=3_600, dedup_key="once")
    assert "the backlog needs a person" in manage("outbox_ready").err

    succeed("outbox_inspect")
    succeed("outbox_retry", "--all")
    succeed("outbox_recover_stale")
    assert operations.send_now(rows.all()) == 1
    succeed("outbox_dispatch", "--once")
    assert (sorted(effects()), broker.numbers) == ([1, 1, 2, 4], [3])
    succeed("outbox_ready")

    succeed("outbox_replay", "--all")
    assert rows.pending().count() == 5
    succeed("outbox_dispatch", "--once")
    succeed("outbox_prune", "--older-than", "0s", "--noinput")
    assert rows.filter(deduplicated=False).count() == 0


def test_the_admins_pages(admin_client):
    for state in ("delivered", "processing", "stale", "failed"):
        row = OutboxMessageFactory(message=Job(1), key=state, **{state: True})
    pages = ["", "?q=failed", f"?q={row.message_id}", "overview/", f"{row.id}/change/"]
    replies = [admin_client.get(f"/admin/dirthara_messaging/outboxmessage/{page}", follow=True) for page in pages]
    assert [(reply.status_code, b"local" in reply.content) for reply in replies] == [(200, True)] * len(pages)


def test_the_inbox_a_rebuild_and_idempotency_keys(configure, monkeypatch):
    configure(SOURCES={"till": {"TRANSPORT": ListReader, "TYPES": JOBS}})
    monkeypatch.setattr(ListReader, "waiting", deque([*map(event, range(20)), b"{", event(20, type="other")]))
    succeed("outbox_consume", "till", "--once")
    succeed("outbox_dispatch", "--once")
    assert effects() == list(range(20))

    @projection_handler("totals")
    def count(job: Job) -> None: ...

    succeed("outbox_replay", "--to", "projection:totals")
    assert rows.filter(destination="projection:totals").count() == 20

    command_handler(place_order)
    assert command_bus.dispatch(PlaceOrder("key")) == command_bus.dispatch(PlaceOrder("key"))
