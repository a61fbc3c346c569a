from dataclasses import dataclass
from decimal import Decimal
from uuid import UUID, uuid4

import pydantic
import pytest
from django.db.models import QuerySet

from dirthara_messaging.cqrs import AggregateRoot, command_bus, command_handler
from dirthara_messaging.cqrs.checks import validate_handlers
from dirthara_messaging.exceptions import ResultUnavailable, UnserializableResult
from dirthara_messaging.models import IdempotencyRecord

from .app.commands import Placed, PlaceOrder
from .app.models import Order, RushOrder, Ticket

pytestmark = pytest.mark.django_db
MISSING = object()


@dataclass
class Receipt:
    order: Order
    total: Decimal


class Cart(AggregateRoot):
    def __init__(self, id: int) -> None:
        self.id = id


def handle(annotation, make):
    def handler(command):
        Order.objects.create(sku="effect")
        return make()

    handler.__annotations__ = {"command": PlaceOrder} | ({} if annotation is MISSING else {"return": annotation})
    command_handler(handler)


def send():
    return command_bus.dispatch(PlaceOrder("a"))


@pytest.mark.parametrize(
    ("annotation", "make"),
    [
        (None, lambda: None),
        (UUID, uuid4),
        (Order, lambda: RushOrder.objects.create()),
        (Order | None, lambda: None),
        (Order | Ticket | str, lambda: Ticket.objects.create()),
        (tuple[Order, bool], lambda: Order.objects.get_or_create(sku="x")),
        (list[Ticket], lambda: [Ticket.objects.create()]),
        (Receipt, lambda: Receipt(Order.objects.create(), Decimal("1.10"))),
        (MISSING, lambda: Order.objects.create()),
        (MISSING, lambda: {"id": 1}),
    ],
)
def test_a_duplicate_gets_an_equal_result_of_the_same_type(annotation, make):
    handle(annotation, make)
    first, second = send(), send()

    assert (second, type(second)) == (first, type(first))
    assert Order.objects.filter(sku="effect").count() == 1


class Total:
    def __init__(self, amount: Decimal) -> None:
        self.amount = amount


class TotalModel(pydantic.BaseModel):
    amount: Decimal


@pytest.mark.parametrize("cls", [Total, TotalModel])
def test_a_stored_number_keeps_its_digits(cls):
    handle(cls, lambda: cls(amount=Decimal("999999999999.99999")))
    assert str(send().amount) == str(send().amount) == "999999999999.99999"
    IdempotencyRecord.objects.update(result='{"amount": 999999999999.99990}')
    assert str(send().amount) == "999999999999.99990"


def test_a_plain_aggregate_can_be_the_result():
    def make():
        (cart := Cart(7)).record_event(Placed())
        return cart

    handle(Cart, make)
    assert send().id == send().id == 7


@pytest.mark.parametrize(
    ("annotation", "make"),
    [
        (int, lambda: "seven"),
        (Order, lambda: Order()),
        (list[Ticket], lambda: [Ticket()]),
        (MISSING, uuid4),
        (float, lambda: float("nan")),
        (str, lambda: "x" * 1_000_000),
    ],
)
def test_a_result_that_cannot_be_kept_commits_nothing(annotation, make):
    handle(annotation, make)
    with pytest.raises(UnserializableResult, match="handler cannot be kept"):
        send()
    assert (Order.objects.count(), IdempotencyRecord.objects.count()) == (0, 0)


def test_an_annotation_that_cannot_be_kept_stops_start_up():
    handle(QuerySet[Order], Order.objects.all)
    with pytest.raises(UnserializableResult, match="queryset"):
        validate_handlers()


@pytest.mark.parametrize(
    ("annotation", "make"), [(Order, Order.objects.get), (list[Order], lambda: [Order.objects.get()])]
)
def test_a_deleted_result_is_named_and_the_command_is_not_repeated(annotation, make):
    handle(annotation, make)
    send()
    Order.objects.all().delete()

    with pytest.raises(ResultUnavailable, match="already ran"):
        send()
    assert not Order.objects.exists()


class ReadsGoToAReplica:
    def db_for_read(self, model, **hints):
        return "other"


def test_a_duplicate_never_asks_a_replica(shop, settings):
    # This test may not touch the database "other".
    settings.DATABASE_ROUTERS = [ReadsGoToAReplica()]
    assert send() == send()
