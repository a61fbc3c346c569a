import asyncio
from dataclasses import dataclass

import pytest
from asgiref.sync import async_to_sync
from django.db import IntegrityError, connection, transaction
from django.db.transaction import TransactionManagementError
from django.test.utils import CaptureQueriesContext

from dirthara_messaging import publish
from dirthara_messaging.cqrs import (
    command_bus,
    command_handler,
    event_bus,
    projection_handler,
    query_bus,
    query_handler,
)
from dirthara_messaging.exceptions import (
    HandlerNotFound,
    InvalidMessageType,
    InvalidOption,
    RouteNotFound,
    TransactionRequired,
)
from dirthara_messaging.models import IdempotencyRecord, OutboxMessage
from dirthara_messaging.testing import drain_outbox, fake_messages
from dirthara_messaging.testing.stores import at_once
from tests.testapp.messages import Parcel
from tests.testapp.models import Effect

from .app.commands import Placed, PlaceOrder, Shipped, place_order, script
from .app.models import Order
from .support import rolled_back, stored

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("shop")]


@dataclass
class Do:
    number: int = 1


def counts():
    return Order.objects.count(), OutboxMessage.objects.count(), IdempotencyRecord.objects.count()


def test_a_command_needs_no_settings(settings):
    del settings.DIRTHARA_MESSAGING

    assert command_bus.dispatch(PlaceOrder("a")) == Order.objects.get()
    assert counts() == (1, 1, 1)


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("key", ["a", None])
def test_key_writes_and_events_roll_back_together(key):
    with rolled_back():
        command_bus.dispatch(PlaceOrder(key))
    script.steps = "fail"
    with pytest.raises(RuntimeError):
        command_bus.dispatch(PlaceOrder(key))
    with transaction.atomic():
        with pytest.raises(RuntimeError):
            command_bus.dispatch(PlaceOrder(key))
        Effect.objects.create(number=1)

    assert counts() == (0, 0, 0)
    assert Effect.objects.count() == 1


@pytest.mark.django_db(transaction=True)
def test_a_nested_command_that_fails_leaves_nothing_when_the_outer_one_catches_it():
    @command_handler
    def outer(command: Do) -> None:
        script.steps = "fail"
        with pytest.raises(RuntimeError):
            command_bus.dispatch(PlaceOrder("inner", "lost"))
        script.steps = ""
        event_bus.dispatch(Shipped())

    command_bus.dispatch(Do())

    assert (counts(), stored()) == ((0, 1, 0), ["Shipped"])
    assert at_once(1, lambda _: command_bus.dispatch(PlaceOrder("inner")).sku) == ["tea"]


def test_a_nested_command_rolls_back_with_the_outer_one():
    @command_handler
    def outer(command: Do) -> None:
        command_bus.dispatch(PlaceOrder("inner"))
        raise RuntimeError

    with pytest.raises(RuntimeError):
        command_bus.dispatch(Do())
    assert counts() == (0, 0, 0)


def test_a_handler_that_swallows_a_database_error_does_not_pass_for_a_success():
    @command_handler
    def swallow(command: Do) -> None:
        order = Order.objects.create()
        with pytest.raises(IntegrityError):
            Order.objects.create(pk=order.pk)

    with pytest.raises(TransactionManagementError, match="swallow returned from a broken transaction"):
        command_bus.dispatch(Do())
    assert counts() == (0, 0, 0)


@pytest.mark.django_db(transaction=True)
def test_commands_that_read_and_then_write_run_side_by_side():
    @command_handler
    def read_then_write(command: Do) -> None:
        Effect.objects.count()
        Effect.objects.create(number=command.number)

    assert at_once(4, lambda n: [command_bus.dispatch(Do(n)) for _ in range(10)]) == [[None] * 10] * 4
    assert Effect.objects.count() == 40


def test_each_call_gets_its_own_instance_of_a_class():
    @command_handler
    class Counting:
        calls = 0

        def __call__(self, command: Do) -> int:
            self.calls += 1
            return self.calls

    assert [command_bus.dispatch(Do()) for _ in range(2)] == [1, 1]


def test_an_async_handler_runs_inside_the_transaction():
    @command_handler
    async def place(command: Do) -> Order:
        order = await Order.objects.acreate()
        order.record_event(Placed())
        await asyncio.sleep(0)
        if command.number < 0:
            raise RuntimeError
        return order

    with pytest.raises(RuntimeError):
        async_to_sync(command_bus.adispatch)(Do(-1))
    assert async_to_sync(command_bus.adispatch)(Do()) == Order.objects.get()
    assert stored() == ["Placed"]


def test_concurrent_coroutines_with_one_key_make_one_order():
    async def send_all():
        return await asyncio.gather(*(command_bus.adispatch(PlaceOrder("a")) for _ in range(4)))

    assert async_to_sync(send_all)() == [Order.objects.get()] * 4


