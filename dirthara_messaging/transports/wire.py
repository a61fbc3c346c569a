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
_CONSUMED = {"specversion", "datacontenttype", "dataversion", "partitionkey", "extraheaders", "data", "data_base64"}
_RESERVED = _CONSUMED | _HEADERS.keys()
_EXTENSION_NAME = re.compile(r"[a-z][a-z0-9]{0,19}")
# Kafka's binding has ce_, RabbitMQ's ce-, and AMQP 1.0's the others.
_BINARY_PREFIX = re.compile(r"(?:ce[-_]|cloudevents[:_])(.+)")

_NOT_JSON = (msgspec.DecodeError, ValueError, RecursionError)

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode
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
    """What the inbox needs of a message. `source` and `id` together identify it, and `data` is JSON."""

    id: str
    source: str
    type: str
    data: bytes
    key: str | None = None
    version: int = 1
    headers: dict[str, str] = {}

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
        "time": envelope.created_at.astimezone(UTC),
        "datacontenttype": "application/json",
        "dataversion": envelope.version,
    }
    if envelope.key:
        event["partitionkey"] = envelope.key
    if envelope.headers:
        event.update(_extensions(envelope.headers))
    event["data"] = msgspec.Raw(envelope.payload)
    return _encode(event)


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
        return _event(attributes, body, message.key)
    return _event(*_structured(body), message.key)


def _event(attributes: dict[str, Any], data: bytes, key: str | None) -> CloudEvent:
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
        if (value := attributes.get(name)) == "" or type(value) not in (str, int, float):
            raise UnreadableMessage(f'The CloudEvent needs text as its "{name}".')
    if extra := attributes.get("extraheaders"):
        headers = read_headers(_text(extra)) | headers
    version = attributes.get("dataversion")
    try:
        version = 1 if version is None else _version(version)
    except values.Expected as expected:
        raise UnreadableMessage(f'The CloudEvent\'s "dataversion" must be {expected}.') from None
    return CloudEvent(
        id=headers["ce_id"],
        source=headers["ce_source"],
        type=headers["ce_type"].strip(),
        data=data or b"{}",
        key=_text(attributes.get("partitionkey")) or key,
        version=version,
        headers=headers,
    )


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
        attributes = _decode(_encode(members))
        if data.startswith(b'"{'):
            # Some senders hand their SDK an object that is JSON text already.
            data = _decode(data).encode()
    except _NOT_JSON as error:
        reason = error if isinstance(error, msgspec.DecodeError) else type(error).__name__
        raise UnreadableMessage(f"The message is not one JSON object in UTF-8 ({reason}).") from None
    if data != b"null":
        return attributes, data
    try:
        return attributes, base64.b64decode(_text(attributes.get("data_base64")) + "==").removeprefix(codecs.BOM_UTF8)
    except ValueError:
        raise UnreadableMessage('The CloudEvent\'s "data_base64" is not base64.') from None


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    return "" if value is None else _encode(value).decode()


def is_json(data: bytes) -> bool:
    try:
        _raw(data)
    except _NOT_JSON:
        return False
    return True
