"""Turn messages into rows, in the caller's transaction."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from datetime import datetime, timedelta
from itertools import chain

from django.db.transaction import atomic

from .. import tracing
from ..codec.keys import Key, key_text
from ..conf import DestinationSettings
from ..conf.problems import suggest
from ..context import current_tenant, get_middleware
from ..envelope import derived_message_id, new_message_id
from ..exceptions import ConfigurationError, InvalidOption, MessageTooLarge, OutboxDisabled, dotted
from ..registry import Catalog, get_catalog
from ..schema import MAX_KEY_LENGTH, Phase
from ..store import Store, wakeup
from ..store.charsets import escaped_to_fit, require_fit
from ..store.chunks import CHUNK_BYTES, in_chunks
from ..store.databases import open_transaction
from ..store.insert import NewRow, insert, insert_once
from . import options
from .announcements import Announcement

# While testing.fake_messages() is active, the last of these takes messages in place of the database.
recorders: list[Callable[[object], None]] = []


def publish(
    message: object,
    *,
    delay: timedelta | float | None = None,
    at: datetime | None = None,
    key: Key | None = None,
    dedup_key: Key | None = None,
    headers: Mapping[str, str] | None = None,
    using: str | None = None,
) -> None:
    """Store the message for its route's destination, in the open transaction."""
    catalog = get_catalog()
    destination = _outbox_route(catalog, message)
    writer = Writer(catalog, delay=delay, at=at, key=key, headers=headers, using=using)
    writer.write(message, [destination], dedup_key)


def publish_many(
    messages: Iterable[object],
    *,
    delay: timedelta | float | None = None,
    at: datetime | None = None,
    key: Key | None = None,
    headers: Mapping[str, str] | None = None,
    using: str | None = None,
) -> None:
    """Store every message or none, in order and in bounded memory. The options apply to each."""
    if not isinstance(messages, Iterable):
        raise InvalidOption("publish_many() takes an iterable of messages. For one, use publish().")
    Writer(get_catalog(), delay=delay, at=at, key=key, headers=headers, using=using).write_many(messages)


class OutboxPublisher:
    """The MessagePublisher that stores each message for one destination."""

    def __init__(self, destination: str) -> None:
        self.destination = destination

    def publish(self, message: object) -> None:
        catalog = get_catalog()
        destination = catalog.destinations.get(self.destination)
        if destination is None or destination.publisher:
            known = [name for name, each in catalog.destinations.items() if not each.publisher]
            raise ConfigurationError(
                f'"{self.destination}" is no destination with a TRANSPORT. {suggest(self.destination, known)}'
            )
        Writer(catalog).write(message, [destination])


def _outbox_route(catalog: Catalog, message: object) -> DestinationSettings:
    destination = catalog.route_of(message)
    if destination.publisher:
        raise ConfigurationError(
            f'{dotted(type(message))} is routed to "{destination.name}", a PUBLISHER, which has no outbox.'
            " Use dirthara_messaging.publish(), or give the destination a TRANSPORT."
        )
    return destination


def _deduplicated_id(name: str, dedup_key: Key, tenant: str | None) -> str:
    if text := key_text(dedup_key, "dedup_key="):
        return derived_message_id("dedup_key", name, text, *([tenant] if tenant else ()))
    raise InvalidOption("dedup_key= is empty, so it would make all such messages one. Pass None instead.")


