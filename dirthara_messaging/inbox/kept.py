"""A received message kept whole in a row's payload, so that it can be read again."""

import msgspec

from ..exceptions import UnreadableMessage
from ..transports import Received

# The most that MAX_PAYLOAD_BYTES can be, and so the most that every database takes in one row.
ROW_BYTES = 7_000_000
_PART_BYTES = ROW_BYTES // 2
# For a message that the database refused: a size that any server takes, over any link.
SMALL_PART_BYTES = 96_000


class _Kept(msgspec.Struct, omit_defaults=True):
    body: str | None = None
    body_base64: bytes | None = None
    headers: dict[str, str] = {}
    key: str | None = None
    position: str = ""


class Part(msgspec.Struct, omit_defaults=True):
    """A piece of a record, in ASCII. With the record's `digest` the other pieces' rows can be found."""

    part: int
    of: int
    base64: bytes
    digest: str = ""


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
    return _split(record, _PART_BYTES)


def in_small_parts(record: bytes, digest: str) -> list[str]:
    # No limit lets a larger message through, so there is no use in joining it again.
    return _split(record, SMALL_PART_BYTES, digest if len(record) <= 2 * ROW_BYTES else "")


def _split(record: bytes, size: int, digest: str = "") -> list[str]:
    starts = range(0, len(record), size)
    parts = (Part(number, len(starts), record[at : at + size], digest) for number, at in enumerate(starts, 1))
    return [msgspec.json.encode(part).decode() for part in parts]


def as_part(payload: bytes | str) -> Part | None:
    try:
        return msgspec.json.decode(payload, type=Part)
    except (msgspec.DecodeError, ValueError):
        return None


def restore(payload: bytes) -> Received:
    try:
        kept = msgspec.json.decode(payload, type=_Kept)
    except (msgspec.DecodeError, ValueError):
        kept = _Kept()
    body = kept.body_base64 if kept.body is None else kept.body.encode()
    if body is None:
        raise UnreadableMessage("The row holds no whole message, so it cannot be read again. Discard it.")
    return Received(body, kept.headers, kept.key, kept.position)
