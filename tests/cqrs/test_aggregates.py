import copy
import pickle
from contextlib import suppress
from dataclasses import dataclass

import pytest
from asgiref.sync import async_to_sync
from django.db import connection, models, transaction
from django.db.models.signals import post_save
from django.template import Context, Template
from django.test.utils import CaptureQueriesContext, isolate_apps

from dirthara_messaging.cqrs import AggregateRoot, command_bus, command_handler, save_events
from dirthara_messaging.exceptions import ConfigurationError, InvalidOption, UnsavedEvents, UnserializableMessage
from dirthara_messaging.models import OutboxMessage

from .app.commands import Placed, Shipped
from .app.models import Order, RushOrder, Ticket
from .support import rolled_back, stored, stored_ids

pytestmark = pytest.mark.django_db


@dataclass
class Run:
    work: object


@dataclass(frozen=True)
class Cart(AggregateRoot):
    id: int | None = None


@pytest.fixture
def in_command():
    @command_handler
    def run(command: Run):
        return command.work()

    return lambda work: command_bus.dispatch(Run(work))


def holding(aggregate, *numbers):
    for number in numbers or (0,):
        aggregate.record_event(Placed(number))
    return aggregate


def keys():
    return list(OutboxMessage.objects.order_by("id").values_list("key", flat=True))


def test_save_and_delete_write_the_events_once_under_the_aggregates_identity():
    order = holding(RushOrder(), 1, 2)
    order.save()
    order.save()
    async_to_sync(holding(Order.objects.get(), 3).asave)()
    key = f"cqrsapp.Order:{order.pk}"
    holding(order, 4).delete()

    assert (stored_ids(), keys()) == ([1, 2, 3, 4], [key] * 4)


@pytest.mark.parametrize("real", [pytest.param(True, marks=pytest.mark.django_db(transaction=True)), False])
def test_a_save_that_was_rolled_back_writes_its_events_when_tried_again(real):
    order = holding(Order(), 1)
    with transaction.atomic():
        order.save()
        with rolled_back():
            holding(order, 2).save()
            holding(order, 3).save()
        assert stored_ids() == [1]
    with rolled_back():
        holding(order, 4).save()
    order.save()
    order.save()

    assert stored_ids() == [1, 2, 3, 4]


@pytest.mark.django_db(transaction=True)
def test_commit_hooks_that_save_again_or_raise_repeat_no_event():
    order = holding(Order())
    with suppress(ZeroDivisionError), transaction.atomic():
        transaction.on_commit(order.save)
        transaction.on_commit(lambda: 1 / 0)
        order.save()
    order.save()

    assert stored() == ["Placed"]


def test_an_event_that_is_refused_takes_the_row_with_it_and_stays_recorded():
    order = holding(Order(), 1, "not a number")
    with transaction.atomic():
        with pytest.raises(UnserializableMessage):
            order.save()
        assert (Order.objects.count(), stored()) == (0, [])
    assert order.pull_domain_events() == [Placed(1), Placed("not a number")]


def test_an_event_from_a_signal_receiver_is_written_by_that_save():
    def receiver(instance, **kwargs):
        holding(instance, instance.pk)

    post_save.connect(receiver, sender=Order)
    try:
        assert [Order.objects.create().pk] == stored_ids()
    finally:
        post_save.disconnect(receiver, sender=Order)


def test_a_protected_delete_leaves_the_transaction_usable():
    order = Ticket.objects.create(order=Order.objects.create()).order
    with transaction.atomic():
        with pytest.raises(models.ProtectedError):
            holding(order).delete()
        assert stored() == []


def test_a_command_writes_the_events_of_each_aggregate_that_it_saves_or_returns(in_command):
    def work():
        holding(Order(pk=1), 1).save()
        holding(Cart(2), 2).save_events()
        return holding(Order.objects.create(pk=3), 3), holding(Cart(), 4)

    in_command(work)
    assert stored_ids() == [1, 2, 3, 4]
    assert keys() == ["cqrsapp.Order:1", "tests.Cart:2", "cqrsapp.Order:3", "tests.Cart"]


def saved_in_a_savepoint_that_rolls_back():
    with rolled_back():
        holding(Order()).save()