class Writer:
    """One call's options and transaction. It refuses before any SQL, so the transaction stays usable."""

    def __init__(
        self,
        catalog: Catalog,
        *,
        delay: timedelta | float | None = None,
        at: datetime | None = None,
        key: Key | None = None,
        headers: Mapping[str, str] | None = None,
        using: str | None = None,
    ) -> None:
        if not catalog.settings.enabled:
            raise OutboxDisabled('The outbox is off. Set DIRTHARA_MESSAGING["ENABLED"] to True to publish.')
        self.catalog = catalog
        self.due = options.due_time(delay, at)
        self.key = key_text(key, "key=")
        self.headers = options.with_cause(headers)
        self.header_columns = options.header_columns(self.headers)
        self.traced = tracing.enabled()
        self.store = Store(open_transaction(using))
        self.tenant = current_tenant(self.store.connection)
        self.middleware = get_middleware()
        self._announcement: Announcement | None = None

    def write(self, message: object, destinations: Sequence[DestinationSettings], dedup_key: Key | None = None) -> None:
        """One row for each destination, under one id. With none, a delivered row that says so."""
        row = self._row(message, destinations or [self.catalog.no_receiver], dedup_key)
        if recorders:
            recorders[-1](message)
        elif not destinations:
            if self.catalog.no_receiver.policy.retention_seconds != 0:
                insert(
                    self.store,
                    [row],
                    phase=Phase.DELIVERED,
                    note="No destination or projection takes this event.",
                )
        elif dedup_key is None:
            self._insert([row] + [row._replace(destination=other.name) for other in destinations[1:]])
        elif insert_once(self.store, row, self.due, self._ids_under_aliases(message, dedup_key)):
            self._announce([row])

    def write_many(self, messages: Iterable[object]) -> None:
        if recorders:
            for message in [message for message in messages if self._routed_row(message)]:
                recorders[-1](message)
            return
        chunks = in_chunks(map(self._routed_row, messages))
        first, second = next(chunks, []), next(chunks, [])
        # If a later message is refused, the chunks that were already written must be rolled back.
        with atomic(using=self.store.connection.alias) if second else nullcontext():
            for chunk in filter(None, chain([first, second], chunks)):
                self._insert(chunk)

    def _ids_under_aliases(self, message: object, dedup_key: Key) -> list[str]:
        """The first message with this dedup_key may have been published before its class was renamed."""
        aliases = self.catalog.type_of(type(message)).aliases
        return [_deduplicated_id(alias, dedup_key, self.tenant) for alias in aliases]

    def _routed_row(self, message: object) -> NewRow:
        return self._row(message, (_outbox_route(self.catalog, message),), None)

    def _row(self, message: object, destinations: Sequence[DestinationSettings], dedup_key: Key | None) -> NewRow:
        """The row for the first destination, once the payload is known to fit them all."""
        kind = self.catalog.type_of(type(message))
        payload = kind.codec.encode(message)
        if not payload.isascii():
            # Before it is measured, since escapes make it longer.
            payload = escaped_to_fit(self.store, payload.decode()).encode()
        for destination in destinations:
            if len(payload) > destination.policy.max_payload_bytes:
                raise MessageTooLarge(
                    f"{kind.codec.label} takes {len(payload)} bytes, over MAX_PAYLOAD_BYTES"
                    f' ({destination.policy.max_payload_bytes}) of "{destination.name}".'
                    " Store the data elsewhere and publish its id."
                )
        key = self.key
        if key is None and kind.key_field:
            key = key_text(getattr(message, kind.key_field), f"The KEY field {kind.key_field!r}")
        if key:
            require_fit(self.store, key, "The key", MAX_KEY_LENGTH)
        message_id = new_message_id() if dedup_key is None else _deduplicated_id(kind.name, dedup_key, self.tenant)
        headers, name = self.header_columns, destinations[0].name
        if self.traced or self.middleware.adds_headers:
            added = tracing.creation_headers(message_id, name) if self.traced else {}
            headers = options.header_columns(added | self.middleware.headers_for(message) | self.headers)
        text = payload.decode()
        return NewRow(message_id, name, kind.name, kind.version, len(payload), text, key, *headers, self.tenant)

    def _insert(self, rows: list[NewRow]) -> None:
        # An event's rows repeat its payload, and together they may be more than one statement can hold.
        large = len(rows) > 1 and rows[0].message_id == rows[1].message_id and rows[0].size * len(rows) > CHUNK_BYTES
        for part in ([row] for row in rows) if large else [rows]:
            insert(self.store, part, due=self.due)
        self._announce(rows)

    def _announce(self, rows: list[NewRow]) -> None:
        connection = self.store.connection
        if self.due is None:
            wakeup.after_commit(self.store, {row.destination for row in rows})
        if Announcement.is_wanted(connection):
            self._announcement = self._announcement or Announcement(connection, self.catalog.settings.service)
            self._announcement.add(rows)
