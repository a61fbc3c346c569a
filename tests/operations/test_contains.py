"""Erasing finds text as people type it."""

import base64
import json

import pytest

from dirthara_messaging import operations
from dirthara_messaging.exceptions import InvalidOption
from dirthara_messaging.inbox import kept
from dirthara_messaging.models import OutboxDestination
from dirthara_messaging.operations import batches
from dirthara_messaging.store import texts
from dirthara_messaging.testing.factories import OutboxMessageFactory as Row
from dirthara_messaging.transports import Received
from tests.support.bulk import fill
from tests.support.memory import peak_memory
from tests.support.outbox import rows

pytestmark = pytest.mark.django_db

# What is stored, what is typed to find it, and something close that must stay.
TEXTS = [
    ("Ann@Example.com", "ann@EXAMPLE.com", "ann@example_com"),
    ("to Ann today", " ann ", "Joanna is planning"),
    ("JOSÉ Müller", "josé müller", "Jose Muller"),
    ("Jose\u0301", "JOSÉ", "Josef"),
    ("Straße 1", "STRASSE 1", "Strase 1"),
    ("IŞIK İpek", "\u0131ş\u0131k ipek", "Isik Ipek"),
    ("Ольга 山田 😀", "ольга 山田 😀", "Ольга 山田 😁"),
    ('O\'Neil "Al" a/b C:\\new', 'o\'neil "al" a/b c:\\new', "O'Neil Al a/b C:new"),
    ("100%_x", "100%_x", "100 is x"),
    ("a.*b", "a.*b", "axb"),
]
PLACES = {
    "payload": lambda text: {"payload": json.dumps({"to": text}, ensure_ascii=False)},
    "escaped payload": lambda text: {"payload": json.dumps([text]).replace("/", "\\/")},
    "JSON in the payload": lambda text: {"payload": json.dumps({"body": json.dumps({"to": text})})},
    "large payload": lambda text: {"payload": json.dumps(["x" * 9_000, text])},
    "headers": lambda text: {"headers": {"user": text}},
    "key": lambda text: {"key": text},
    "replace_key": lambda text: {"replace_key": text},
    "error": lambda text: {"last_error": f"Refused\n\nno user {text}"},
    "repr in the error": lambda text: {"last_error": f"KeyError: {text!a}"},
    "bytes in the error": lambda text: {"last_error": f"Refused: {text.encode()!r}"},
}


@pytest.mark.parametrize(("stored", "typed", "close"), TEXTS)
def test_text_is_found_wherever_and_however_it_is_stored(stored, typed, close):
    rows.bulk_create(
        Row.build(name=f"{kind} {place}", **fields(text))
        for kind, text in {"goes": stored, "stays": close}.items()
        for place, fields in PLACES.items()
    )

    operations.erase(rows.all(), contains=typed)

    assert set(rows.values_list("name", flat=True)) == {f"stays {place}" for place in PLACES}


@pytest.mark.parametrize(
    ("payload", "typed", "count"),
    [
        ('{"user":7,"n":"Jos\\u00e9"}', '"user": 7,', 1),
        ('{"n":"José"}', "Jos\\u00e9", 1),
        ('{"text":"\\nick"}', "nick", 0),
        ('{"half":"\\ud83d ann"}', "ann", 1),
    ],
)
def test_json_is_searched_as_it_reads(payload, typed, count):
    Row(payload=payload)
    assert operations.erase(rows.all(), contains=typed) == count


@pytest.mark.parametrize(
    ("name", "body", "count"),
    [
        ("ignored", b'{"to":"Jos\\u00e9"}', 1),
        ("(malformed)", "to José".encode("latin1"), 1),
        ("binary", b'{"data_base64": "%s"}' % base64.b64encode("José".encode()), 1),
        (kept.REFUSED, ("x" * 150 + "José").encode(), 5),
    ],
    ids=["json", "latin1", "base64", "parts"],
)
def test_a_kept_inbound_message_is_found_with_all_its_parts(monkeypatch, name, body, count):
    monkeypatch.setattr(kept, "SMALL_PART_BYTES", 40)
    for each in (body, b"another message"):
        for message_id, payload in kept.payloads(Received(each), "till", name).items():
            Row(message_id=message_id, destination="source:till", payload=payload, failed=True, deduplicated=True)

    assert operations.erase(rows.all(), contains="josé") == count
    assert rows.failed().count() == 1


def test_a_list_finds_any_of_its_texts():
    *_, other = (Row(payload=f'"{name}"') for name in ("Ann", "Bob", "Cy"))
    for bad in ([], ["Ann", " "], ["Ann", 7]):
        with pytest.raises(InvalidOption):
            operations.erase(rows.all(), contains=bad)

    assert (operations.erase(rows.all(), contains=["ann", "bob"]), list(rows.all())) == (2, [other])


def test_the_error_of_an_outage_loses_the_text_too():
    for name, error in {"a": "503: cannot reach ANN", "b": "503"}.items():
        OutboxDestination.objects.create(name=name, last_error=error)

    operations.erase(rows.all(), contains="ann")

    assert dict(OutboxDestination.objects.values_list("name", "last_error")) == {"a": "(erased)", "b": "503"}


def test_memory_grows_neither_with_the_rows_nor_with_their_size(monkeypatch):
    monkeypatch.setattr(batches, "PAGE_ROWS", 1_000)
    monkeypatch.setattr(texts, "_BYTES_AT_A_TIME", 200_000)

    def peak():
        with peak_memory() as memory:
            assert operations.erase(rows.all(), contains="ann") == 0
        return memory.bytes

    fill(2_500)
    small = peak()
    fill(12_000), fill(100, payload_bytes=50_000)

    assert peak() < 1.5 * small
