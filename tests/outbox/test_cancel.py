"""What cancel() and replace_key do to rows in each state."""

from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from uuid import UUID, uuid4

import pytest
import time_machine
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from dirthara_messaging import operations, outbox
from dirthara_messaging.exceptions import InvalidOption, TransactionRequired
from dirthara_messaging.schema import Phase
from dirthara_messaging.store import Store
from dirthara_messaging.store.claim import Claimer
from dirthara_messaging.store.due import Scope
from dirthara_messaging.store.probe import Place
from dirthara_messaging.store.replaced import drop_replaced
from dirthara_messaging.testing import drain_outbox, fake_messages
from tests.support.outbox import commit, effects, rows
from tests.testapp.messages import Job, Parcel

from .claims import claim, deliver, fail, numbers, pass_time

pytestmark = pytest.mark.django_db

tenant = ContextVar("tenant", default=None)
publish, cancel = transaction.atomic(outbox.publish), transaction.atomic(outbox.cancel)
PARCEL = "tests.testapp.messages.Parcel"


def current_tenant():
    return tenant.get()


def as_tenant(name, function, *args, **options):
    token = tenant.set(name)
    try:
        return function(*args, **options)
    finally:
        tenant.reset(token)


def put(number, **options):
    return publish(Parcel(number), **{"replace_key": "k"} | options)


def test_a_message_replaces_only_that_of_its_type_and_key():
    put(1, delay=60)
    put(2, replace_key="K")
    put(3, replace_key="k ")
    publish(Job(4), replace_key="k")
    last = put(5)
    assert rows.count() == 4
    assert str(rows.get(replace_key="k", destination="remote", payload__contains="5").message_id) == last
    assert deliver(claim()) == [2, 3, 5]
    drain_outbox(60)
    assert effects() == [4]


def test_a_second_burst_is_not_dropped():
    for burst in (0, 10):
        for number in range(3):
            publish(Job(burst + number), replace_key=7, delay=60)
        drain_outbox(60)
    assert effects() == [2, 12]


@pytest.mark.parametrize("first", [{"max_delay": 1000}, {}])
def test_max_delay_counts_from_the_first(first):
    put(0, delay=600, **first)
    for number in (1, 2):
        pass_time(400)
        assert claim() is None
        put(number, delay=600, max_delay=timedelta(seconds=1000))
    pass_time(200)
    assert deliver(claim()) == [2]
    put(3, delay=600, max_delay=1000)
    pass_time(400)
    assert claim() is None


def test_max_delay_bounds_the_first_message_too():
    put(0, at=datetime.now(UTC) + timedelta(days=1), max_delay=100)
    assert claim() is None
    pass_time(100)
    assert deliver(claim()) == [0]


def test_an_overdue_message_keeps_its_place_in_a_backlog():
    put(0, delay=5, max_delay=60)
    pass_time(100)
    publish(Parcel(1))
    pass_time(10)
    put(2, delay=5, max_delay=60)
    assert deliver(claim(1)) == [2]


def test_max_delay_follows_a_mocked_clock():
    with time_machine.travel(datetime(2020, 1, 1, tzinfo=UTC), tick=False) as clock:
        for number in range(3):
            publish(Job(number), replace_key="k", delay=5, max_delay=12)
            assert (drain_outbox(), effects()) == ([], [])
            clock.shift(4)
        drain_outbox()
    assert effects() == [2]


