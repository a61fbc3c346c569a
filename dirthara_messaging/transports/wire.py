"""The wire format: CloudEvents 1.0, written in structured mode, read in structured and binary mode."""

import base64
import codecs
import json
import re
from collections.abc import Mapping
from datetime import UTC
from functools import lru_cache
from typing import Any
from urllib.parse import quote

import msgspec

from ..codec.dates import standard_value
from ..codec.numbers import parse_json, write_json
from ..conf import values
from ..correlation import CAUSATION_ID, CORRELATION_ID
from ..envelope import Envelope, read_headers
from ..exceptions import PermanentFailure, UnreadableMessage
from ..schema import MAX_VERSION

CONTENT_TYPE = "application/cloudevents+json"

_EXTENSIONS = {CORRELATION_ID: "correlationid", CAUSATION_ID: "causationid"}
# What a handler may want to know of the sender's own attributes.
_KEPT = {name: f"ce_{name}" for name in ("id", "source", "type", "time", "subject", "dataschema")}
_HEADERS = _KEPT | {extension: header for header, extension in _EXTENSIONS.items()}
_CONSUMED = {
    *("specversion", "datacontenttype", "datacontentencoding", "dataversion", "data", "data_base64"),
    *("partitionkey", "partitionkeyjson", "tenantjson", "extraheaders"),
}
_RESERVED = _CONSUMED | _HEADERS.keys() | {"tenant"}
_EXTENSION_NAME = re.compile(r"[a-z][a-z0-9]{0,19}")
# Kafka's binding has ce_, RabbitMQ's ce-, and AMQP 1.0's the others.
_BINARY_PREFIX = re.compile(r"(?:ce[-_]|cloudevents[:_])(.+)")
# No attribute may hold a control character or one of Unicode's noncharacters.
_PLANE_ENDS = "".join(chr(plane << 16 | last) for plane in range(17) for last in (0xFFFE, 0xFFFF))
_FORBIDDEN = re.compile(rf"[\x00-\x1f\x7f-\x9f\ufdd0-\ufdef{_PLANE_ENDS}]")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}(-[!-~]*)?")
# The start of a JSON string that holds a JSON object.
_OBJECT_AS_TEXT = re.compile(rb'"(?: |\\[nrt])*\{')

_NOT_JSON = (msgspec.DecodeError, ValueError, RecursionError)

_encode = msgspec.json.Encoder().encode
_string = msgspec.json.Decoder(str).decode
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_raw = msgspec.json.Decoder(msgspec.Raw).decode
_version = values.whole(1, MAX_VERSION)


class Received(msgspec.Struct, frozen=True, gc=False):
    """A message as the broker handed it over. `position` is the broker's own name for it, if it has one."""

    body: bytes
    headers: dict[str, str] = {}
    key: str | None = None
    position: str = ""

    def __repr__(self) -> str:
        return f"<Received {len(self.body)} bytes at {self.position!r}>"


class CloudEvent(msgspec.Struct, frozen=True, gc=False, kw_only=True):
    """What the inbox needs of a message. `source` and `id` together identify it, and `data` is JSON.

    `tenant` is only what the sender says. A row gets it if the source's TENANT returns it.
    """

    id: str
    source: str
    type: str
    data: bytes
    key: str | None = None
    version: int = 1
    headers: dict[str, str] = {}
    tenant: str | None = None

    def __repr__(self) -> str:
        return f"<CloudEvent {self.type!r} {self.id!r} from {self.source!r}>"


def to_cloudevent(envelope: Envelope) -> bytes:
    if not is_json(envelope.payload):
        raise PermanentFailure("The stored payload is not JSON. Correct the row, or discard it.")
    event = {
        "specversion": "1.0",
        "id": envelope.id,
        "source": _uri_reference(envelope.source),
        "type": envelope.name,
        "time": standard_value(envelope.created_at.astimezone(UTC)),
        "datacontenttype": "application/json",
        "dataversion": envelope.version,
    }
    if envelope.key:
        _write_exactly(event, "partitionkey", envelope.key)
    if envelope.tenant:
        _write_exactly(event, "tenant", envelope.tenant)
    if envelope.headers:
        event.update(_extensions(envelope.headers))
    event["data"] = msgspec.Raw(envelope.payload)
    return _encode(event)


