import base64
import json
import re
import threading
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256

import pytest
from django.core.checks import run_checks
from django.core.management import CommandError
from django.db import OperationalError, connection
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dirthara_messaging import message_handler, operations
from dirthara_messaging.cqrs import projection_handler
from dirthara_messaging.exceptions import PermanentFailure, TransportUnavailable
from dirthara_messaging.inbox import kept
from dirthara_messaging.inbox.consumer import Consumer
from dirthara_messaging.inbox.parsing import Parser
from dirthara_messaging.inbox.storing import store_arrivals
from dirthara_messaging.registry import get_catalog
from dirthara_messaging.schema import MESSAGE_TABLE
from dirthara_messaging.store import Store
from dirthara_messaging.testing import drain_outbox
from dirthara_messaging.testing.conformance import make_envelope
from dirthara_messaging.transports import CloudEvent, Envelope, Reader, Received, from_cloudevent, to_cloudevent
from tests.support.databases import default_database, private_database, read_only
from tests.support.outbox import effects, rows
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until
from tests.testapp.messages import Job
from tests.testapp.models import Effect
from tests.transports.helpers import JOBS, event, run

committed = pytest.mark.django_db(transaction=True)


@dataclass(frozen=True)
class Paid:
    cents: int


def euros_to_cents(version, data):
    return {"cents": data["euros"] * 100}


class ListReader(Reader):
    """Reads `waiting`, in which an exception is raised when it is reached."""

    waiting = deque()
    on_acknowledge = None

    def receive(self, limit, wait):
        if self.waiting and isinstance(self.waiting[0], Exception):
            raise self.waiting.popleft()
        self.batch = [Received(body) for body in list(self.waiting)[:limit]]
        threading.Event().wait(0 if self.batch else wait)
        return self.batch

    def acknowledge(self):
        if ListReader.on_acknowledge:
            ListReader.on_acknowledge()
        for _ in self.batch:
            self.waiting.popleft()


class AheadReader(ListReader):
    reads_ahead = True
    calls = None

    def __init__(self):
        self.sizes = deque()

    def receive(self, limit, wait):
        bodies = list(self.waiting)[sum(self.sizes) :][:limit]
        if bodies and isinstance(bodies[0], Exception):
            self.waiting.remove(bodies[0])
            raise bodies[0]
        if bodies:
            self.sizes.append(len(bodies))
            self.calls.append("receive")
        return [Received(body) for body in bodies]

    def acknowledge(self):
        self.calls.append(rows.count())
        connection.close()
        for _ in range(self.sizes.popleft()):
            self.waiting.popleft()


class PlainReader(ListReader):
    def parse(self, message):
        return CloudEvent(id=str(json.loads(message.body)["number"]), source="till", type="job", data=message.body)


@pytest.fixture(autouse=True)
def source(configure, monkeypatch):
    monkeypatch.setattr(ListReader, "waiting", deque())

    def source(types=JOBS, reader=ListReader, **keys):
        configure(SOURCES={"till": {"TRANSPORT": reader, "TYPES": types, **keys}})

    source()
    return source


def take_in(*bodies, name="till"):
    catalog = get_catalog()
    parser = Parser(catalog, catalog.settings.sources[name])
    messages = [body if isinstance(body, Received) else Received(body) for body in bodies]
    return store_arrivals(
        Store.using("default"), parser.source, [parser.read(message, from_cloudevent) for message in messages]
    )


def project_jobs(name="totals"):
    @projection_handler(name)
    def count(job: Job) -> None:
        Effect.objects.create(number=-job.number)


def test_a_message_becomes_rows_for_its_handler_and_projections_and_no_remote_one(db, configure):
    configure(ROUTES={}, EVENTS={Job: {"TO": ["remote"], "NAME": "shop.job"}})
    project_jobs()
    take_in(event(1, partitionkey="k"))
    assert set(rows.values_list("destination", "name", "key")) == {
        ("local", "shop.job", "k"),
        ("projection:totals", "shop.job", "k"),
    }
    assert drain_outbox() == []
    assert sorted(effects()) == [-1, 1]