ENDINGS = {
    "delivered": deliver,
    "failed": fail,
    "retried at once": lambda taken: fail(taken, 0),
    "retried tomorrow": lambda taken: fail(taken, 86_400),
    "abandoned": lambda taken: pass_time(31),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_new_message_follows_one_that_is_being_sent_and_that_is_not_retried(ending):
    put(1)
    running = claim()
    put(2)
    put(3)
    publish(Parcel(4))
    assert deliver(claim(1)) == [4]
    assert claim() is None
    ENDINGS[ending](running)
    assert deliver(claim()) == [3]
    assert rows.count() == rows.delivered().count()


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("by_id", [False, True])
def test_cancelling_the_new_message_does_not_bring_back_the_old(ending, by_id):
    put(1)
    running = claim()
    message_id = put(2, delay=600)
    for expected in (True, False):
        assert (cancel(message_id) if by_id else cancel(Parcel, replace_key="k")) is expected
    assert claim() is None
    ENDINGS[ending](running)
    assert claim() is None
    assert rows.count() == rows.delivered().count() == (ending == "delivered")


def test_a_replaced_message_is_not_retried_while_the_new_one_is_delayed():
    put(1)
    running = claim()
    put(2, delay=600)
    fail(running, 0)
    assert claim() is None
    pass_time(600)
    assert deliver(claim()) == [2]


def test_nor_is_one_that_fails_in_the_middle_of_a_claim(monkeypatch):
    put(1)
    running = claim()
    put(2)

    def fail_after_the_first_read(*arguments):
        found = drop_replaced(*arguments)
        fail(running, 0)
        return found

    monkeypatch.setattr("dirthara_messaging.store.claim.drop_replaced", fail_after_the_first_read)
    assert deliver(claim()) + deliver(claim()) == [2]


def test_key_travels_with_such_a_message_but_does_not_order_it():
    publish(Parcel(1), key="order")
    fail(claim())
    put(2, key="order")
    assert [envelope.key for envelope in claim().envelopes] == ["order"]


def test_an_operator_cannot_put_an_old_message_after_the_new():
    put(1)
    deliver(claim())
    put(2)
    running = claim()
    put(3, delay=600)
    fail(running)
    assert (operations.retry(rows.failed()), operations.replay(rows.delivered())) == (1, 1)
    assert claim() is None
    pass_time(600)
    assert deliver(claim()) == [3]


@pytest.mark.parametrize("place", Place)
def test_a_probe_sends_the_new_message(place):
    put(1)
    running = claim()
    put(2)
    fail(running, 0)
    claimer = Claimer(Scope("remote"), "tests", "worker", 30)
    assert numbers(claimer.probe(Store(connection), place, running.lanes)) == [2]


def test_a_renamed_and_rerouted_class_finds_its_messages(configure, settings):
    put(1)
    running = claim()
    put(2, replace_key="waiting", delay=60)
    first = publish(Parcel(3), dedup_key="once", delay=60)
    renamed = {"NAME": "parcel", "ALIASES": [rows.first().name]}
    configure(ROUTES={PARCEL: {"TO": "remote", **renamed}})
    assert publish(Parcel(3), dedup_key="once") == first
    put(4)
    assert claim() is None
    fail(running, 0)
    assert deliver(claim()) == [4]

    destinations = settings.DIRTHARA_MESSAGING["DESTINATIONS"]
    configure(
        ROUTES={PARCEL: {"TO": "other", **renamed}}, DESTINATIONS=destinations | {"other": destinations["remote"]}
    )
    assert cancel(Parcel, replace_key="waiting") is True


@pytest.mark.parametrize("stand_in", [fake_messages, transaction.atomic])
def test_tenants_are_separate(configure, stand_in):
    configure(TENANT=f"{__name__}.current_tenant")
    with stand_in():
        ids = {name: as_tenant(name, put, 0) for name in (None, "a", "A", "b")}
        for name in (None, "A", "b"):
            assert as_tenant(name, cancel, ids["a"]) is False
        assert as_tenant("b", cancel, ids[None]) is False
        assert as_tenant("b", cancel, Parcel, replace_key="k") is True
        assert {name: as_tenant(name, cancel, each) for name, each in ids.items()} == {
            name: name != "b" for name in ids
        }


def test_each_message_of_a_generator_gets_the_tenant_that_it_was_made_for(configure):
    def for_each_tenant():
        for name in ("a", None, "b"):
            tenant.set(name)
            yield Parcel(1)

    configure(TENANT=f"{__name__}.current_tenant")
    as_tenant(None, commit, for_each_tenant())
    assert [row.tenant for row in rows.order_by("id")] == ["a", None, "b"]


class Stamp:
    def on_publish(self, message, headers):
        headers.update(number=str(message.number), owner="middleware")


def test_middleware_adds_to_the_headers_of_every_kind_of_publish(configure):
    configure(MIDDLEWARE=[f"{__name__}.Stamp"])
    own = {"headers": {"owner": "caller"}}
    put(0, **own), publish(Parcel(1), dedup_key="k", **own), publish(Parcel(2), **own)
    commit([Parcel(3), Parcel(4)], **own)
    assert [each.headers for each in claim().envelopes] == [{"number": str(n), "owner": "caller"} for n in range(5)]


def test_both_roll_back():
    put(1)
    message_id = publish(Parcel(2))
    with transaction.atomic():
        put(3)
        assert cancel(message_id)
        transaction.set_rollback(True)
    assert deliver(claim()) == [1, 2]


@pytest.mark.parametrize("spell", [str, str.upper, UUID, " {}\n".format, lambda text: text.replace("-", "")])
def test_an_id_in_any_spelling(spell):
    message_id = publish(Parcel(1))
    assert [cancel(uuid4()), cancel(spell(message_id)), cancel(message_id)] == [False, True, False]


def recovered(taken):
    pass_time(31)
    rows.update(lease_token=None, lease_until=None)


def compensated(taken):
    fail(taken)
    rows.update(compensations=1)


@pytest.mark.parametrize(
    ("ending", "goes"),
    [
        (numbers, False),
        (deliver, False),
        (ENDINGS["abandoned"], False),
        (recovered, False),
        (compensated, False),
        (fail, True),
        (ENDINGS["retried tomorrow"], True),
    ],
)
@pytest.mark.parametrize("by_id", [False, True])
def test_only_a_message_that_was_not_sent_is_cancelled(ending, goes, by_id):
    message_id = put(1)
    ending(claim())
    assert (cancel(message_id) if by_id else cancel(Parcel, replace_key="k")) is goes
    assert rows.exists() is not goes


def test_cancelling_frees_a_dedup_key():
    message_id = publish(Parcel(1), dedup_key="once")
    assert publish(Parcel(2), dedup_key="once") == message_id
    assert cancel(message_id)
    publish(Parcel(3), dedup_key="once")
    assert deliver(claim()) == [3]


def test_cancelling_a_head_wakes_the_next_row(django_capture_on_commit_callbacks):
    head = publish(Parcel(1), key="k")
    fail(claim())
    publish(Parcel(2), key="k")
    assert claim() is None
    assert rows.filter(phase=Phase.HELD).count() == 1
    with django_capture_on_commit_callbacks(execute=True):
        assert cancel(head)
    assert deliver(claim()) == [2]


MISTAKES = {
    "not both": lambda: outbox.publish(Parcel(1), replace_key="k", dedup_key="k"),
    "needs replace_key": lambda: outbox.publish(Parcel(1), delay=5, max_delay=60),
    "replace_key= is empty": lambda: outbox.publish(Parcel(1), replace_key=""),
    "over the limit": lambda: outbox.publish(Parcel(1), replace_key="k" * 1001),
    "NUL": lambda: outbox.cancel(Parcel, replace_key="\0"),
    "from zero": lambda: outbox.publish(Parcel(1), replace_key="k", max_delay=-1),
    "a timedelta": lambda: outbox.publish(Parcel(1), replace_key="k", max_delay="a minute"),
    "ten years": lambda: outbox.publish(Parcel(1), replace_key="k", max_delay=float("nan")),
    "no message id": lambda: outbox.cancel("order-7"),
    "given a .*Parcel": lambda: outbox.cancel(Parcel(1), replace_key="k"),
    "given a .*NoneType": lambda: outbox.cancel(None),
    "needs the replace_key": lambda: outbox.cancel(Parcel),
    "with an id": lambda: outbox.cancel(uuid4(), replace_key="k"),
    "ROUTES": lambda: outbox.cancel(dict, replace_key="k"),
}


@pytest.mark.parametrize("text", MISTAKES)
def test_a_mistake_is_refused_before_any_sql(text):
    with transaction.atomic(), CaptureQueriesContext(connection) as queries, pytest.raises(InvalidOption, match=text):
        MISTAKES[text]()
    assert len(queries) == 0


def test_cancel_needs_a_transaction():
    with pytest.raises(TransactionRequired):
        outbox.cancel(uuid4())
    with pytest.raises(TransactionRequired):
        outbox.cancel(Parcel, replace_key="k")


def test_the_fake_records_options_and_honours_both():
    same, tomorrow = Parcel(1), datetime.now(UTC) + timedelta(days=1)
    with fake_messages() as fake:
        first = publish(same, delay=5, key=7, headers={"a": "b"})
        publish(Parcel(2), at=tomorrow)
        publish(same, replace_key="k")
        publish(Job(3), replace_key="k")
        put(4, max_delay=60)
        assert fake.published == [same, Parcel(2), Job(3), Parcel(4)]
        assert [cancel(first), cancel(first), cancel(Job, replace_key="k")] == [True, False, True]
        assert (fake.published, fake.has_published(Job)) == ([Parcel(2), Parcel(4)], False)
        fake.published.clear()
        publish(Parcel(5))
        assert cancel(Parcel, replace_key="k")
    assert fake.published == [Parcel(5)]
    one, two, three, four, _ = fake.calls_of(Parcel)
    assert (one.id, one.delay, one.key, one.headers) == (first, timedelta(seconds=5), "7", {"a": "b"})
    assert (two.at, four.replace_key, four.max_delay) == (tomorrow, "k", timedelta(seconds=60))
    assert [each.state for each in (one, two, three)] == ["cancelled", "published", "replaced"]
    assert not rows.exists()
