"""The main job, with real dispatcher processes."""

import signal
from collections import defaultdict

import pytest
from django.db import transaction

from dirthara_messaging import outbox, publish
from dirthara_messaging.models import OutboxMessage
from tests.support.waiting import wait_until
from tests.testapp.messages import Job, Parcel
from tests.testapp.models import Effect


def test_committed_messages_arrive_once_and_rolled_back_ones_never(broker, spawn):
    with transaction.atomic():
        outbox.publish_many(Parcel(number) for number in range(20_000))
    with transaction.atomic():
        outbox.publish_many(Parcel(-number) for number in range(1, 2_000))
        transaction.set_rollback(True)

    dispatcher = spawn("outbox_dispatch", "--once")

    assert dispatcher.wait(120) == 0
    assert broker.numbers == list(range(20_000))
    assert OutboxMessage.objects.delivered().count() == 20_000
    assert "remote (tests.testapp.transports.ScriptedTransport" in dispatcher.output
    assert "Delivered 20000, retried 0, failed 0." in dispatcher.output


def test_two_dispatchers_share_a_backlog_with_no_duplicate(broker, spawn):
    dispatchers = [spawn("outbox_dispatch", 20, f"worker-{number}") for number in (1, 2)]
    for dispatcher in dispatchers:
        dispatcher.wait_for_output("serves")
    with transaction.atomic():
        outbox.publish_many(Parcel(number, "sleep 0.002") for number in range(1_000))

    wait_until(lambda: OutboxMessage.objects.delivered().count() == 1_000)

    assert sorted(broker.numbers) == list(range(1_000))
    assert set(OutboxMessage.objects.values_list("worker", flat=True)) == {"worker-1", "worker-2"}
    assert [dispatcher.stop() for dispatcher in dispatchers] == [0, 0]


@pytest.mark.parametrize("transport", ["ScriptedTransport", "PipelinedTransport"])
def test_each_key_keeps_its_order_through_retries_and_concurrency(broker, configure, spawn, transport):
    configure(DESTINATIONS={"remote": broker.destination(transport)}, RETRY_SCHEDULE=[0, 0.05], CONCURRENCY=3)
    with transaction.atomic():
        for number in range(600):
            outbox.publish(Parcel(number, "fail 2" if number % 41 == 0 else ""), key=number % 7)
    spawn("outbox_dispatch", 25), spawn("outbox_dispatch", 25)

    wait_until(lambda: OutboxMessage.objects.delivered().count() == 600)

    by_key = defaultdict(list)
    for arrival in broker.arrivals:
        by_key[int(arrival["key"])].append(arrival["number"])
    assert by_key == {key: list(range(key, 600, 7)) for key in range(7)}


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_running_dispatcher_runs_handlers_and_says_what_it_did(broker, configure, spawn, stop):
    configure(RETRY_SCHEDULE=[0.01])
    dispatcher = spawn("outbox_dispatch").wait_for_output("local (local")
    with transaction.atomic():
        for job in (Job(1), Job(2, "fail 1"), Job(3, "permanent")):
            publish(job)

    wait_until(lambda: OutboxMessage.objects.delivered().count() == 2 and OutboxMessage.objects.failed())
    dispatcher.send_signal(stop)

    assert dispatcher.wait(10) == 0
    assert sorted(Effect.objects.values_list("number", flat=True)) == [1, 2]
    assert "Delivered 2, retried 1, failed 1." in dispatcher.output