def test_the_handler_runs_at_the_local_destination_that_its_class_is_routed_to(db, configure):
    configure(ROUTES={Job: "slow"}, DESTINATIONS={"slow": {"TRANSPORT": "local"}})
    take_in(event(1))
    assert rows.get().destination == "slow"


def test_the_version_reaches_upcast_and_the_headers_reach_the_handler(db, configure, source):
    seen = []

    @message_handler
    def on_paid(paid: Paid, envelope: Envelope) -> None:
        seen.append((paid, envelope.headers))

    configure(EVENTS={Paid: {"VERSION": 2, "UPCAST": euros_to_cents}})
    source({"paid": Paid})
    headers = {"correlation_id": "c", "X-Large": "x" * 16_000}
    sent = [
        make_envelope(name="paid", version=1, payload=b'{"euros":3,"extra":1}', headers=headers),
        make_envelope(name="paid", version=2, payload=b'{"cents":"5"}'),
        make_envelope(name="paid", version=3, payload=b"{}"),
    ]
    take_in(*map(to_cloudevent, sent))
    drain_outbox()
    assert [paid for paid, _ in seen] == [Paid(300), Paid(5)]
    assert seen[0][1].items() >= (headers | {"ce_id": sent[0].id, "ce_source": "conformance"}).items()
    assert rows.pending().get().version == 3
    assert rows.filter(correlation_id="c").count() == 1


def test_only_the_same_source_and_id_are_a_repeat(db):
    pairs = [("a", "bc"), ("ab", "c"), ("a", "BC"), ("a", "bc "), ("a", "\0"), ("a", "x" * 5000), ("a", "bc")]
    bodies = [event(number, source=source, id=id) for number, (source, id) in enumerate(pairs)]
    assert take_in(*bodies) == {"stored": 6, "repeated": 1}
    assert take_in(*bodies) == {"repeated": 7}


def test_a_repeat_does_not_reach_a_receiver_that_was_added_in_between(db):
    take_in(event(1))
    project_jobs()
    take_in(event(1))
    drain_outbox()
    assert effects() == [1]


@committed
@pytest.mark.parametrize(("dedup_seconds", "expected"), [(3600, [1]), (0, [1, 1])])
def test_the_memory_lasts_dedup_seconds_whatever_the_retention(configure, dedup_seconds, expected):
    configure(RETENTION_SECONDS=0, DEDUP_SECONDS=dedup_seconds)
    for _ in range(2):
        take_in(event(1))
        drain_outbox()
        run("outbox_prune")
    assert effects() == expected


@pytest.mark.parametrize("key", ["k" * 5000, "nul\0"], ids=["long", "nul"])
def test_a_key_that_cannot_be_stored_is_hashed_and_still_orders(db, key):
    take_in(event(1, partitionkey=key, data={"number": 1, "script": "permanent"}), event(2, partitionkey=key))
    take_in(event(3, partitionkey=f"{key}!"))
    with pytest.raises(PermanentFailure):
        drain_outbox()
    drain_outbox()
    assert effects() == [3]


@pytest.mark.parametrize("name", ["other", "tests.testapp.messages.Job", "testapp.Job", "\0\x1b[2J" * 100])
def test_an_unlisted_type_is_kept_as_ignored_and_holds_no_key(db, name):
    take_in(event(1, type=name, partitionkey="k", data=None, data_base64="/w=="), event(2, partitionkey="k"))
    row = rows.delivered().get()
    assert (row.destination, row.key, row.name.isprintable()) == ("source:till", None, True)
    assert row.last_error.startswith("Ignored")
    drain_outbox()
    assert effects() == [2]


def test_a_type_in_another_letter_case_is_ignored_and_the_note_says_why(db):
    take_in(event(1, type="JOB"))
    assert 'differs from "job" only in letter case' in rows.delivered().get().last_error


