"""Decide which rows a received message becomes. Only a project's own functions may touch the database.

A wanted message becomes a row for its handler and for each projection. Any other is kept whole at the source's
own destination: delivered if it was ignored, failed if it is malformed.
"""

import hashlib
from collections.abc import Callable

import msgspec
from django.db import Error

from .. import compat
from ..codec.keys import key_text
from ..conf import DestinationSettings, Problems, Source
from ..conf.problems import Mistake, suggest
from ..context.tenants import TenantFunction, tenant_function, tenant_text
from ..envelope import derived_message_id
from ..exceptions import InvalidOption, MessageTooLarge, MessagingError, UnreadableMessage, dotted
from ..outbox import options
from ..registry import Catalog
from ..schema import LOCAL, MAX_HEADER_BYTES, MAX_NAME_LENGTH, MAX_VERSION, SOURCE_PREFIX, Phase
from ..store.databases import aliases_in
from ..store.insert import NewRow
from ..text import describe, printable
from ..transports import CloudEvent, Received
from ..transports.loading import try_reader
from ..transports.reader import TOMBSTONE
from ..transports.wire import is_json, why_not_json, with_true_tenant_header
from . import kept

IGNORED = 'Ignored: its type is not in the source\'s "TYPES". List it there, then replay this row.'
# Room for a sender's own headers at their limit, and the CloudEvents attributes.
MAX_INBOUND_HEADER_BYTES = 4 * MAX_HEADER_BYTES


class Arrival(msgspec.Struct, frozen=True, gc=False):
    """One received message, as the rows that it is to become."""

    message: Received
    message_id: str
    rows: list[NewRow]
    phase: Phase = Phase.READY
    note: str = ""


class Parser:
    def __init__(self, catalog: Catalog, source: Source) -> None:
        self.source = source
        self.destination = SOURCE_PREFIX + source.name
        self._wanted = {
            name: (kind, receivers, min(each.policy.max_payload_bytes for each in receivers))
            for name, kind in catalog.inbound[source.name].items()
            if (receivers := receivers_of(catalog, kind.cls))
        }
        self._by_folded_name = {str(name).casefold(): name for name in self._wanted}
        problems = Problems()
        self._tenant_function = _tenant_function(source, problems)
        problems.raise_any()

    def read(self, message: Received, parse: Callable[[Received], CloudEvent]) -> Arrival:
        """Whatever the bytes, and whatever `parse` or TENANT does with them, there is a row.

        It raises only when one of those two has lost its database, which says nothing about the message.
        """
        try:
            return self._read(message, parse)
        except Exception as error:
            if isinstance(error, Error) and any(map(compat.is_lost, compat.thread_connections())):
                raise
            # Our own errors need no traceback. An error from a project's parse() does.
            note = describe(
                error.with_traceback(None) if isinstance(error, MessagingError) else error, self.source.secrets
            )
        if TOMBSTONE in message.headers and not message.body and "ce_id" not in message.headers:
            return self._keep(
                message, "(tombstone)", Phase.DELIVERED, "Ignored: a tombstone, which has no message in it."
            )
        return self._keep(message, "(malformed)", Phase.FAILED, note)

    def set_aside(self, arrival: Arrival, error: Exception) -> Arrival:
        """For a message that the database will not take as it is: failed rows that are small and hold only ASCII."""
        reason = describe(error, self.source.secrets).partition("\n")[0]
        note = f"The database refused this message. Correct the cause, then retry. {reason}"
        return self._keep(
            arrival.message, kept.REFUSED, Phase.FAILED, note.encode("ascii", "backslashreplace").decode()
        )

    def _keep(self, message: Received, name: str, phase: Phase, note: str) -> Arrival:
        payloads = kept.payloads(message, self.source.name, name)
        rows = [self._own_row(message_id, name, payload) for message_id, payload in payloads.items()]
        return Arrival(message, rows[0].message_id, rows, phase, note)

    def _read(self, message: Received, parse: Callable[[Received], CloudEvent]) -> Arrival:
        event = parse(message)
        if not (event.id and event.source and type(event.version) is int and 0 < event.version <= MAX_VERSION):
            raise UnreadableMessage("parse() must give the event an id, a source and a whole version from 1.")
        tenant = self._tenant_of(event)
        # Each tenant's sender may count its ids from 1.
        message_id = derived_message_id("inbound", event.source, event.id, *([tenant] if tenant else ()))
        if event.type not in self._wanted:
            if len(record := kept.encode(message)) > kept.ROW_BYTES:
                raise MessageTooLarge(f"The message takes {len(message.body)} bytes, more than one row can keep.")
            name = printable(event.type[:MAX_NAME_LENGTH])[:MAX_NAME_LENGTH]
            near = self._by_folded_name.get(event.type.casefold())
            note = f'{IGNORED} It differs from "{near}" only in letter case.' if near else IGNORED
            row = self._own_row(message_id, name, record.decode())._replace(tenant=tenant)
            return Arrival(message, message_id, [row], Phase.DELIVERED, note)
        kind, receivers, limit = self._wanted[event.type]
        size = len(event.data)
        if size > limit:
            raise MessageTooLarge(
                f"The data of {kind.name} takes {size} bytes, over MAX_PAYLOAD_BYTES ({limit}). Raise that, then retry."
            )
        if (payload := _json_text(event.data)) is None:
            raise UnreadableMessage(why_not_json(event))
        key = None if event.key is None else _key(event.key)
        # Middleware tells by this header that the other headers come from outside.
        headers = event.headers if "ce_source" in event.headers else {**event.headers, "ce_source": event.source}
        rest = (
            kind.name,
            event.version,
            size,
            payload,
            key,
            *options.header_columns(headers, MAX_INBOUND_HEADER_BYTES),
            tenant,
        )
        return Arrival(message, message_id, [NewRow(message_id, each.name, *rest) for each in receivers])

    def _tenant_of(self, event: CloudEvent) -> str | None:
        if self._tenant_function is None:
            return None
        try:
            return tenant_text(self._tenant_function(with_true_tenant_header(event)))
        except Exception as error:
            # The function need not understand the types that the source ignores.
            if event.type in self._wanted or isinstance(error, Error):
                raise
            return None

    def _own_row(self, message_id: str, name: str, payload: str) -> NewRow:
        return NewRow(message_id, self.destination, name, 1, len(payload.encode()), payload)