def test_a_query_runs_sync_or_async_and_opens_no_transaction():
    @query_handler
    def count(query: Do) -> int:
        with pytest.raises(TransactionRequired):
            publish(Parcel(1))
        return Order.objects.count()

    @query_handler
    async def count_async(query: Placed) -> int:
        return await Order.objects.acount()

    Order.objects.create()
    asks = [query_bus.ask, async_to_sync(query_bus.aask)]
    assert [ask(query) for ask in asks for query in (Do(), Placed())] == [1] * 4


def test_an_unhandled_class_gets_an_error_that_says_what_to_do():
    class Rush(PlaceOrder):
        pass

    for send, value, text in [
        (command_bus.dispatch, Do(), "Do has no handler. Write a @command_handler"),
        (query_bus.ask, Do(), "Write a @query_handler"),
        (command_bus.dispatch, PlaceOrder, "is a class"),
        (command_bus.dispatch, Rush("a"), "does not cover its subclasses"),
        (query_bus.ask, PlaceOrder("a"), "is a command, not a query"),
    ]:
        with pytest.raises(HandlerNotFound, match=text):
            send(value)


@pytest.mark.django_db(databases=["default", "other"])
def test_using_chooses_the_database_of_the_transaction_the_key_and_the_events(configure):
    @dataclass
    class Elsewhere:
        def idempotency_key(self):
            return 1

    @command_handler(using="other")
    def place(command: Elsewhere) -> Order:
        order = Order.objects.using("other").create()
        order.record_event(Placed())
        return order

    with pytest.raises(InvalidOption, match='"other" has no outbox'):
        command_bus.dispatch(Elsewhere())
    configure(DATABASES=["default", "other"])

    assert command_bus.dispatch(Elsewhere()) == command_bus.dispatch(Elsewhere()) == Order.objects.using("other").get()
    assert (counts(), stored("other")) == ((0, 0, 0), ["Placed"])


@pytest.mark.django_db(transaction=True)
def test_a_key_adds_two_statements_and_the_bus_only_mysqls_savepoint():
    def statements(action):
        with CaptureQueriesContext(connection) as queries:
            action()
        return len(queries)

    @transaction.atomic
    def by_hand():
        event_bus.dispatch(Placed(Order.objects.create().id))

    base = statements(by_hand) + (2 if connection.vendor == "mysql" else 0)
    assert statements(lambda: command_bus.dispatch(PlaceOrder(None))) == base
    assert statements(lambda: command_bus.dispatch(PlaceOrder("a"))) == base + 2
    with transaction.atomic():
        unkeyed = statements(lambda: command_bus.dispatch(PlaceOrder(None)))
        extra = statements(lambda: command_bus.dispatch(PlaceOrder("b"))) - unkeyed
    assert extra == (3 if connection.vendor == "mysql" else 2)


def test_what_a_command_causes_carries_one_correlation_id():
    @command_handler
    def ship(command: Do) -> None:
        event_bus.dispatch(Shipped())

    @projection_handler("shipping")
    def on_placed(event: Placed) -> None:
        command_bus.dispatch(Do())

    command_bus.dispatch(PlaceOrder("a"))
    drain_outbox()
    command_bus.dispatch(Do())
    with transaction.atomic():
        publish(Parcel(1))

    placed, shipped, unrelated, plain = OutboxMessage.objects.order_by("id")
    chain = placed.headers["correlation_id"]
    assert placed.headers == {"correlation_id": chain, "causation_id": chain}
    assert shipped.headers == {"correlation_id": chain, "causation_id": str(placed.message_id)}
    assert unrelated.headers["correlation_id"] != chain
    assert plain.headers == {}


def test_a_handler_is_tested_by_a_plain_call_or_with_fakes(configure):
    order = place_order(PlaceOrder("a"))
    assert order.pull_domain_events() == [Placed(order.id)]

    configure(IDEMPOTENCY={"STORE": "memory"})
    with fake_messages() as fake:
        order = command_bus.dispatch(PlaceOrder("a"))
        assert command_bus.dispatch(PlaceOrder("a")) == order
    assert fake.published == [Placed(order.id)]
    assert counts() == (2, 0, 0)


def test_a_command_and_an_event_on_each_others_bus_are_refused(db):
    class Book: ...

    class Booked: ...

    @command_handler
    def book(command: Book) -> None: ...

    @projection_handler("calendar")
    def show(event: Booked) -> None: ...

    with transaction.atomic(), pytest.raises(InvalidMessageType, match=r"command_bus\.dispatch"):
        event_bus.dispatch(Book())
    with pytest.raises(HandlerNotFound, match=r"event_bus\.dispatch"):
        command_bus.dispatch(Booked())
    with pytest.raises(RouteNotFound, match=r"event_bus\.dispatch"):
        publish(Booked())