def test_an_ignored_message_has_its_effect_once_it_is_listed_and_replayed(db, source):
    def replay():
        operations.replay(rows.filter(destination="source:till"))
        drain_outbox()
        return rows.delivered().get(destination="source:till").last_error

    take_in(body := event(1, type="new", partitionkey="k"))
    assert replay().startswith("Ignored")
    source({"new": Job})
    assert take_in(body) == {"repeated": 1}
    assert "stored for its receivers" in replay()
    project_jobs()
    assert "already have it" in replay()
    assert (effects(), rows.get(destination="local").key) == ([1], "k")


def test_what_one_source_ignores_another_may_want(db, configure):
    types = {"a": {}, "b": JOBS, "c": JOBS}
    configure(SOURCES={name: {"TRANSPORT": ListReader, "TYPES": each} for name, each in types.items()})
    assert [take_in(event(1), name=name) for name in types] == [{"ignored": 1}, {"stored": 1}, {"repeated": 1}]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (b"\xff\x00{", "not one JSON object"),
        (event(1, id=None), '"id"'),
        (event(1, data=None, data_base64="PGEvPg=="), "not JSON"),
        (event(1, data={"number": 1, "script": "?"}).replace(b"?", b"\xff"), "UTF-8"),
        (event(1, data={"script": "x" * 900_000}), "MAX_PAYLOAD_BYTES"),
        (event(1, data=None, dataref="urn:till:1"), "dataref"),
        (event(1, note="x" * 70_000), "headers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_message_is_kept_whole_as_one_failed_row(db, body, reason, caplog):
    message = Received(body, {"note": "\0"}, "k", "7-0")
    assert take_in(message, message, event(1)) == {"malformed": 1, "repeated": 1, "stored": 1}
    row = rows.failed().get()
    assert reason in row.last_error
    assert str(row.message_id) in caplog.text
    assert kept.decode(row.payload.encode()) == message
    operations.retry(rows.all())
    with pytest.raises(PermanentFailure, match=reason):
        drain_outbox()
    drain_outbox()
    assert (rows.failed().count(), effects()) == (1, [1])


def test_an_oversized_message_goes_through_once_the_limit_is_raised(db, configure):
    take_in(body := event(1, data={"number": 1, "padding": "x" * 1_000_000}))
    configure(MAX_PAYLOAD_BYTES=2_000_000)
    operations.retry(rows.all())
    drain_outbox()
    assert (take_in(body), effects(), rows.failed().count()) == ({"repeated": 1}, [1], 0)


def test_a_message_too_large_for_any_row_is_kept_in_parts(db):
    body = event(1, type="other", data="'" * 18_000_000)
    assert take_in(body) == {"malformed": 1}
    parts = [json.loads(payload) for payload in rows.failed().order_by("id").values_list("payload", flat=True)]
    assert [(part["part"], part["of"]) for part in parts] == [(number, 6) for number in range(1, 7)]
    assert kept.decode(b"".join(base64.b64decode(part["base64"]) for part in parts)) == Received(body)


def test_the_parts_have_the_ids_and_bytes_that_version_0_1_gave_them(db):
    take_in(b"x" * 7_100_000)
    assert [(str(row.message_id), sha256(row.payload.encode()).hexdigest()[:16]) for row in rows.order_by("id")] == [
        ("6543ca78-1ff7-59d6-90d7-dbb4d5d09e7d", "7d7e0f7e67d2ec42"),
        ("76b3b032-a928-5ef1-a547-68a0e55cf357", "297b04ba483d61b9"),
        ("d8f5b9ec-de51-5188-b1a6-1db62b276cb3", "111f4106255ef202"),
    ]


def test_a_batch_of_large_messages_is_stored_in_order(db):
    take_in(*(event(number, data={"number": number, "padding": "'" * 800_000}) for number in range(25)))
    drain_outbox()
    assert effects() == list(range(25))


_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)
_attributes = st.sampled_from(
    "specversion id source type data data_base64 dataversion partitionkey extraheaders correlationid time".split()  # noqa: SIM905
)
_events = st.dictionaries(_attributes | st.text(), _values, max_size=3).map(
    lambda changes: json.dumps(json.loads(event(1)) | changes).encode()
)
_damaged = st.builds(lambda body, at, noise: body[:at] + noise + body[at:], _events, st.integers(0, 120), st.binary())
_binary_headers = st.dictionaries(_attributes.map("ce_{}".format), st.text(), max_size=3).map(
    lambda changes: {"ce_specversion": "1.0", "ce_id": "1", "ce_source": "s", "ce_type": "job"} | changes
)


