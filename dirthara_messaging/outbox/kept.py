"""A received message kept whole in a row's payload, so that it can be read again."""

import base64

import msgspec

from ..exceptions import UnreadableMessage
from ..transports import Received

# The most that MAX_PAYLOAD_BYTES can be, and so the most that every database takes in one row.
ROW_BYTES = 7_000_000
_PART_BYTES = ROW_BYTES // 2


class _Kept(msgspec.Struct, omit_defaults=True):
    body: str | None = None
    body_base64: bytes | None = None
    headers: dict[str, str] = {}
    key: str | None = None
    position: str = ""


def keep(message: Received) -> bytes:
    kept = _Kept(None, None, message.headers, message.key, message.position)
    try:
        kept.body = message.body.decode()
    except UnicodeDecodeError:
        kept.body_base64 = message.body
    return msgspec.json.encode(kept)


def in_parts(record: bytes) -> list[str]:
    """Payloads for as many rows as the record needs."""
    if len(record) <= ROW_BYTES:
        return [record.decode()]
    parts = [base64.b64encode(record[at : at + _PART_BYTES]).decode() for at in range(0, len(record), _PART_BYTES)]
    return [f'{{"part":{number},"of":{len(parts)},"base64":"{part}"}}' for number, part in enumerate(parts, 1)]


def restore(payload: bytes) -> Received:
    try:
        kept = msgspec.json.decode(payload, type=_Kept)
    except (msgspec.DecodeError, ValueError):
        kept = _Kept()
    body = kept.body_base64 if kept.body is None else kept.body.encode()
    if body is None:
        raise UnreadableMessage("The row holds no whole message, so it cannot be read again. Discard it.")
    return Received(body, kept.headers, kept.key, kept.position)
