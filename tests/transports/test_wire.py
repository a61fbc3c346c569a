import base64
import json
import unicodedata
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
from dirthara_messaging.transports.wire import trace_headers, why_not_json

TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
EVENT = {"specversion": "1.0", "id": "1", "source": "/till", "type": "paid", "data": {"number": 1}}


def read(event):
    return from_cloudevent(Received(event if isinstance(event, bytes) else json.dumps(event).encode()))


def test_the_official_sdk_reads_what_we_write():
    headers = {"correlation_id": "c", "causation_id": "d", "traceparent": TRACEPARENT, "region": "eu", "X-Y": "a\nb"}
    created = datetime(2026, 3, 1, 12, 30, 0, 123456, UTC)
    sent = make_envelope(7, source="my shop", key="k", version=2, headers=headers, created_at=created, tenant="acme")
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
        "tenant": "acme",
        "region": "eu",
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


_names = st.sampled_from(
    ["id", "data", "time", "correlationid", "correlation_id", "extraheaders", "partitionkeyjson", "tenant", "Tenant"]
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(_names | st.text(min_size=1), st.text()), st.none() | st.text(min_size=1), st.integers(1, 99))
def test_any_headers_key_and_version_come_back(headers, key, version):
    body = to_cloudevent(make_envelope(headers=headers, key=key, version=version))
    event = read(body)
    own = {name: event.headers[name] for name in ("ce_id", "ce_source", "ce_type", "ce_time")}
    assert event.headers == headers | own
    assert (event.key, event.version) == (key, version)
    attributes = [value for value in json.loads(body).values() if isinstance(value, str)]
    assert "Cc" not in map(unicodedata.category, "".join(attributes))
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
        EVENT | {"specversion": "0.3", "datacontentencoding": "Base64", "data": "eyJudW1i\r\nZXIiOiAxfQ=="},
        EVENT | {"specversion": "0.3", "datacontentencoding": "base64"},
        EVENT | {"specversion": "0.3", "datacontentencoding": "8bit", "data": '{"number": 1}'},
        EVENT | {"data": '\r\n {"number": 1}'},
        EVENT | {"dataref": "https://files.example/1"},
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
        *((EVENT | {"data": {"number": float(word)}}, "NaN or Infinity") for word in ("nan", "inf", "-inf")),
        (EVENT | {"data": None, "data_base64": "é"}, "base64"),
        (EVENT | {"data": None, "data_base64": "{}"}, "not base64"),
        (EVENT | {"specversion": "0.3", "datacontentencoding": "base64", "data": "a!b"}, "not base64"),
        (EVENT | {"specversion": "0.3", "datacontentencoding": "quoted-printable", "data": "a"}, "datacontentencoding"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_cloudevent_is_refused_with_the_cause(event, reason):
    with pytest.raises(UnreadableMessage, match=reason):
        read(event)


@pytest.mark.parametrize("key", ["a\nb", "\x7f", "\x85", "é\ufffe", "\ufdd0", "\U0010ffff"])
def test_a_key_that_cloudevents_forbids_is_escaped_and_comes_back(key):
    body = to_cloudevent(make_envelope(key=key))
    written = json.loads(body)
    assert (written["partitionkey"] + written["partitionkeyjson"]).isprintable()
    assert read(body).key == key


def test_a_key_that_cloudevents_allows_is_sent_as_it_is():
    key = "می\u200cروم\xa0100%"
    written = json.loads(to_cloudevent(make_envelope(key=key)))
    assert written["partitionkey"] == key
    assert "partitionkeyjson" not in written


@pytest.mark.parametrize("number", ["1.10", "1e3", "12345678901234567.891", "123456789012345678901234567890"])
def test_a_number_as_an_attribute_keeps_its_digits(number):
    body = '{"specversion":"1.0","source":"s","type":"t","id":N,"partitionkey":N,"rate":N,"rates":[N]}'
    event = read(body.replace("N", number).encode())
    assert (event.id, event.key, event.headers["rate"], event.headers["rates"]) == (*[number] * 3, f"[{number}]")


def test_base64_in_the_url_alphabet_loses_no_byte():
    data = b'{"text":"???>>>???>>>"}'
    assert read(EVENT | {"data": None, "data_base64": base64.urlsafe_b64encode(data).decode()}).data == data


BINARY = {"ce_specversion": "1.0", "ce_id": "1", "ce_source": "/till", "ce_type": "paid"}


@pytest.mark.parametrize("body", [b'{"number": 1}', base64.b64encode(b'{"number": 1}')])
def test_binary_mode_reads_encoded_and_plain_data_of_0_3(body):
    headers = BINARY | {"ce_specversion": "0.3", "ce_datacontentencoding": "base64"}
    assert from_cloudevent(Received(body, headers)).data == b'{"number": 1}'


@pytest.mark.parametrize(
    "message",
    [
        Received(json.dumps(EVENT | {"data": None, "dataref": "https://files.example/1"}).encode()),
        Received(b"", BINARY | {"ce_dataref": "https://files.example/1"}),
    ],
    ids=["structured", "binary"],
)
def test_data_that_is_kept_elsewhere_is_no_empty_object(message):
    event = from_cloudevent(message)
    assert (event.data, event.headers["dataref"]) == (b"", "https://files.example/1")
    assert '"dataref"' in why_not_json(event)


@pytest.mark.parametrize(
    ("headers", "sent"),
    [
        ({"traceparent": TRACEPARENT, "tracestate": "a=1", "tenant": "t"}, ["traceparent", "tracestate"]),
        ({"traceparent": TRACEPARENT, "tracestate": "a=1\r\nb: 2"}, ["traceparent"]),
        ({"traceparent": TRACEPARENT, "tracestate": "a=€"}, ["traceparent"]),
        ({"traceparent": TRACEPARENT + "\n", "tracestate": "a=1"}, []),
        ({"tracestate": "a=1"}, []),
    ],
)
def test_only_valid_trace_context_becomes_protocol_headers(headers, sent):
    assert trace_headers(make_envelope(headers=headers)) == {name: headers[name] for name in sent}


@pytest.mark.parametrize("binary", [False, True])
def test_the_protocols_trace_context_is_kept_unless_the_event_has_its_own(binary):
    def headers_of(**attributes):
        hop = {"Traceparent": TRACEPARENT, "tracestate": "hop=1"}
        if binary:
            message = Received(b"{}", hop | BINARY | {f"ce_{name}": value for name, value in attributes.items()})
        else:
            message = Received(json.dumps(EVENT | attributes).encode(), hop)
        return {name: value for name, value in from_cloudevent(message).headers.items() if name.startswith("trace")}

    origin = TRACEPARENT.replace("0af7", "1111")
    assert headers_of() == {"traceparent": TRACEPARENT, "tracestate": "hop=1"}
    assert headers_of(traceparent=origin) == {"traceparent": origin}