@settings(derandomize=True, deadline=None, database=None, max_examples=400, suppress_health_check=list(HealthCheck))
@given(st.binary() | _events | _damaged, st.just({}) | _binary_headers, st.none() | st.text())
def test_any_bytes_end_as_a_row(db, body, headers, key):
    rows.all().delete()
    take_in(message := Received(body, headers, key))
    row = rows.get()
    if row.destination == "local":
        assert row.payload.encode() == from_cloudevent(message).data
    else:
        assert kept.decode(row.payload.encode()) == message
        assert row.last_error.startswith(("Ignored", "dirthara_messaging.exceptions."))


@committed
def test_plain_json_is_read_by_overriding_parse_also_on_retry(source):
    ListReader.waiting += [b'{"number": 1}']
    assert "malformed 1" in run("outbox_consume", "till", "--once")
    source(reader=PlainReader)
    ListReader.waiting += [b'{"number": 2}', b'{"count": 3}']
    assert "Stored 1, repeated 0, ignored 0, malformed 1" in run("outbox_consume", " till ", "--once")
    operations.retry(rows.filter(last_error__contains="specversion"))
    run("outbox_dispatch", "--once")
    assert sorted(effects()) == [1, 2]
    assert rows.failed().get().last_error.startswith("KeyError: 'number'")


@committed
def test_the_broker_is_acknowledged_only_after_the_commit(monkeypatch):
    visible = []

    def look():
        visible.append(rows.count())
        connection.close()

    monkeypatch.setattr(ListReader, "on_acknowledge", look)
    ListReader.waiting += map(event, range(5))
    run("outbox_consume", "till", "--once", "--batch-size", "2")
    assert visible == [2, 4, 5]


@pytest.fixture
def failing_database(monkeypatch):
    """Each insert takes the last item of this list. If that is an error, it raises it after inserting the rows."""
    failures, insert = [], type(Store.using("default").dialect).insert

    def insert_and_fail(*arguments):
        count = insert(*arguments)
        if failures and (failure := failures.pop()):
            raise failure
        return count

    monkeypatch.setattr(type(Store.using("default").dialect), "insert", insert_and_fail)
    return failures


@pytest.fixture
def calls(source, monkeypatch):
    """A reader that reads ahead notes here each batch, and at each acknowledgement the number of committed rows."""
    source(reader=AheadReader)
    monkeypatch.setattr(AheadReader, "calls", [])
    return AheadReader.calls


@committed
def test_the_next_batch_is_read_before_one_is_acknowledged_and_stored_after(calls):
    ListReader.waiting += map(event, range(50))
    run("outbox_consume", "till", "--once", "--batch-size", "20")
    assert calls == ["receive", "receive", 20, "receive", 40, 50]
    assert [json.loads(row.payload)["number"] for row in rows.order_by("id")] == list(range(50))


@committed
def test_nothing_is_read_ahead_of_a_large_batch(calls):
    ListReader.waiting += [event(n, data={"number": n, "padding": "x" * 850_000}) for n in range(10)]
    run("outbox_consume", "till", "--once", "--batch-size", "5")
    assert calls == ["receive", 5, "receive", 10]


@committed
def test_a_batch_whose_reader_fails_while_it_is_stored_comes_again_as_repeats(calls):
    ListReader.waiting += [event(1), event(2), TransportUnavailable("away"), event(3)]
    consumer = Consumer(get_catalog(), "till", batch_size=2)
    consumer.run(lambda: ListReader.waiting or consumer.request_stop())
    assert (rows.count(), +consumer.totals) == (3, {"stored": 3, "repeated": 2})


