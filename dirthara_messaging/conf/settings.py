"""The typed settings, with their defaults. A field's name is the setting's key in lower case."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from ..schema import LOCAL, kind_in

# A dotted path, or the object itself.
Reference = Any

_SECRET_KEY = re.compile(r"secret|pass|token|auth|signature|api.?key", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/@:]*:(.+)@")


@dataclass(frozen=True)
class Policy:
    """The keys that a destination may override."""

    retry_schedule: tuple[float, ...] = (1, 5, 15, 60, 300, 900, 1800, 3600, 7200, 14400, 28800, 28800)
    lease_seconds: float = 30
    send_timeout: float = 300
    batch_size: int = 500
    concurrency: int = 1
    poll_seconds: float = 1
    retention_seconds: float | None = 604_800
    max_payload_bytes: int = 900_000


@dataclass(frozen=True)
class Route:
    """An entry of ROUTES or EVENTS."""

    to: tuple[str, ...] = ()
    name: str | None = None
    version: int = 1
    key: str | None = None
    aliases: tuple[str, ...] = ()
    upcast: Reference = None


@dataclass(frozen=True)
class DestinationSettings:
    name: str
    policy: Policy
    transport: Reference = None
    publisher: Reference = None
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @property
    def kind(self) -> str:
        """Which class in destinations/ serves it."""
        if self.transport == LOCAL:
            return kind_in(self.name) or LOCAL
        return "none" if self.transport in (None, "none") else "remote"

    @property
    def secrets(self) -> tuple[str, ...]:
        return tuple(secrets_in(self.options))


@dataclass(frozen=True)
class Source:
    name: str
    transport: Reference = None
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    types: Mapping[str, Reference] = field(default_factory=dict)
    database: str | None = None
    tenant: Reference = None

    @property
    def secrets(self) -> tuple[str, ...]:
        return tuple(secrets_in(self.options))


@dataclass(frozen=True)
class Idempotency:
    store: Reference = "database"
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    ttl: float = 86_400
    strict: bool = False


@dataclass(frozen=True)
class Readiness:
    max_due_seconds: float | None = 300
    max_failed: int | None = 0
    max_attempts: int | None = 5


@dataclass(frozen=True)
class Settings:
    service: str
    environment: str
    policy: Policy
    destinations: Mapping[str, DestinationSettings]
    routes: Mapping[Reference, Route]
    events: Mapping[Reference, Route]
    sources: Mapping[str, Source]
    codecs: Mapping[Reference, Mapping[str, Reference]]
    idempotency: Idempotency
    readiness: Readiness
    enabled: bool = True
    databases: tuple[str, ...] | None = None
    dedup_seconds: float = 604_800
    history_seconds: float | None = 7_776_000
    max_connections: int = 20
    middleware: tuple[Reference, ...] = ()
    tenant: Reference = None


def url_password(value: object) -> str | None:
    found = _URL_PASSWORD.search(value) if isinstance(value, str) else None
    return found[1] if found else None


def secrets_in(options: Mapping[str, Any]) -> Iterator[str]:
    """Values to blank out of error text. Very short ones are left out, since they would match ordinary words."""
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from secrets_in(value)
        elif isinstance(value, str):
            password = url_password(value) or ""
            whole = value if _SECRET_KEY.search(str(key)) and "://" not in value else ""
            yield from (secret for secret in (whole, password, unquote(password)) if len(secret) >= 4)
