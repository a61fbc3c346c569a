import datetime as dt
from dataclasses import dataclass
from typing import Any

import freezegun
import msgspec
import pydantic
import pytest
import time_machine
from django.utils import timezone

from dirthara_messaging import message_handler
from dirthara_messaging.codec import Codec
from dirthara_messaging.codec.keys import canonical
from dirthara_messaging.exceptions import UnserializableMessage
from dirthara_messaging.registry.types import MessageType
from dirthara_messaging.testing import drain_outbox
from dirthara_messaging.testing.conformance import make_envelope
from dirthara_messaging.transports import from_cloudevent, to_cloudevent
from dirthara_messaging.transports.wire import Received
from tests.support.outbox import commit

from .test_codec import round_trip

NOW = "2030-05-06T07:08:09.000010+00:00"
TEXT = b'"2030-05-06T07:08:09.000010Z"'
DAY = b'"2030-05-06"'


@pytest.fixture(params=["freezegun", "time-machine"])
def clock(request):
    moment = dt.datetime.fromisoformat(NOW)
    frozen = freezegun.freeze_time(moment, ignore=["_pytest"])
    with frozen if request.param == "freezegun" else time_machine.travel(moment, tick=False):
        yield


@dataclass
class Data:
    at: dt.datetime
    days: dict[dt.date, frozenset[dt.date]]


class Model(pydantic.BaseModel):
    at: dt.datetime
    days: dict[dt.date, frozenset[dt.date]]


def late_classes():
    """Their annotations are evaluated under the mocked clock, as in a module that a test is the first to import."""

    @dataclass
    class LateData:
        at: dt.datetime | None
        days: dict[dt.date, frozenset[dt.date]]

    class LatePlain:
        def __init__(self, at: "dt.datetime", days: "dict[dt.date, frozenset[dt.date]]"):
            self.at, self.days = at, days

    return [LateData, LatePlain]


def test_the_mocked_time_is_stored_as_the_real_one_would_be(clock):
    today = dt.date.today()
    for cls in (Data, Model, *late_classes()):
        codec = Codec(cls, {})
        payload = codec.encode(cls(at=timezone.now(), days={today: frozenset({today})}))
        assert payload == b'{"at":%b,"days":{%b:[%b]}}' % (TEXT, DAY, DAY)
        assert codec.decode(payload).at == timezone.now()


@pytest.mark.django_db(transaction=True)
def test_a_handler_gets_the_mocked_time(clock, configure):
    received = []

    @message_handler
    def handle(message: Data) -> None:
        received.append(message)

    configure(ROUTES={f"{__name__}.Data": "local"})
    commit([message := Data(timezone.now(), {dt.date.today(): frozenset()})])
    drain_outbox()
    assert received == [message]


def test_what_production_refuses_is_still_refused(clock):
    for annotation, value in [(dt.date, timezone.now()), (dt.datetime, dt.date.today()), (Any, timezone.now())]:
        with pytest.raises(UnserializableMessage, match=r"Carrier\.value "):
            round_trip(annotation, value)


def test_an_upcast_may_add_the_mocked_time(clock):
    kind = MessageType(Data, "name", Codec(Data, {}), 2, upcast=lambda version, data: data | {"at": timezone.now()})
    assert kind.decode(1, b'{"days": {}}').at == timezone.now()


def test_the_wire_and_idempotency_keys_get_the_same_text_as_in_production(clock):
    envelope = msgspec.structs.replace(make_envelope(), created_at=timezone.now())
    assert from_cloudevent(Received(to_cloudevent(envelope))).headers["ce_time"] == TEXT.decode().strip('"')
    assert canonical((timezone.now(), dt.date.today()), {}) == f'["{NOW}",{DAY.decode()}]'