@committed
@pytest.mark.parametrize("reader", [ListReader, AheadReader])
def test_once_leaves_the_messages_with_the_broker_when_the_database_fails(failing_database, calls, source, reader):
    source(reader=reader)
    # The trial row goes in. Then the first batch fails, and so does the next trial.
    failing_database += [OperationalError("gone"), OperationalError("gone"), None]
    ListReader.waiting += map(event, range(3))
    with pytest.raises(CommandError, match='The database "default" is down'):
        run("outbox_consume", "till", "--once", "--batch-size", "1")
    assert (len(ListReader.waiting), rows.count()) == (3, 0)


@committed
def test_it_waits_out_the_broker_and_the_database(failing_database, caplog):
    failing_database += [OperationalError("gone")] * 3 + [None]
    ListReader.waiting += [TransportUnavailable("away"), RuntimeError("a reader's mistake"), event(1)]
    consumer = Consumer(get_catalog(), "till")
    consumer.run(lambda: ListReader.waiting or consumer.request_stop())
    assert (rows.count(), +consumer.totals) == (1, {"stored": 1})
    assert re.findall(r"The (\w+) \S+ (is down|flows again)", caplog.text) == [
        ("source", "is down"),
        ("database", "is down"),
        ("source", "flows again"),
    ]


@committed
def test_nothing_is_taken_from_the_broker_while_the_database_is_read_only(calls):
    ListReader.waiting.append(event(1))
    with default_database(OPTIONS=read_only()), pytest.raises(CommandError, match='The database "default" is down'):
        run("outbox_consume", "till", "--once")
    assert calls == []


@committed
def test_a_passing_error_sets_no_message_aside(failing_database):
    failing_database += [OperationalError("gone"), None] * 2
    ListReader.waiting.append(event(1))
    assert "Stored 1," in run("outbox_consume", "till", "--once")


@contextmanager
def refusing_rows_with(word):
    rule = f"payload NOT LIKE '%%{word}%%'"
    if connection.vendor == "sqlite":
        refuse = f"CREATE TRIGGER picky BEFORE INSERT ON {MESSAGE_TABLE} WHEN NOT NEW.{rule}"
        refuse, allow = f"{refuse} BEGIN SELECT RAISE(ABORT, 'picky'); END", "DROP TRIGGER picky"
    else:
        table = f"ALTER TABLE {MESSAGE_TABLE}"
        refuse, allow = f"{table} ADD CONSTRAINT picky CHECK ({rule})", f"{table} DROP CONSTRAINT picky"
    Store.using("default").run(refuse)
    try:
        yield
    finally:
        Store.using("default").run(allow)


def padded(number, padding):
    return event(number, data={"number": number, "padding": padding})


@committed
def test_a_message_that_the_database_refuses_is_set_aside_and_can_be_retried(caplog):
    ListReader.waiting += [event(0), padded(1, "no thanks " * 15_000), event(2), event(3)]
    with refusing_rows_with("no thanks"):
        assert "Stored 3, repeated 0, ignored 0, malformed 1." in run("outbox_consume", "till", "--once")
    assert [(row.name, "picky" in row.last_error) for row in rows.failed()] == [("(refused)", True)] * 2
    assert "no thanks" not in caplog.text
    operations.retry(rows.failed())
    drain_outbox()
    assert (effects(), rows.failed().count()) == ([0, 2, 3, 1], 0)


@committed
@pytest.mark.only_on("mysql")
@pytest.mark.service("private-db")
def test_a_message_over_the_servers_packet_limit_does_not_stall_the_source():
    ListReader.waiting += [event(0), padded(1, "x" * 800_000), event(2)]
    with private_database(max_allowed_packet="512K"):
        assert "Stored 2, repeated 0, ignored 0, malformed 1." in run("outbox_consume", "till", "--once")
        assert set(rows.failed().values_list("name", flat=True)) == {"(refused)"}


