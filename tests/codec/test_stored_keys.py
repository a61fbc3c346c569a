"""Keys, message ids and digests are stored, so no release may change them. The expected values are version 0.1's."""

import hashlib
import random
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from typing import Annotated, Any
from uuid import UUID

import pytest
from django.db import transaction
from django.utils.datastructures import MultiValueDict
from django.utils.functional import lazystr

from dirthara_messaging import outbox
from dirthara_messaging.cqrs import IdempotencyKey, command_bus, command_handler
from dirthara_messaging.models import IdempotencyRecord, OutboxMessage
from tests.testapp.messages import Parcel
from tests.testapp.models import Effect

pytestmark = pytest.mark.django_db

ENUMS = [*Enum("Plain", {"A": "a", "PAIR": (1, "b")}), *IntEnum("Size", "S M"), *StrEnum("Colour", "RED")]


@dataclass
class Box:
    content: Any


@dataclass
class Keep:
    request: Annotated[str, IdempotencyKey]
    value: Any


@dataclass
class KeyedByMethod:
    number: int
    value: Any

    def idempotency_key(self):
        return self.number, self.value


def a_moment(rng):
    return datetime(2000, 1, 1) + timedelta(seconds=rng.randrange(10**9), microseconds=rng.choice([0, 1, 500_000]))


def a_text(rng):
    return "k" + "".join(rng.choices('aZ7 "\\,é日😀\n', k=rng.randrange(6)))


KEYS = {
    "text": a_text,
    "lazy text": lambda rng: lazystr(a_text(rng)),
    "boolean": lambda rng: rng.random() < 0.5,
    "integer": lambda rng: rng.randrange(-99, 99) * 10 ** rng.choice([0, 3, 30, 110]),
    "decimal": lambda rng: Decimal(f"{rng.randrange(-9, 10 ** rng.choice([1, 5, 35]))}0e{rng.randrange(-110, 110)}"),
    "uuid": lambda rng: UUID(int=rng.getrandbits(128)),
    "enum": lambda rng: rng.choice(ENUMS),
    "date": lambda rng: a_moment(rng).date(),
    "naive time": a_moment,
    "aware time": lambda rng: a_moment(rng).replace(tzinfo=timezone(timedelta(minutes=rng.randrange(-700, 700)))),
    "tuple": lambda rng: (a_text(rng), (rng.randrange(9), rng.choice(ENUMS)), a_moment(rng), Decimal("1.50")),
}
# These can be a command's data, but no message's key.
OTHER_VALUES = {
    "none": lambda rng: None,
    "float": lambda rng: rng.random() * 10 ** rng.randrange(-120, 120),
    "time": lambda rng: a_moment(rng).time(),
    "duration": lambda rng: timedelta(seconds=rng.randrange(-(10**6), 10**6)),
    "bytes": lambda rng: rng.randbytes(4),
    "model": lambda rng: Effect(pk=rng.randrange(99)),
    "form": lambda rng: MultiValueDict({a_text(rng): [a_text(rng), a_text(rng)]}),
    "set": lambda rng: {a_text(rng), rng.randrange(9), time(1, 2), date(2020, 1, 2)},
    "nested": lambda rng: Box({a_text(rng): [any_value(rng), any_value(rng)]}),
}


def any_value(rng):
    return rng.choice([*KEYS.values(), *OTHER_VALUES.values()])(rng)


def samples(kind):
    rng = random.Random(kind)
    return [(KEYS | OTHER_VALUES)[kind](rng) for _ in range(20)]


def checksum(rows):
    return hashlib.sha256(ascii(sorted(tuple(map(str, row)) for row in rows)).encode()).hexdigest()[:16]


MESSAGES = {
    "text": "eb587a90e9bb7935",
    "lazy text": "19ed0e1a72899213",
    "boolean": "cb5446b5d3278ef3",
    "integer": "95d3933a022400a0",
    "decimal": "76dff02dd9e1b0f4",
    "uuid": "78221ec40c78a696",
    "enum": "7c15bac45bd9265f",
    "date": "775e617546e1e5fa",
    "naive time": "2fcef3a1815b90e0",
    "aware time": "149cacffc8bb0fc8",
    "tuple": "1cccaefa4b49a6cc",
}
COMMANDS = {
    "text": "c0255cbbfafad426",
    "lazy text": "b97996d9703443f2",
    "boolean": "6ddebe64bab3e8f9",
    "integer": "fafd46ffae9ddd71",
    "decimal": "f75f873356da3627",
    "uuid": "40a717f803894193",
    "enum": "237b21290b84d38e",
    "date": "a3ee75fb65f3b270",
    "naive time": "2941674e4fccbba0",
    "aware time": "2e062b8ca9e426ee",
    "tuple": "99bd5ed27c2a2081",
    "none": "56d15f61deeea73c",
    "float": "8ece83a6e558e59c",
    "time": "a294c818a400b3cf",
    "duration": "864d4badc08807ee",
    "bytes": "7a57b8893a69ec3b",
    "model": "5664634d2c44ef2a",
    "form": "15e94b9e81c409e3",
    "set": "f5f75451d7b4c047",
    "nested": "446598cc8c9bf91e",
}


@pytest.mark.parametrize("kind", KEYS)
def test_a_messages_key_lane_and_id_are_what_they_always_were(kind):
    with transaction.atomic():
        for value in samples(kind):
            outbox.publish(Parcel(1), key=value, dedup_key=value)
    assert checksum(OutboxMessage.objects.values_list("key", "lane", "message_id")) == MESSAGES[kind]


@pytest.mark.parametrize("kind", KEYS | OTHER_VALUES)
def test_a_commands_digest_and_fingerprint_are_what_they_always_were(kind):
    @command_handler
    def handle(command: Keep | KeyedByMethod) -> None:
        pass

    for number, value in enumerate(samples(kind)):
        command_bus.dispatch(Keep(f"request {number}", value))
        if kind in KEYS:
            command_bus.dispatch(KeyedByMethod(number, value))
    assert checksum(IdempotencyRecord.objects.values_list("digest", "fingerprint")) == COMMANDS[kind]