def _write_exactly(event: dict[str, Any], name: str, text: str) -> None:
    """Text that no attribute may hold is percent-encoded, and a second attribute has it as a JSON string."""
    event[name] = text
    if not text.isprintable() and _FORBIDDEN.search(text):
        event |= {name: quote(text), f"{name}json": json.dumps(text)}


def trace_headers(envelope: Envelope) -> dict[str, str]:
    """The tracing extension does not replace the protocol's own headers, so a transport sends these as well."""
    return _trace_context(envelope.headers) if envelope.headers else {}


def _trace_context(headers: Mapping[str, str]) -> dict[str, str]:
    parent, state = headers.get("traceparent", ""), headers.get("tracestate", "")
    if not _TRACEPARENT.fullmatch(parent):
        return {}
    if state and state.isascii() and state.isprintable():
        return {"traceparent": parent, "tracestate": state}
    return {"traceparent": parent}


@lru_cache(maxsize=16)
def _uri_reference(service: str) -> str:
    return quote(service, safe="%/:?#[]@!$&'()*+,;=")


def _extensions(headers: Mapping[str, str]) -> dict[str, str]:
    """CloudEvents allows few names and no control characters, so the headers that don't fit share one attribute."""
    extensions, extra = {}, {}
    for name, value in headers.items():
        fits = name in _EXTENSIONS or (name not in _RESERVED and _EXTENSION_NAME.fullmatch(name))
        if fits and value.isprintable():
            extensions[_EXTENSIONS.get(name, name)] = value
        else:
            extra[name] = value
    if extra:
        extensions["extraheaders"] = json.dumps(extra, separators=(",", ":"))
    return extensions


def from_cloudevent(message: Received) -> CloudEvent:
    """Raises UnreadableMessage. The data is not checked: it need only be JSON if its type is wanted."""
    body = message.body.removeprefix(codecs.BOM_UTF8)
    if message.headers and (attributes := _binary(message.headers)):
        encoded = attributes.get("datacontentencoding") and not is_json(body)
        return _event(attributes, _decoded(body, attributes) if encoded else body, message)
    return _event(*_structured(body), message)


def why_not_json(event: CloudEvent) -> str:
    """The error for an event whose type is wanted, but whose data is not JSON."""
    if not event.data and "dataref" in event.headers:
        return f'{event.type} has only a "dataref", which is never fetched. Ask its sender to include the data.'
    return f"The data of {event.type} is not JSON in UTF-8."


def _event(attributes: dict[str, Any], data: bytes, message: Received) -> CloudEvent:
    if (spec := attributes.get("specversion")) != "1.0" and _text(spec).strip() not in ("1.0", "1", "0.3"):
        raise UnreadableMessage(
            'The message is no CloudEvent: it lacks a "specversion" of 1.0. To read plain JSON, override parse().'
        )
    headers = {
        _HEADERS.get(name, name): value if type(value) is str else _text(value)
        for name, value in attributes.items()
        if value is not None and name not in _CONSUMED
    }
    for name in ("id", "source", "type"):
        if (value := attributes.get(name)) == "" or isinstance(value, bool) or not isinstance(value, (str, int, float)):
            raise UnreadableMessage(f'The CloudEvent needs text as its "{name}".')
    if extra := attributes.get("extraheaders"):
        headers = read_headers(_text(extra)) | headers
    # The event's own context names where the trace began. The protocol's names only the last hop.
    if message.headers and "traceparent" not in headers:
        headers |= _trace_context({name.lower(): value.strip() for name, value in message.headers.items()})
    version = attributes.get("dataversion")
    try:
        version = 1 if version is None else _version(version)
    except values.Expected as expected:
        raise UnreadableMessage(f'The CloudEvent\'s "dataversion" must be {expected}.') from None
    return CloudEvent(
        id=headers["ce_id"],
        source=headers["ce_source"],
        type=headers["ce_type"].strip(),
        data=data or (b"" if attributes.get("dataref") else b"{}"),
        key=_read_exactly(attributes, "partitionkey") or message.key,
        version=version,
        headers=headers,
        tenant=_read_exactly(attributes, "tenant") or None,
    )


