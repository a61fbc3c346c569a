"""Batch handlers and handlers without a transaction against the default, and what tenants and middleware cost."""

from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

from django.db import connection, models, transaction

from dirthara_messaging import message_handler
from dirthara_messaging.cqrs import projection_handler
from dirthara_messaging.events import event_bus

from ..contenders.outbox import ORDER, Order, Outbox, routed
from ..harness.arrivals import BenchmarkError, arrived, payload
from ..harness.bench import fill_and_drain
from ..harness.databases import VENDORS

CUSTOMERS = 1_000
DEFAULT, NOT_ATOMIC, BATCH = "default", "atomic=False", "batch"
SINGLY, SAME_UPSERT, IN_BULK = "update_or_create for each", "an upsert for each", "one upsert for the list"


def _latest_order_model():
    class LatestOrder(models.Model):
        customer = models.CharField(max_length=24, primary_key=True)
        order_id = models.IntegerField()
        cents = models.IntegerField()

        class Meta:
            app_label = "benchmark"

        def __str__(self):
            return self.customer

    with connection.schema_editor() as editor:
        editor.create_model(LatestOrder)
    return LatestOrder


class Projection(Outbox):
    """It keeps each customer's latest order. The events have no key, so each is simply written."""

    def __init__(self, database, style):
        super().__init__(database, ROUTES={}, DESTINATIONS={}, EVENTS={ORDER: []})
        self._model = model = _latest_order_model()
        # MariaDB takes no target for the conflict.
        unique = ["customer"] if connection.features.supports_update_conflicts_with_target else None

        def in_bulk(events: list[Order]) -> None:
            latest = {each.customer: each for each in events}.values()
            rows = [model(customer=each.customer, order_id=each.order_id, cents=each.cents) for each in latest]
            model.objects.bulk_create(
                rows, update_conflicts=True, unique_fields=unique, update_fields=["order_id", "cents"]
            )
            arrived.extend(each.order_id for each in events)

        def same_upsert(event: Order) -> None:
            in_bulk([event])

        def singly(event: Order) -> None:
            defaults = {"order_id": event.order_id, "cents": event.cents}
            model.objects.update_or_create(customer=event.customer, defaults=defaults)
            arrived.append(event.order_id)

        projection_handler("latest")({SINGLY: singly, SAME_UPSERT: same_upsert, IN_BULK: in_bulk}[style])

    def fill(self, numbers):
        with transaction.atomic():
            event_bus.dispatch_many([Order(**payload(number, CUSTOMERS)) for number in numbers])

    def projected(self):
        return sorted(self._model.objects.values_list("order_id", flat=True))


def _project(child, database, count, profile):
    rate = fill_and_drain(child, database, count, profile=profile)
    if child.call("projected") != list(range(count))[-CUSTOMERS:]:
        raise BenchmarkError("The projection does not hold each customer's latest order.")
    return rate


def batch_projection(bench, section):
    """A projection that takes a list and makes one upsert, against one event at a time, on the first of --databases."""
    vendor, runs = bench.options.databases[0], {}
    for style, count in {SINGLY: 2_000, SAME_UPSERT: 2_000, IN_BULK: 50_000}.items():
        database = bench.database(vendor)
        child = bench.outbox(database, kind=Projection, style=style)
        _project(child, database, 20, None)
        runs[style] = partial(_project, child, database, bench.size(count, 50), f"projection-{style}")
    title = f"A projection of {CUSTOMERS:,} rows on {VENDORS[vendor]}"
    table = section.table(title, "events/s", bench.alternate(runs), baseline=SINGLY)
    section.target(f"batch-projection: against {SINGLY}", table.ratio(IN_BULK, SINGLY), "at least", 25)


class Handled(Outbox):
    def __init__(self, database, style):
        super().__init__(database, ROUTES=routed("local"), DESTINATIONS={})

        def handle(order: Order) -> None:
            arrived.append(order.order_id)

        def handle_all(orders: list[Order]) -> None:
            arrived.extend(order.order_id for order in orders)

        message_handler(atomic=style != NOT_ATOMIC)(handle_all if style == BATCH else handle)


def handler_kinds(bench, section):
    """A handler that does nothing: the default, with atomic=False, and for a list, on the first of --databases."""
    vendor, runs = bench.options.databases[0], {}
    database = bench.database(vendor)
    for style, count in {DEFAULT: 4_000, NOT_ATOMIC: 30_000, BATCH: 30_000}.items():
        child = bench.outbox(database, kind=Handled, style=style)
        fill_and_drain(child, database, 20, profile=None)
        runs[style] = partial(fill_and_drain, child, database, bench.size(count, 50), profile=f"handler-{style}")
    section.table(
        f"A handler that does nothing on {VENDORS[vendor]}", "messages/s", bench.alternate(runs), baseline=DEFAULT
    )


_language = ContextVar("language", default="en")


def tenant():
    return "acme"


class Language:
    def on_publish(self, message, headers):
        headers["language"] = _language.get()

    @contextmanager
    def around_handler(self, envelope):
        token = _language.set(envelope.headers["language"])
        try:
            yield
        finally:
            _language.reset(token)


PLAIN, WITH_CONTEXT = "neither", "a TENANT and one middleware"
_SETTINGS = {PLAIN: {}, WITH_CONTEXT: {"TENANT": f"{__name__}.tenant", "MIDDLEWARE": [f"{__name__}.Language"]}}


def _publish(child, database, count):
    database.empty()
    return child.call("timed_publish", range(count), "publish-context")


def context(bench, section):
    """Publishing, the drain and a default handler, with a TENANT and one middleware against neither."""
    database = bench.database()
    senders = {label: bench.outbox(database, **more) for label, more in _SETTINGS.items()}
    handlers = {label: bench.outbox(database, handler_seconds=0, **more) for label, more in _SETTINGS.items()}
    for child in (*senders.values(), *handlers.values()):
        fill_and_drain(child, database, 20, profile=None)

    def compare(title, unit, children, run, count, **options):
        runs = {label: partial(run, child, database, bench.size(count, 50)) for label, child in children.items()}
        section.table(title, unit, bench.alternate(runs), baseline=PLAIN, **options)

    compare("One publish, commit excluded", "µs", senders, _publish, 3_000, scale=1e6)
    compare("Drain to a transport", "messages/s", senders, partial(fill_and_drain, profile="drain-context"), 30_000)
    compare("A default handler", "messages/s", handlers, partial(fill_and_drain, profile="handler-context"), 3_000)
