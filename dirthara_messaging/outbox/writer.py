"""Turn messages into rows, in the caller's transaction."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from datetime import datetime, timedelta
from itertools import chain

from django.db.transaction import atomic

from .. import tracing
from ..codec.keys import Key, key_text
from ..conf import DestinationSettings
from ..context import current_tenant, get_middleware, has_tenants
from ..envelope import derived_message_id, new_message_id, read_headers
from ..exceptions import InvalidOption, MessageTooLarge, OutboxDisabled
from ..registry import Catalog
from ..schema import MAX_KEY_LENGTH, MAX_TENANT_LENGTH, Phase, kind_in
from ..store import Store, wakeup
from ..store.cancel import Replaceable, replace
from ..store.charsets import escaped_to_fit, require_fit
from ..store.chunks import in_chunks
from ..store.databases import open_transaction
from ..store.insert import NewRow, insert, insert_once
from . import options
from .announcements import Announcement
from .recording import recorders


def require_enabled(catalog: Catalog) -> None:
    if not catalog.settings.enabled:
        raise OutboxDisabled('The outbox is off. Set DIRTHARA_MESSAGING["ENABLED"] to True to publish.')


def replaceable(catalog: Catalog, store: Store, cls: type, replace_key: str, tenant: str | None) -> Replaceable:
    require_fit(store, replace_key, "replace_key=", MAX_KEY_LENGTH)
    require_fit(store, tenant or "", "The tenant", MAX_TENANT_LENGTH)
    kind = catalog.type_of(cls)
    # Other names are left out, because a database with a narrow character set would refuse the query.
    others = (name for name in catalog.destinations if name.isascii() and not kind_in(name))
    return Replaceable((kind.name, *kind.aliases), replace_key, tenant, [*{catalog.routes[cls].name, *others}])


def _deduplicated_id(name: str, dedup_key: Key, tenant: str | None) -> str:
    if text := key_text(dedup_key, "dedup_key="):
        return derived_message_id("dedup_key", name, text, *([tenant] if tenant else ()))
    raise InvalidOption("dedup_key= is empty, so it would make all such messages one. Pass None instead.")


def _copies(row: NewRow, destinations: Sequence[DestinationSettings]) -> list[NewRow]:
    """An event's rows for the destinations after the first."""
    return [row._replace(destination=other.name) for other in destinations[1:]]


# A message or an event, and its key.
Keyed = tuple[object, str | None]
# The destinations of a message or an event. They must be the same for all of its class.
FindDestinations = Callable[[object], Sequence[DestinationSettings]]