def _read_exactly(attributes: Mapping[str, Any], name: str) -> str:
    if (escaped := attributes.get(f"{name}json")) is None:
        return _text(attributes.get(name))
    try:
        return _string(_text(escaped))
    except _NOT_JSON:
        raise UnreadableMessage(f'The CloudEvent\'s "{name}json" is not a JSON string.') from None


def with_true_tenant_header(event: CloudEvent) -> CloudEvent:
    """A publisher's header `tenant` arrives under the same name as the extension. Let only the extension have it."""
    if "ce_id" not in event.headers:
        # A project's own parse() has chosen these headers.
        return event
    headers = {name: value for name, value in event.headers.items() if name != "tenant"}
    return msgspec.structs.replace(event, headers=headers | ({"tenant": event.tenant} if event.tenant else {}))


def _binary(headers: Mapping[str, str]) -> dict[str, Any] | None:
    if headers.get("content-type") == CONTENT_TYPE:
        return None
    attributes = {}
    for name, value in headers.items():
        if name.lower() == "content-type" and value.strip().lower().startswith("application/cloudevents"):
            return None
        if found := _BINARY_PREFIX.fullmatch(name.lower()):
            attributes[found[1]] = value
    return attributes if "specversion" in attributes else None


def _structured(body: bytes) -> tuple[dict[str, Any], bytes]:
    try:
        members = _members(body)
        if not "".join(members).islower():
            members = {name.lower(): value for name, value in members.items()}
        # The data stays as it was written, so that no number loses a digit.
        data = bytes(members.pop("data", b"null"))
        attributes = parse_json(_encode(members))
        # Version 0.3 puts encoded data in a string. Some senders hand their SDK an object that is JSON text already.
        if data.startswith(b'"') and (attributes.get("datacontentencoding") or _OBJECT_AS_TEXT.match(data)):
            return attributes, _decoded(_string(data).encode(), attributes)
    except _NOT_JSON as error:
        raise UnreadableMessage(f"The message is not one JSON object in UTF-8 ({_fault(body, error)}).") from None
    if data != b"null":
        return attributes, data
    return attributes, _from_base64(_text(attributes.get("data_base64")).encode(), "data_base64")


def _fault(body: bytes, error: Exception) -> str:
    # Python's json module writes these words, and the parser would only call them an invalid character.
    if (place := re.search(r"byte (\d+)", str(error))) and body.startswith((b"NaN", b"Infinity"), int(place[1])):
        return f"{place[0]} is NaN or Infinity, which JSON does not have. Ask its sender to write null"
    return str(error) if isinstance(error, msgspec.DecodeError) else type(error).__name__


def _decoded(data: bytes, attributes: Mapping[str, Any]) -> bytes:
    encoding = _text(attributes.get("datacontentencoding")).strip().lower()
    if encoding == "base64":
        return _from_base64(data, "data")
    if encoding in ("", "7bit", "8bit", "binary"):
        return data
    raise UnreadableMessage('The CloudEvent\'s "datacontentencoding" must be base64, or be left out.')


def _from_base64(encoded: bytes, name: str) -> bytes:
    """Either alphabet, with or without line breaks and padding."""
    letters = b"".join(encoded.split()).rstrip(b"=").replace(b"-", b"+").replace(b"_", b"/")
    try:
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True).removeprefix(codecs.BOM_UTF8)
    except ValueError:
        raise UnreadableMessage(f'The CloudEvent\'s "{name}" is not base64.') from None


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    return "" if value is None else write_json(value).decode()


def is_json(data: bytes) -> bool:
    try:
        _raw(data)
    except _NOT_JSON:
        return False
    return True
