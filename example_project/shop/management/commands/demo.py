import logging
import shlex
import sys
import time
from datetime import timedelta
from typing import Any
from uuid import uuid4

from django.conf import settings
from django.core.management import CommandError, call_command
from django.db.models import Max
from django.test import override_settings

from dirthara_messaging.cqrs import command_bus, query_bus
from dirthara_messaging.management.base import MessagingCommand
from dirthara_messaging.models import OutboxMessage, OutboxMessageQuerySet
from dirthara_messaging.text import printable

from ...messages import PayOrder, PlaceOrder, RecentOrders
from ...models import Order
from ...services import GREYLISTING_DOMAIN, CardDeclined, CourierRefused, MailDeferred

TIMEOUT_SECONDS = 30


class Command(MessagingCommand):
    help = "Place a few orders, run the dispatcher, and show what happened to each message."

    def handle(self, *args: Any, **options: Any) -> None:
        self.heading("1. Migrating")
        call_command("migrate", verbosity=0)
        self.stdout.write(f"   {settings.DATABASES['default']['NAME']}")
        rows = OutboxMessage.objects.filter(id__gt=OutboxMessage.objects.aggregate(last=Max("id"))["last"] or 0)
        orders = Order.objects.filter(id__gt=Order.objects.aggregate(last=Max("id"))["last"] or 0)

        self.heading("2. Placing orders through the command bus")
        tea = PlaceOrder(uuid4(), "tea@shop.example", "tea", 2)
        self.place("2 x tea", tea, rows)
        self.place("the same form again", tea, rows)
        self.place("20 x teapot", PlaceOrder(uuid4(), "pots@shop.example", "pot", 20), rows)
        self.place("1 x mug, to a slow mailbox", PlaceOrder(uuid4(), f"mug@{GREYLISTING_DOMAIN}", "mug", 1), rows)
        self.place("1 x teapot, too heavy to ship", PlaceOrder(uuid4(), "pot@shop.example", "pot", 1), rows)
        with override_settings(REMIND_AFTER=timedelta(seconds=1)):
            self.place("3 x tea, never paid", PlaceOrder(uuid4(), "never@shop.example", "tea", 3, True), rows)
        self.place("2 x mug, to pay later", PlaceOrder(uuid4(), "later@shop.example", "mug", 2, True), rows)
        self.pay(orders.latest("id"), rows)

        self.heading("3. Running the dispatcher (outbox_dispatch --once)")
        self.dispatch(rows)

        self.heading("4. What happened to each message")
        for row in rows.order_by("id"):
            error = f" (after {row.last_error.splitlines()[0].rpartition('services.')[2]})" if row.last_error else ""
            line = f"{row.name:28} -> {row.destination:25} {row.state}, attempts: {row.attempts}{error}"
            self.stdout.write(f"   {printable(line)}")
        transport = settings.DIRTHARA_MESSAGING["DESTINATIONS"]["warehouse"]["TRANSPORT"]
        hint = " Set BROKER_URL to a redis:// or amqp:// URL to send to a broker." if transport == "log" else ""
        self.stdout.write(f'   The warehouse\'s transport is "{transport}".{hint}')
        if rows.pending().exists():
            raise CommandError("Some messages are not delivered yet. They are kept; check BROKER_URL and run it again.")

        self.heading("5. What became of each order")
        for order in orders.order_by("id"):
            self.stdout.write(f"   {order}: {order.status}{', reminded' if order.reminded_at else ''}")

        self.heading("6. The projection, through the query bus")
        for summary in query_bus.ask(RecentOrders(limit=orders.count())):
            self.stdout.write(f"   {summary.description:22} {summary.total:>6}")

        self.heading("Next")
        manage = shlex.join([sys.executable, str(settings.ROOT / "manage.py")])
        self.stdout.write(f"   {manage} createsuperuser\n   {manage} runserver")
        self.stdout.write(
            "   Then open the admin at http://127.0.0.1:8000/admin/ and the shop at http://127.0.0.1:8000/"
        )
        self.stdout.write(f"   To deliver what you order there:\n   {manage} outbox_dispatch --reload")

    def heading(self, text: str) -> None:
        self.stdout.write(self.style.MIGRATE_HEADING(f"\n{text}"))

    def place(self, label: str, command: PlaceOrder, rows: OutboxMessageQuerySet) -> None:
        before = rows.count()
        try:
            result = str(command_bus.dispatch(command))
        except CardDeclined:
            result = "card declined, rolled back"
        self.stdout.write(f"   {label:30} {result}; {rows.count() - before} new rows in the outbox")

    def pay(self, order: Order, rows: OutboxMessageQuerySet) -> None:
        reminders = rows.filter(name="shop.RemindToPay")
        before = reminders.count()
        command_bus.dispatch(PayOrder(order.reference))
        self.stdout.write(f"   {'paying for it':30} {order}; {before - reminders.count()} reminder cancelled")

    def dispatch(self, rows: OutboxMessageQuerySet) -> None:
        """--once takes what is due and exits, and a retry comes due about a second later."""
        # The mail and the courier that are meant to fail would log a traceback. Any other error still does.
        logger = logging.getLogger("dirthara_messaging")
        expected = MailDeferred.__name__, CourierRefused.__name__
        logger.addFilter(lambda record: not any(name in record.getMessage() for name in expected))
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            try:
                call_command("outbox_dispatch", "--once", verbosity=0)
            except CommandError as error:
                self.stdout.write(f"   {error}")
            delivered, waiting = rows.exclude(delivered_at=None).count(), rows.pending()
            self.stdout.write(f"   {delivered} delivered, {rows.failed().count()} failed, {waiting.count()} waiting")
            if not waiting.filter(destination="local").exists() or time.monotonic() > deadline:
                return
            time.sleep(1.5)