@committed
@pytest.mark.slow
@pytest.mark.only_on("postgresql", "mysql")
@pytest.mark.parametrize(
    ("count", "size"), [(16, 850_000), pytest.param(340, 40_000, marks=pytest.mark.only_on("postgresql"), id="copy")]
)
def test_a_batch_that_outlasts_the_watchdogs_wait_is_stored_at_the_first_try(configure, monkeypatch, count, size):
    # The watchdog then waits 5 s, and the batch takes 7 s.
    configure(LEASE_SECONDS=2)
    ListReader.waiting += [padded(number, "x" * size) for number in range(count)]
    tries = []
    monkeypatch.setattr(
        "dirthara_messaging.inbox.consumer.store_arrivals",
        lambda *arguments: tries.append(len(arguments[-1])) or store_arrivals(*arguments),
    )
    address = connection.settings_dict
    port = address["PORT"] or {"postgresql": 5432, "mysql": 3306}[connection.vendor]
    with Proxy(address["HOST"], port, 2_000_000) as link, default_database(HOST="127.0.0.1", PORT=link.port):
        assert f"Stored {count}," in run("outbox_consume", "till", "--once")
    assert tries == [count]


@committed
def test_consumers_that_hold_the_same_messages_store_each_once_and_in_order(configure):
    class Repeating(ListReader):
        done = 0

        def receive(self, limit, wait):
            self.batch = [Received(event(n, partitionkey="k")) for n in range(self.done, min(self.done + limit, 300))]
            return self.batch

        def acknowledge(self):
            self.done += len(self.batch)

    configure(SOURCES={"a": {"TRANSPORT": Repeating, "TYPES": JOBS}})
    consumers = [Consumer(get_catalog(), "a", once=True, batch_size=size) for size in (7, 20, 33)]
    threads = [threading.Thread(target=consumer.run) for consumer in consumers]
    for thread in threads:
        thread.start()
    wait_until(lambda: not any(thread.is_alive() for thread in threads), 60)
    assert [json.loads(row.payload)["number"] for row in rows.order_by("id")] == list(range(300))
    assert [consumer.totals.total() for consumer in consumers] == [300] * 3


@pytest.mark.django_db(transaction=True, databases=["default", "other"])
def test_rows_go_to_the_sources_database(configure, source):
    configure(DATABASES=["default", "other"])
    source(DATABASE="other")
    ListReader.waiting.append(event(1))
    run("outbox_consume", "till", "--once")
    assert (rows.count(), rows.using("other").count()) == (0, 1)


@pytest.mark.parametrize(
    ("keys", "name", "complaint"),
    [({}, "til", 'Did you mean "till"'), ({"SOURCES": {}}, "x", "Add it to"), ({"ENABLED": False}, "till", "is off")],
)
def test_the_command_names_what_keeps_it_from_starting(configure, keys, name, complaint):
    configure(**keys)
    with pytest.raises(CommandError, match=complaint):
        run("outbox_consume", name)


@pytest.mark.parametrize(
    ("entry", "keys", "check", "complaint"),
    [
        ({"TRANSPORT": "reddis"}, {}, "E003", 'Did you mean "redis"'),
        ({"TRANSPORT": "webhook"}, {}, "E003", "Use one of: redis, rabbitmq, kafka"),
        ({"TRANSPORT": "tests.testapp.transports.ScriptedTransport"}, {}, "E011", "Reader"),
        ({"TRANSPORT": "redis", "OPTIONS": {"url": "redis://127.0.0.1", "stream": "s"}}, {}, "E011", "group"),
        ({"DATABASE": "other"}, {}, "E012", "has no outbox"),
        ({}, {"DATABASES": ["default", "other"]}, "E012", 'needs a "DATABASE"'),
        ({"TYPES": {"paid": Paid}}, {}, "E009", "nothing handles it"),
    ],
)
def test_the_checks_name_a_sources_mistake(configure, entry, keys, check, complaint):
    configure(SOURCES={"till": {"TRANSPORT": ListReader} | entry}, **keys)
    (error,) = run_checks(tags=["dirthara_messaging"])
    assert error.id == f"dirthara_messaging.{check}"
    assert complaint in error.msg