class Writer:
    """One call's options and transaction. It refuses before any SQL, so the transaction stays usable."""

    _announcement: Announcement | None = None

    def __init__(
        self,
        catalog: Catalog,
        delay: timedelta | float | None = None,
        at: datetime | None = None,
        key: Key | None = None,
        headers: Mapping[str, str] | None = None,
        using: str | None = None,
    ) -> None:
        require_enabled(catalog)
        self.catalog = catalog
        # Most calls have no options, and a publish is counted in microseconds.
        self.due = None if delay is None and at is None else options.due_time(delay, at)
        self.key = None if key is None else key_text(key, "key=")
        self.headers = options.with_cause(headers)
        self.header_columns = options.header_columns(self.headers) if self.headers else (None, None)
        self.traced = tracing.enabled()
        self.store = Store(open_transaction(using))
        self.tenant = current_tenant(self.store.connection)
        self.middleware = get_middleware()

    def write(self, message: object, destinations: Sequence[DestinationSettings]) -> str:
        """One row for each destination, under one id. With none, a delivered row that says so."""
        row = self._row(message, destinations or (self.catalog.no_receiver,), self.key)
        if recorders:
            self._record(message, row)
        elif len(destinations) == 1:
            insert(self.store, [row], due=self.due)
            self._announce([row])
        else:
            for chunk in in_chunks([row, *_copies(row, destinations)]):
                self._insert(chunk)
        return row.message_id

    def write_once(self, message: object, destination: DestinationSettings, dedup_key: Key) -> str:
        """For a repeat, return the id of the first message."""
        kind = self.catalog.type_of(type(message))
        # The first message with this dedup_key may have been published before its class was renamed.
        message_id, *old_ids = (_deduplicated_id(name, dedup_key, self.tenant) for name in (kind.name, *kind.aliases))
        row = self._row(message, (destination,), self.key, message_id)
        if recorders:
            self._record(message, row, dedup_key=key_text(dedup_key, "dedup_key="))
        elif first_id := insert_once(self.store, row, self.due, old_ids):
            return first_id
        else:
            self._announce([row])
        return message_id

    def replace(
        self, message: object, destination: DestinationSettings, replace_key: str, max_delay: float | None
    ) -> str:
        row = self._row(message, (destination,), self.key)
        which = replaceable(self.catalog, self.store, type(message), replace_key, self.tenant)
        if recorders:
            limit = None if max_delay is None else timedelta(seconds=max_delay)
            self._record(message, row, replace_key=replace_key, max_delay=limit)
        else:
            replace(self.store, row, which, self.due, max_delay)
            self._announce([row])
        return row.message_id

    def write_many(self, messages: Iterable[Keyed], find_destinations: FindDestinations) -> None:
        if recorders:
            for message, row in [(each[0], next(self._rows([each], find_destinations))) for each in messages]:
                self._record(message, row)
            return
        chunks = in_chunks(self._rows(messages, find_destinations))
        first, second = next(chunks, []), next(chunks, [])
        # If a later message is refused, the chunks that were already written must be rolled back.
        with atomic(using=self.store.connection.alias) if second else nullcontext():
            for chunk in filter(None, chain([first, second], chunks)):
                self._insert(chunk)

    def _rows(self, messages: Iterable[Keyed], find_destinations: FindDestinations) -> Iterator[NewRow]:
        may_switch = has_tenants()
        by_class: dict[type, Sequence[DestinationSettings]] = {}
        for message, key in messages:
            if (destinations := by_class.get(type(message))) is None:
                destinations = by_class[type(message)] = find_destinations(message) or (self.catalog.no_receiver,)
            if may_switch:
                # A generator may go from one tenant to the next.
                self.tenant = current_tenant(self.store.connection)
            yield (row := self._row(message, destinations, key))
            if len(destinations) > 1:
                yield from _copies(row, destinations)

    def _row(
        self, message: object, destinations: Sequence[DestinationSettings], key: str | None, message_id: str = ""
    ) -> NewRow:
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
        if key is None and kind.key_field:
            key = key_text(getattr(message, kind.key_field), f"The KEY field {kind.key_field!r}")
        if key:
            require_fit(self.store, key, "The key", MAX_KEY_LENGTH)
        message_id = message_id or new_message_id()
        name = destinations[0].name
        headers, correlation_id = self.header_columns
        if self.traced or self.middleware.adds_headers:
            added = tracing.creation_headers(message_id, name) if self.traced else {}
            headers, correlation_id = options.header_columns(
                added | self.middleware.headers_for(message) | self.headers
            )
        size, text = len(payload), payload.decode()
        return NewRow(message_id, name, kind.name, kind.version, size, text, key, headers, correlation_id, self.tenant)

    def _record(self, message: object, row: NewRow, **details: object) -> None:
        if isinstance(self.due, datetime):
            details["at"] = self.due
        elif self.due is not None:
            details["delay"] = timedelta(seconds=self.due)
        headers = read_headers(row.headers) if row.headers else {}
        recorders[-1].record(message, id=row.message_id, key=row.key, headers=headers, tenant=row.tenant, **details)

    def _insert(self, rows: list[NewRow]) -> None:
        no_receiver = self.catalog.no_receiver
        if unwanted := [row for row in rows if row.destination == no_receiver.name]:
            rows = [row for row in rows if row.destination != no_receiver.name]
            if no_receiver.policy.retention_seconds != 0:
                note = "No destination or projection takes this event."
                insert(self.store, unwanted, phase=Phase.DELIVERED, note=note)
        if rows:
            insert(self.store, rows, due=self.due)
            self._announce(rows)

    def _announce(self, rows: list[NewRow]) -> None:
        connection = self.store.connection
        if self.due is None and self.store.dialect.has_notify:
            wakeup.after_commit(self.store, {row.destination for row in rows})
        if Announcement.is_wanted(connection):
            self._announcement = self._announcement or Announcement(connection, self.catalog.settings.service)
            self._announcement.add(rows)
