"""Where the connection or the database lacks a character, text arrives whole or is refused by name."""

import json
import random
from collections import deque
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated

import pytest
from django.core.management import call_command
from django.db import connection, transaction

from dirthara_messaging import message_handler, outbox
from dirthara_messaging.cqrs import IdempotencyKey, command_bus, command_handler
from dirthara_messaging.exceptions import InvalidOption, MessageTooLarge
from dirthara_messaging.testing import drain_outbox
from dirthara_messaging.transports import Envelope, Transport
from tests.inbox.test_inbox import ListReader
from tests.support.databases import default_database
from tests.support.outbox import commit, rows
from tests.testapp.messages import Parcel
from tests.transports.helpers import event, run

pytestmark = pytest.mark.django_db(transaction=True)

MYSQL = {
    "utf8": {"charset": "utf8", "collation": "utf8_general_ci"},
    "latin1, not strict": {"charset": "latin1", "sql_mode": "NO_ENGINE_SUBSTITUTION"},
}
POSTGRESQL = ["LATIN1", "EUC_JP", "SQL_ASCII"]
TEXT = "é€〜日本🙂"


@dataclass
class Note:
    text: str


@dataclass
class Echo:
    text: Annotated[str, IdempotencyKey]


@pytest.fixture(scope="module")
def encoded_database(django_db_setup, django_db_blocker):
    """Makes a PostgreSQL database with the outbox's tables, once for each encoding."""
    names = {}

    def administer(sql):
        with django_db_blocker.unblock(), closing(connection.copy()) as other, other.cursor() as cursor:
            cursor.execute(sql)

    def make(encoding):
        if encoding not in names:
            names[encoding] = f"{connection.settings_dict['NAME']}_{encoding.lower()}"
            administer(f"CREATE DATABASE {names[encoding]} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
            with default_database(NAME=names[encoding]):
                call_command("migrate", "dirthara_messaging", verbosity=0)
        return names[encoding]

    yield make
    for name in names.values():
        administer(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(
    params=[pytest.param(name, marks=pytest.mark.only_on("mysql")) for name in MYSQL]
    + [pytest.param(name, marks=pytest.mark.only_on("postgresql")) for name in POSTGRESQL]
)
def narrow(request, transactional_db, encoded_database):
    name = request.param
    with default_database(**{"OPTIONS": MYSQL[name]} if name in MYSQL else {"NAME": encoded_database(name)}):
        yield name
        rows.all().delete()


@pytest.fixture
def unfit_key(narrow):
    # SQL_ASCII keeps any bytes, but counts each against the column's length.
    return "🙂" * (300 if narrow == "SQL_ASCII" else 1)


@pytest.fixture
def dispatch(configure):
    """Runs a dispatcher, and returns what it has sent."""
    sent = []

    class Recorder(Transport):
        def send(self, envelope):
            sent.append(envelope)

    configure(DESTINATIONS={"remote": {"TRANSPORT": Recorder}})
    return lambda: run("outbox_dispatch", "--once") and sent


def contents(envelopes):
    return [(json.loads(each.payload)["script"], dict(each.headers)) for each in envelopes]


def test_published_payloads_and_headers_arrive_whole(narrow, dispatch):
    chance = random.Random(0)
    texts = ["".join(chance.choices(f'a"\\u\0\x80{TEXT}', k=chance.randint(1, 4))) for _ in range(60)]
    expected = [(text, {text: text, "correlation_id": text * 200}) for text in texts]
    for text, headers in expected:
        commit([Parcel(0, text)], headers=headers)
    commit(Parcel(0, text) for text in texts)
    expected += [(text, {}) for text in texts]

    assert contents(dispatch()) == expected
    assert [row.size for row in rows.all()] == [len(row.payload.encode()) for row in rows.all()]
    run("outbox_replay", "--all")
    assert contents(drain_outbox()) == expected


def test_a_key_is_whole_or_refused_before_any_sql(narrow, unfit_key):
    with transaction.atomic():
        with pytest.raises(InvalidOption, match=rf"(?i)The key .* character set is {narrow.split(',')[0]}.*utf8"):
            outbox.publish(Parcel(1), key=unfit_key)
        outbox.publish(Parcel(2), key="é", dedup_key=TEXT)
    assert [each.key for each in drain_outbox()] == ["é"]


@pytest.mark.parametrize(
    "narrow",
    [
        pytest.param("utf8", marks=pytest.mark.only_on("mysql")),
        pytest.param("LATIN1", marks=pytest.mark.only_on("postgresql")),
    ],
    indirect=True,
)
def test_only_text_that_does_not_fit_is_escaped_and_the_escapes_count(narrow, configure):
    configure(MAX_PAYLOAD_BYTES=100)
    commit([Parcel(1, "é" * 30)])
    assert "é" * 30 in rows.get().payload
    with pytest.raises(MessageTooLarge):
        commit([Parcel(1, "🙂" * 10)])


@pytest.mark.only_on("mysql")
def test_a_dispatcher_reads_whole_what_a_wider_connection_wrote(dispatch):
    commit([Parcel(1, TEXT)], key=TEXT, headers={"a": TEXT})
    with default_database(OPTIONS=MYSQL["utf8"]):
        sent = dispatch()
    assert (contents(sent), sent[0].key) == ([(TEXT, {"a": TEXT})], TEXT)


def test_inbound_messages_arrive_whole_or_fail_by_name(narrow, unfit_key, configure, monkeypatch):
    configure(SOURCES={"till": {"TRANSPORT": ListReader, "TYPES": {"job": Note}}})
    handled = {}

    @message_handler
    def read(note: Note, envelope: Envelope) -> None:
        handled[note.text] = (envelope.key, envelope.headers.get("mood"))

    bodies = [
        event(1, data={"text": TEXT}, mood=TEXT),
        event(2, type=TEXT * 30),
        event(3, specversion=TEXT),
        event(4, data={"text": "keyed"}, partitionkey=unfit_key),
        event(5, data={"text": "last"}),
    ]
    unescaped = [json.dumps(json.loads(body), ensure_ascii=False).encode() for body in bodies]
    monkeypatch.setattr(ListReader, "waiting", deque(unescaped))

    assert "ignored 1" in run("outbox_consume", "till", "--once")
    run("outbox_dispatch", "--once")

    malformed, *refused = rows.failed().order_by("id")
    assert malformed.name == "(malformed)"
    if connection.vendor == "mysql":
        assert (handled.pop("keyed"), refused) == ((unfit_key, None), [])
    else:
        assert ["The key cannot be stored" in row.last_error for row in refused] == [True]
    assert handled == {TEXT: (None, TEXT), "last": (None, None)}


def test_a_commands_duplicate_gets_its_result_whole(narrow, monkeypatch):
    runs = []

    @command_handler
    def echo(command: Echo) -> str:
        runs.append(command)
        return command.text

    assert ([command_bus.dispatch(Echo(TEXT)) for _ in range(2)], len(runs)) == ([TEXT] * 2, 1)
