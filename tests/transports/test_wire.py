import base64
import json
from datetime import UTC, datetime

import pytest
from cloudevents.core.bindings import amqp, kafka, rabbitmq
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent as SDKEvent
from hypothesis import given, settings
from hypothesis import strategies as st

from dirthara_messaging.exceptions import PermanentFailure, UnreadableMessage
from dirthara_messaging.testing.conformance import make_envelope
from dirthara_messaging.transports import Received, from_cloudevent, to_cloudevent
from dirthara_messaging.transports.reader import as_text

TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
EVENT = {"specversion": "1.0", "id": "1", "source": "/till", "type": "paid", "data": {"number": 1}}


def read(event):
    return from_cloudevent(Received(event if isinstance(event, bytes) else json.dumps(event).encode()))


def test_the_official_sdk_reads_what_we_write():
    headers = {"correlation_id": "c", "causation_id": "d", "traceparent": TRACEPARENT, "tenant": "t", "X-Y": "a\nb"}
    created = datetime(2026, 3, 1, 12, 30, 0, 123456, UTC)
    sent = make_envelope(7, source="my shop", key="k", version=2, headers=headers, created_at=created)
    event = JSONFormat().read(None, to_cloudevent(sent))
    assert event.get_data() == {"number": 7}
    assert event.get_attributes() == {
        "specversion": "1.0",
        "id": sent.id,
        "source": "my%20shop",
        "type": sent.name,
        "time": created,
        "datacontenttype": "application/json",
        "dataversion": 2,
        "partitionkey": "k",
        "correlationid": "c",
        "causationid": "d",
        "traceparent": TRACEPARENT,
        "tenant": "t",
        "extraheaders": '{"X-Y":"a\\nb"}',
    }


@pytest.mark.parametrize("data", [{"number": 1}, b'{"number": 1}'], ids=["object", "bytes"])
@pytest.mark.parametrize("mode", ["to_structured", "to_binary"])
@pytest.mark.parametrize("binding", [kafka, rabbitmq, amqp], ids=["kafka", "rabbitmq", "amqp"])
def test_we_read_what_the_official_sdk_writes(binding, mode, data):
    attributes = {"id": "A 1/é", "source": "/till", "type": "paid", "subject": "s", "partitionkey": "k", "region": 4}
    written = getattr(binding, mode)(SDKEvent(attributes | {"datacontenttype": "application/json"}, data), JSONFormat())
    if binding is kafka:
        message = Received(written.value, {k: as_text(v) for k, v in written.headers.items()}, as_text(written.key))
    elif binding is rabbitmq:
        message = Received(written.body, written.headers | {"content-type": written.content_type})
    else:
        message = Received(written.application_data, {k: as_text(v) for k, v in written.application_properties.items()})
    event = from_cloudevent(message)
    assert (event.id, event.source, event.type, event.key, event.version) == ("A 1/é", "/till", "paid", "k", 1)
    assert json.loads(event.data) == {"number": 1}
    assert (event.headers["region"], event.headers["ce_subject"]) == ("4", "s")


_names = st.sampled_from(["id", "data", "time", "correlationid", "correlation_id", "extraheaders", "tenant", "Tenant"])


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(_names | st.text(min_size=1), st.text()), st.none() | st.text(min_size=1), st.integers(1, 99))
def test_any_headers_key_and_version_come_back(headers, key, version):
    body = to_cloudevent(make_envelope(headers=headers, key=key, version=version))
    event = read(body)
    assert {name: value for name, value in event.headers.items() if not name.startswith("ce_")} == headers
    assert (event.key, event.version) == (key, version)
    assert JSONFormat().read(None, body).get_data() == {"number": 0}


_optional = "id source type dataversion partitionkey time subject correlationid causationid traceparent data"


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.dictionaries(st.sampled_from(_optional.split()), st.none() | st.integers(-1, 3) | st.text(" a{", max_size=3)))
def test_an_unknown_extension_changes_nothing_else(changes):
    def outcome(event):
        try:
            found = read(event)
        except UnreadableMessage as error:
            return str(error)
        found.headers.pop("unknown", None)
        return found

    assert outcome(EVENT | changes) == outcome(EVENT | changes | {"unknown": "x"})


def test_a_corrupt_payload_cannot_add_attributes():
    with pytest.raises(PermanentFailure, match="not JSON"):
        to_cloudevent(make_envelope(payload=b'{},"type":"other"'))


def test_numbers_in_the_data_keep_every_digit():
    data = b'{"amount": 1.10, "large": 123456789012345678901234567890}'
    assert read(b'{"specversion":"1.0","id":"1","source":"s","type":"t","data":%s}' % data).data == data


@pytest.mark.parametrize(
    "variant",
    [
        b"\xef\xbb\xbf" + json.dumps(EVENT, indent=2).replace("\n", "\r\n").encode(),
        {name.title(): value for name, value in EVENT.items()},
        EVENT | {"specversion": 1.0, "id": 1, "dataversion": " 1 "},
        EVENT | {"type": " paid ", "time": "1 March", "subject": None, "partitionkey": None, "dataversion": None},
        EVENT | {"data": '{"number": 1}'},
        EVENT | {"data": None, "data_base64": base64.b64encode(b'{"number": 1}').decode().rstrip("=")},
        EVENT | {"unknown": {"nested": [1]}, "flag": True},
    ],
)
def test_what_other_senders_really_write_reads_the_same(variant):
    event = read(variant)
    assert (event.id, event.source, event.type, event.key, event.version) == ("1", "/till", "paid", None, 1)
    assert json.loads(event.data) == {"number": 1}


def test_an_event_without_data_has_an_empty_object():
    assert read({name: value for name, value in EVENT.items() if name != "data"}).data == b"{}"


def test_a_structured_content_type_wins_over_leftover_binary_headers():
    headers = {"ce_specversion": "1.0", "ce_id": "old", "Content-Type": "Application/CloudEvents+JSON; charset=utf-8"}
    assert from_cloudevent(Received(json.dumps(EVENT).encode(), headers)).id == "1"


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        (b"", "not one JSON object"),
        ([EVENT], "got `array`"),
        (b'{"data":' + b"[" * 100_000, "not one JSON object"),
        (json.dumps(EVENT).encode("utf-16"), "UTF-8"),
        ({"number": 1}, "override parse"),
        (EVENT | {"specversion": "2.0"}, "specversion"),
        (EVENT | {"id": ""}, '"id"'),
        (EVENT | {"source": None}, '"source"'),
        (EVENT | {"type": ["paid"]}, '"type"'),
        (EVENT | {"dataversion": "v2"}, "dataversion"),
        (EVENT | {"data": None, "data_base64": "é"}, "base64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_cloudevent_is_refused_with_the_cause(event, reason):
    with pytest.raises(UnreadableMessage, match=reason):
        read(event)
