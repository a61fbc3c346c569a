import threading
from dataclasses import dataclass

import pytest
from django.db import connection, transaction

from dirthara_messaging import outbox
from dirthara_messaging.cqrs import event_bus, projection_handler
from dirthara_messaging.exceptions import InvalidMessageType, InvalidOption, TransactionRequired
from dirthara_messaging.testing import drain_outbox, fake_messages
from dirthara_messaging.testing.stores import at_once
from tests.outbox.claims import claim, deliver
from tests.support.outbox import effects, rows
from tests.testapp.messages import Job
from tests.testapp.models import Effect

pytestmark = pytest.mark.django_db


@dataclass(frozen=True)
class Opened:
    number: int


@dataclass(frozen=True)
class Closed:
    number: int


@transaction.atomic
def dispatch(*events, **options):
    for event in events:
        event_bus.dispatch(event, **options)


def record(event: Opened | Closed) -> None:
    Effect.objects.create(number=event.number)


def test_each_destination_and_projection_gets_a_row_under_one_id(configure):
    configure(EVENTS={Opened: ["remote"]})
    projection_handler("a")(record), projection_handler("b")(record)
    dispatch(Opened(1), key=7, headers={"tenant": "x"})

    assert sorted(row.destination for row in rows.all()) == ["projection:a", "projection:b", "remote"]
    assert len({(row.message_id, row.key, row.headers["tenant"]) for row in rows.all()}) == 1


def test_the_wildcard_takes_only_events_that_are_not_listed(configure):
    configure(EVENTS={Opened: [], "*": ["remote"]})
    dispatch(Opened(1), Closed(2))

    assert [envelope.name for envelope in drain_outbox()] == ["tests.Closed"]


def test_an_event_with_no_receiver_is_kept_as_delivered():
    dispatch(Opened(1))
    assert "No destination or projection" in rows.delivered().get().last_error


def test_what_is_no_event_or_has_no_transaction_is_refused():
    for wrong in (Opened, Job(1)):
        with pytest.raises(InvalidMessageType):
            dispatch(wrong)
    with pytest.raises(TransactionRequired):
        event_bus.dispatch(Opened(1))
    assert not rows.exists()


def test_a_projections_handlers_run_by_falling_priority_in_one_transaction():
    for priority in (0, 5, -1):

        @projection_handler("a", priority=priority)
        def handler(event: Opened, priority=priority) -> None:
            Effect.objects.create(number=priority)
            if event.number < 0 and priority < 0:
                raise RuntimeError

    dispatch(Opened(1), Opened(-1))
    with pytest.raises(RuntimeError):
        drain_outbox()
    assert effects() == [5, 0, -1]


def test_a_failing_projection_holds_one_key_and_no_other_projection():
    broken = True

    @projection_handler("fragile")
    def fragile(event: Opened | Closed) -> None:
        Effect.objects.create(number=-event.number)
        if broken and event.number == 1:
            raise RuntimeError

    projection_handler("sound")(record)
    dispatch(Opened(1), Closed(2), key="one")
    dispatch(Opened(3), key="other")
    with pytest.raises(RuntimeError):
        drain_outbox()
    drain_outbox()
    assert sorted(effects()) == [-3, 1, 2, 3]

    broken = False
    drain_outbox(advance=60)
    assert [number for number in effects() if number < 0] == [-3, -1, -2]


@pytest.mark.django_db(transaction=True)
def test_an_event_whose_transaction_stays_open_past_a_later_one_is_projected_once():
    projection_handler("a")(record)
    written, overtaken = threading.Event(), threading.Event()
    # SQLite has one writer, so there the later transaction waits for the open one.
    can_overtake = connection.vendor != "sqlite"

    def publish(number):
        if number == 0:
            with transaction.atomic():
                dispatch(Opened(1), key="slow")
                written.set()
                return overtaken.wait(30 if can_overtake else 0.2)
        written.wait()
        dispatch(Opened(2), key="quick")
        drain_outbox()
        seen = effects()
        overtaken.set()
        return seen

    assert at_once(2, publish)[1] == ([2] if can_overtake else [1, 2])
    drain_outbox()
    assert sorted(effects()) == [1, 2]


def test_many_events_take_one_statement_for_their_receivers_and_keep_their_order(configure, django_assert_num_queries):
    configure(EVENTS={Opened: ["remote"], Closed: []})

    @projection_handler("a")
    def project(event: Opened) -> None:
        record(event)

    with transaction.atomic(), django_assert_num_queries(2):
        event_bus.dispatch_many((cls(n) for n in range(50) for cls in (Opened, Closed)), key=7, headers={"a": "b"})

    assert rows.delivered().filter(name="tests.Closed", key="7").count() == 50
    sent = drain_outbox()
    assert effects() == list(range(50))
    assert [(each.id, each.key, each.headers) for each in sent] == [
        (str(row.message_id), "7", {"a": "b"}) for row in rows.filter(destination="projection:a").order_by("id")
    ]


@pytest.mark.parametrize("count", [1, 2_500])
@pytest.mark.parametrize("wrong", [Opened, Job(1)])
def test_many_events_are_stored_whole_or_not_at_all(configure, count, wrong):
    configure(EVENTS={Opened: ["remote"]})
    with transaction.atomic():
        with pytest.raises(InvalidMessageType):
            event_bus.dispatch_many([*map(Opened, range(count)), wrong])
        with pytest.raises(InvalidOption, match="For one, use dispatch"):
            event_bus.dispatch_many(Opened(1))
        event_bus.dispatch_many([])
        assert not rows.exists()


def test_an_event_is_cancelled_for_all_of_its_receivers_or_for_none(configure):
    configure(EVENTS={Opened: ["remote"]})
    projection_handler("a")(record)
    with transaction.atomic():
        begun = event_bus.dispatch(Opened(1))
        deliver(claim())
        waiting = event_bus.dispatch(Opened(2))
        assert (outbox.cancel(begun), outbox.cancel(waiting)) == (False, True)
    assert (drain_outbox(), effects()) == ([], [1])


def test_the_fake_records_each_event_once(configure):
    configure(EVENTS={Opened: ["remote"]})
    projection_handler("a")(record)
    with fake_messages() as fake, transaction.atomic():
        event_bus.dispatch_many([Opened(1), Closed(2)], key="k")
        assert outbox.cancel(event_bus.dispatch(Opened(3)))
    assert fake.published == [Opened(1), Closed(2)]
    assert [call.key for call in fake.calls] == ["k", "k", None]


@pytest.mark.parametrize("events", [{"a": Opened(1)}, [None], [{"number": 1}], "text", [[Opened(1)]]])
def test_plain_values_are_no_events(events):
    with transaction.atomic(), pytest.raises(InvalidMessageType, match="give dispatch_many"):
        event_bus.dispatch_many(events)
    assert not rows.exists()