def _tenant_function(source: Source, problems: Problems) -> TenantFunction | None:
    return tenant_function(source.tenant, ("SOURCES", source.name, "TENANT"), problems, "event")


def _json_text(data: bytes) -> str | None:
    try:
        return data.decode() if is_json(data) else None
    except UnicodeDecodeError:
        return None


def _key(key: str) -> str | None:
    try:
        return key_text(key, "The key")
    except InvalidOption:
        if not isinstance(key, str):
            raise
        return f"sha256:{hashlib.sha256(key.encode(errors='surrogatepass')).hexdigest()}"


def receivers_of(catalog: Catalog, cls: type) -> list[DestinationSettings]:
    """Its projections, and its handler at the local destination that the class is routed to. Never a remote one."""
    if cls not in catalog.handlers[LOCAL]:
        return catalog.projections_of(cls)
    routed = [catalog.routes.get(cls), *(catalog.destinations[name] for name in catalog.events.get(cls, ()))]
    local = next((each for each in routed if each and each.name in catalog.local_names), catalog.destinations[LOCAL])
    return [local, *catalog.projections_of(cls)]


def check_sources(catalog: Catalog, problems: Problems) -> None:
    aliases = aliases_in(catalog.settings)
    for source in catalog.settings.sources.values():
        place = ("SOURCES", source.name)
        if source.transport and (reader := try_reader(source, problems)):
            reader.close()
        _tenant_function(source, problems)
        if source.database is None and len(aliases) > 1:
            problems.add(Mistake.BAD_DATABASE, place, f'needs a "DATABASE" for its rows: {" or ".join(aliases)}.')
        elif source.database not in (None, *aliases):
            complaint = f'is "{source.database}", which has no outbox. {suggest(source.database, aliases)}'
            problems.add(Mistake.BAD_DATABASE, (*place, "DATABASE"), complaint)
        for name, kind in catalog.inbound[source.name].items():
            if not receivers_of(catalog, kind.cls):
                problems.add(
                    Mistake.NO_HANDLER,
                    (*place, "TYPES", name),
                    f"is {dotted(kind.cls)}, but nothing handles it. Write a @message_handler or a"
                    " @projection_handler for it in the module `messaging` of an installed app.",
                )
