"""A sender and a receiver, each with its own database and processes, talk through a broker while all are killed."""

import pytest
from django.db import connections, transaction

from dirthara_messaging import operations, outbox

from ..support.outbox import rows
from ..support.waiting import wait_until
from ..testapp.messages import Parcel
from ..testapp.models import Effect
from .conftest import BROKERS
from .servers import KafkaMock, RabbitMQ, Redis
from .streams import KafkaTopic, RabbitQueue, RedisStream

KEYS, ROUND = 7, 300


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.django_db(transaction=True, databases=["default", "other"])
@pytest.mark.parametrize("name", BROKERS)
def test_each_effect_happens_once_and_in_key_order(name, enter, configure, spawn):
    broker = enter({"redis": Redis, "rabbitmq": RabbitMQ, "kafka": KafkaMock}[name]())
    if name == "kafka":
        stream = enter(KafkaTopic(broker.address))
    else:
        stream = enter((RedisStream if name == "redis" else RabbitQueue)(broker.url))
    # Small batches, so that a kill finds work under way.
    pace = {"LEASE_SECONDS": 2, "POLL_SECONDS": 0.05, "BATCH_SIZE": 5}
    configure(SERVICE="sender", DESTINATIONS={"remote": stream.destination(timeout=3)}, **pace)
    source = stream.source({"testapp.Parcel": "tests.testapp.messages.Job"})
    receiver = {
        "DATABASES": {"default": connections["other"].settings_dict},
        "DIRTHARA_MESSAGING": {"SERVICE": "receiver", "SOURCES": {"parcels": source}} | pace,
    }
    start = {
        "sender": lambda: spawn("outbox_dispatch"),
        "consumer": lambda: spawn("outbox_consume", "parcels", **receiver),
        "handlers": lambda: spawn("outbox_dispatch", **receiver),
    }
    running = {role: begin() for role, begin in start.items()}
    received, handled = rows.using("other"), Effect.objects.using("other")
    progress = {"sender": rows.delivered(), "broker": rows.delivered(), "consumer": received, "handlers": handled}

    total = 0
    for victim in ("sender", "consumer", "broker", "handlers"):
        with transaction.atomic():
            for number in range(total, total + ROUND):
                outbox.publish(Parcel(number), key=number % KEYS)
        wait_until(lambda: progress[victim].count() > total, 90, f"the {victim} to begin")  # noqa: B023
        total += ROUND
        if victim == "broker":
            broker.crash()
            running["consumer"].wait_for_output("is down")
            broker.start()
        else:
            running[victim].kill()
            running[victim].wait()
            running[victim] = start[victim]()
        wait_until(lambda: handled.count() >= total, 120, f"the round that killed the {victim}")  # noqa: B023

    # The broker repeats everything too.
    wait_until(lambda: rows.delivered().count() == total, 60)
    assert operations.replay(rows.all()) == total
    with transaction.atomic():
        for number in range(total, total + KEYS):
            outbox.publish(Parcel(number), key=number % KEYS)
    total += KEYS
    wait_until(lambda: received.delivered().count() >= total, 90)

    numbers = list(handled.order_by("id").values_list("number", flat=True))
    assert sorted(numbers) == list(range(total))
    for key in range(KEYS):
        of_key = [number for number in numbers if number % KEYS == key]
        assert of_key == sorted(of_key)
    assert set(rows.values_list("last_error", flat=True)) == {""}
    assert [process.stop() for process in running.values()] == [0, 0, 0]
