"""The peers that run on Django. `candidates` are the documented settings that `peer-settings` tries.

Each keeps normal durability and runs as one process. `backlog` is what it drains in about two seconds.
"""

from dataclasses import dataclass

from django.core.management import call_command

from ..harness.arrivals import arrived, payload
from .base import DjangoContender


def receive(body):
    arrived.append(body["order_id"])


class Jaiminho(DjangoContender):
    name = "django-jaiminho"
    requirements = ["django-jaiminho==2.2.1"]
    backlog = 2_000
    candidates = [{"sign": False, "delete": delete} for delete in (False, True)]
    unsettled_sql = "SELECT count(*) FROM jaiminho_event WHERE sent_at IS NULL"

    def __init__(self, database, sign, delete):
        # Its other strategy sends from the request and stores nothing beforehand, so a crash loses the message.
        config = {
            "PUBLISH_STRATEGY": "keep-order",
            "SIGN_EVENTS": sign,
            "VERIFY_EVENTS_SIGNATURE": sign,
            "DELETE_AFTER_SEND": delete,
        }
        self.set_up(database, ["jaiminho"], JAIMINHO_CONFIG=config)
        from jaiminho.send import save_to_outbox

        self._send = save_to_outbox(receive)

    def publish(self, number):
        self._send(payload(number))

    def drain(self):
        call_command("events_relay")


class ReliableOutbox(DjangoContender):
    name = "django-reliable-outbox"
    requirements = ["django-reliable-outbox==0.1.1"]
    django = "Django~=6.0.0"
    backlog = 4_000
    candidates = [{"batch": batch, "threads": threads} for threads in (1, 2, 4) for batch in (250, 50, 1_000)]
    unsettled_sql = "SELECT count(*) FROM reliable_outbox_outboxmessage WHERE status <> 'delivered'"

    def __init__(self, database, batch, threads):
        self.set_up(database, ["reliable_outbox"], RELIABLE_OUTBOX={"BATCH_SIZE": batch})
        import reliable_outbox

        reliable_outbox.handler("order")(lambda envelope: receive(envelope.payload))
        self._publish, self._threads = reliable_outbox.publish, threads

    def publish(self, number):
        self._publish("order", payload(number))

    def drain(self):
        call_command("outbox_worker", burst=True, concurrency=self._threads)


@dataclass(frozen=True)
class OrderPlaced:
    order_id: int
    customer: str
    note: str
    cents: int


class DomainEvents(DjangoContender):
    name = "django-domain-events"
    requirements = ["django-domain-events==0.14.1"]
    backlog = 1_000
    candidates = [{"batch": batch} for batch in (500, 50)]
    unsettled_sql = "SELECT count(*) FROM django_domain_events_deliveryrecord WHERE status <> 'succeeded'"

    def __init__(self, database, batch):
        apps = ["django.contrib.contenttypes", "django.contrib.auth", "django_domain_events"]
        self.set_up(database, apps, DJANGO_DOMAIN_EVENTS={"BATCH_SIZE": batch})
        import django_domain_events as events

        events.event(name="benchmark.order")(OrderPlaced)
        events.receiver(OrderPlaced, key="benchmark.receive")(lambda order: arrived.append(order.order_id))
        self._fire = events.fire

    def publish(self, number):
        self._fire(OrderPlaced(**payload(number)))

    def drain(self):
        call_command("deliver_events", once=True)


class Procrastinate(DjangoContender):
    name = "procrastinate"
    requirements = ["procrastinate[django]==3.10.0"]
    backlog = 1_000
    candidates = [
        {"concurrency": concurrency, "delete_jobs": delete}
        for concurrency in (10, 1, 50)
        for delete in ("never", "successful")
    ]
    unsettled_sql = "SELECT count(*) FROM procrastinate_jobs WHERE status <> 'succeeded'"

    def __init__(self, database, **worker_options):
        self.set_up(database, ["procrastinate.contrib.django"])
        from procrastinate.contrib.django import app

        # A coroutine spares it a hop to a thread for each job.
        @app.task(name="order")
        async def task(body):
            receive(body)

        self._app, self._task, self._worker_options = app, task, worker_options

    def publish(self, number):
        self._task.defer(body=payload(number))

    def drain(self):
        with self._app.replace_connector(self._app.connector.get_worker_connector()) as app:
            app.run_worker(wait=False, listen_notify=False, install_signal_handlers=False, **self._worker_options)