@pytest.mark.parametrize(
    "work",
    [
        lambda: holding(Order.objects.create()) and None,
        lambda: holding(Cart(1)) and None,
        lambda: holding(Ticket()),
        lambda: Order.objects.bulk_create([holding(Order())]) and None,
        lambda: Order.objects.bulk_update([holding(Order.objects.create())], ["sku"]),
        lambda: holding(Order.objects.create()).refresh_from_db(),
        saved_in_a_savepoint_that_rolls_back,
    ],
    ids=["model", "plain", "no row", "bulk_create", "bulk_update", "refresh", "savepoint"],
)
def test_inside_a_command_no_event_is_dropped_silently(in_command, work):
    with pytest.raises(UnsavedEvents):
        in_command(work)
    assert (Order.objects.count(), stored()) == (0, [])


def test_after_a_bulk_operation_events_are_saved_or_pulled(in_command):
    def work():
        saved, dropped = Ticket.objects.bulk_create([holding(Ticket(), 1), holding(Ticket(), 2)])
        saved.save_events()
        dropped.pull_domain_events()

    in_command(work)
    assert stored_ids() == [1]


def test_what_a_failed_command_recorded_is_gone_from_an_aggregate_that_outlives_it(in_command):
    def outer():
        order = holding(Order.objects.create())
        with suppress(ZeroDivisionError):
            in_command(lambda: [order.record_event(Shipped()), order.save(), 1 / 0])
        return order

    in_command(outer)
    assert stored() == ["Placed"]


def test_outside_a_command_a_full_refresh_drops_events_and_a_partial_one_does_not():
    Order.objects.create(sku="tea")
    order = holding(Order.objects.defer("sku").get(), 1)
    assert order.sku == "tea"
    order.save()
    holding(order, 2).refresh_from_db()
    order.save()

    assert stored_ids() == [1]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda order: pickle.loads(pickle.dumps(order))])
def test_a_copy_takes_only_the_unsaved_events(clone):
    (order := holding(Order(), 1)).save()
    assert clone(holding(order, 2)).pull_domain_events() == [Placed(2)] == order.pull_domain_events()


def test_a_template_cannot_delete_an_aggregate_or_take_its_events():
    order = holding(Order.objects.create())
    source = "{{ order.delete }}{{ order.save }}{{ order.pull_domain_events }}{{ order.save_events }}"

    assert Template(source).render(Context({"order": order})) == ""
    assert (Order.objects.count(), order.pull_domain_events()) == (1, [Placed()])


@isolate_apps("tests.cqrs.app")
def test_the_wrong_order_of_bases_is_refused():
    with pytest.raises(ConfigurationError, match=r"List it first: class Wrong\(AggregateRoot"):

        class Wrong(models.Model, AggregateRoot):  # noqa: DJ008
            class Meta:
                app_label = "cqrsapp"


@pytest.mark.parametrize("returned", [False, True])
def test_the_events_of_many_aggregates_are_written_together(in_command, returned):
    carts = [holding(Cart(number), 2 * number, 2 * number + 1) for number in range(1, 101)]
    with transaction.atomic(), CaptureQueriesContext(connection) as queries:
        in_command(lambda: [*carts, carts[0]]) if returned else save_events(iter([*carts, carts[0]]))
    assert len([query for query in queries if not returned or "SAVEPOINT" not in query["sql"]]) == 1
    assert stored_ids() == list(range(2, 202))
    assert keys() == [cart.aggregate_key() for cart in carts for _ in range(2)]
    assert not any(cart.pull_domain_events() for cart in carts)


def test_many_aggregates_keep_their_events_after_a_refusal_or_a_rollback():
    orders = [holding(Order.objects.create(), number) for number in range(3)]
    with transaction.atomic():
        with pytest.raises(UnserializableMessage):
            save_events([*orders, holding(Cart(1), object())])
        for wrong in (orders[0], [*orders, "order"]):
            with pytest.raises(InvalidOption):
                save_events(wrong)
        with rolled_back():
            save_events(orders)
        assert stored() == []
        save_events(orders)
    assert stored_ids() == [0, 1, 2]
