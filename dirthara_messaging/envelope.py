"""A message as handlers and transports see it."""

import hashlib
import os
import time
import uuid
from datetime import datetime

import msgspec

_NAMESPACE = uuid.UUID("0b1f5c0e-7f5e-4a0c-9d58-6f1d2a9c3e47").bytes
_headers_decoder = msgspec.json.Decoder(dict[str, str])


class Envelope(msgspec.Struct, frozen=True, gc=False):
    id: str
    source: str
    name: str
    version: int
    key: str | None
    payload: bytes
    headers: dict[str, str]
    created_at: datetime
    attempt: int = 1
    destination: str = ""
    tenant: str | None = None
    # Whether the row fails for good if this attempt does.
    is_last_attempt: bool = False

    def __repr__(self) -> str:
        # Error trackers record the repr of local variables, so it leaves out the payload and headers.
        return f"<Envelope {self.id} {self.name} v{self.version} to {self.destination!r}>"


def read_headers(stored: str) -> dict[str, str]:
    try:
        return _headers_decoder.decode(stored)
    except msgspec.DecodeError:
        # One damaged row must stop neither its batch nor the admin.
        return {"unreadable_headers": stored}


def new_message_id() -> str:
    """A UUIDv7, with the clock's fraction of a millisecond in rand_a (RFC 9562, method 3)."""
    milliseconds, fraction = divmod(time.time_ns(), 1_000_000)
    clock = (milliseconds << 16 | 0x7000 | fraction * 4096 // 1_000_000).to_bytes(8).hex()
    noise = os.urandom(8)
    tail = noise.hex()
    return f"{clock[:8]}-{clock[8:12]}-{clock[12:]}-{'89ab'[noise[0] >> 6]}{tail[1:4]}-{tail[4:]}"


def derived_message_id(*parts: str) -> str:
    """The same id for the same parts, in every process and release: a UUIDv5, without the cost of a UUID object."""
    name = "".join([f"{len(part)}:{part}" for part in parts]).encode()
    digest = hashlib.sha1(_NAMESPACE + name, usedforsecurity=False).hexdigest()
    variant = "89ab"[int(digest[16], 16) & 3]
    return f"{digest[:8]}-{digest[8:12]}-5{digest[13:16]}-{variant}{digest[17:20]}-{digest[20:32]}"


def on_failed_id(row_id: int, message_id: str, number: int) -> str:
    """The message id of the row that runs on_failed for a row's first, second or later failure."""
    return derived_message_id("on_failed", str(row_id), message_id, str(number))
