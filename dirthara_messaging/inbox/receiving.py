"""Turn what a source's reader received into rows, once for each CloudEvents source and id.

A wanted message becomes a row for its handler and for each projection. Any other is kept whole at the source's
own destination: delivered if it was ignored, failed if it is malformed. Retry and replay read such a row again.
"""

import hashlib
import logging
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

import msgspec

from ..codec.keys import key_text
from ..conf import DestinationSettings, Problems, Source
from ..conf.problems import Mistake, suggest
from ..envelope import Envelope, derived_message_id, new_message_id
from ..exceptions import InvalidOption, MessageTooLarge, MessagingError, PermanentFailure, UnreadableMessage, dotted
from ..outbox import options
from ..registry import Catalog
from ..schema import LOCAL, MAX_HEADER_BYTES, MAX_NAME_LENGTH, MAX_VERSION, SOURCE_PREFIX, Phase, kind_in
from ..store import Store, wakeup
from ..store.chunks import in_chunks
from ..store.databases import aliases_in
from ..store.inbound import stored_ids, stored_payload, write_note
from ..store.insert import NewRow, insert
from ..store.table_checks import require_sound_tables
from ..text import describe, printable
from ..transports import CloudEvent, Received
from ..transports.loading import build_reader, try_reader
from ..transports.reader import TOMBSTONE
from ..transports.wire import is_json, why_not_json
from . import kept

logger = logging.getLogger("dirthara_messaging")

MALFORMED, REFUSED = "(malformed)", "(refused)"
IGNORED = 'Ignored: its type is not in the source\'s "TYPES". List it there, then replay this row.'
# Room for a sender's own headers at their limit, and the CloudEvents attributes.
MAX_INBOUND_HEADER_BYTES = 4 * MAX_HEADER_BYTES

_OUTCOMES = {Phase.READY: "stored", Phase.DELIVERED: "ignored", Phase.FAILED: "malformed"}


class Arrival(msgspec.Struct, frozen=True, gc=False):
    """One received message, as the rows that it is to become."""

    message: Received
    message_id: str
    rows: list[NewRow]
    phase: Phase = Phase.READY
    note: str = ""


class _RollBack(Exception):
    pass


class Inbox:
    def __init__(self, catalog: Catalog, source: Source) -> None:
        self.source = source
        self.destination = SOURCE_PREFIX + source.name
        self._wanted = {
            name: (kind, receivers, min(each.policy.max_payload_bytes for each in receivers))
            for name, kind in catalog.inbound[source.name].items()
            if (receivers := receivers_of(catalog, kind.cls))
        }
        self._by_folded_name = {str(name).casefold(): name for name in self._wanted}

    def read(self, message: Received, parse: Callable[[Received], CloudEvent]) -> Arrival:
        """Never raises: whatever the bytes, and whatever `parse` does with them, there is a row."""
        try:
            return self._read(message, parse)
        except Exception as error:
            # Ours need no traceback. One from a project's own parse() does.
            note = describe(
                error.with_traceback(None) if isinstance(error, MessagingError) else error, self.source.secrets
            )
        record = kept.keep(message)
        if TOMBSTONE in message.headers and not message.body and "ce_id" not in message.headers:
            note = "Ignored: a tombstone, which has no message in it."
            return self._kept(message, "(tombstone)", _digest(record), kept.in_parts(record), Phase.DELIVERED, note)
        return self._kept(message, MALFORMED, _digest(record), kept.in_parts(record), Phase.FAILED, note)

    def set_aside(self, arrival: Arrival, error: Exception) -> Arrival:
        """For a message that the database will not take as it is: failed rows that are small and hold only ASCII."""
        record = kept.keep(arrival.message)
        digest, reason = _digest(record), describe(error, self.source.secrets).partition("\n")[0]
        note = f"The database refused this message. Correct the cause, then retry. {reason}"
        note = note.encode("ascii", "backslashreplace").decode()
        return self._kept(arrival.message, REFUSED, digest, kept.in_small_parts(record, digest), Phase.FAILED, note)

    def _kept(self, message: Received, name: str, digest: str, parts: list[str], phase: Phase, note: str) -> Arrival:
        rows = [self._own_row(self._part_id(name, digest, number), name, part) for number, part in enumerate(parts)]
        return Arrival(message, rows[0].message_id, rows, phase, note)

    def _part_id(self, name: str, digest: str, number: int) -> str:
        # Not the sender's id, so that a corrected message under that id is no repeat.
        return derived_message_id(name, self.source.name, digest, str(number))

    def restore(self, store: Store, payload: bytes) -> Received:
        """The message that a row keeps, or of which it keeps a part."""
        if (part := kept.as_part(payload)) and part.digest:
            ids = (self._part_id(REFUSED, part.digest, number) for number in range(part.of))
            parts = [kept.as_part(stored_payload(store, each, self.destination)) for each in ids]
            if _digest(record := b"".join(each.base64 for each in parts if each)) == part.digest:
                payload = record
        return kept.restore(payload)

    def _read(self, message: Received, parse: Callable[[Received], CloudEvent]) -> Arrival:
        event = parse(message)
        if not (event.id and event.source and type(event.version) is int and 0 < event.version <= MAX_VERSION):
            raise UnreadableMessage("parse() must give the event an id, a source and a whole version from 1.")
        message_id = derived_message_id("inbound", event.source, event.id)
        if event.type not in self._wanted:
            if len(record := kept.keep(message)) > kept.ROW_BYTES:
                raise MessageTooLarge(f"The message takes {len(message.body)} bytes, more than one row can keep.")
            name = printable(event.type[:MAX_NAME_LENGTH])[:MAX_NAME_LENGTH]
            near = self._by_folded_name.get(event.type.casefold())
            note = f'{IGNORED} It differs from "{near}" only in letter case.' if near else IGNORED
            row = self._own_row(message_id, name, record.decode())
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
        rest = (
            kind.name,
            event.version,
            size,
            payload,
            key,
            *options.header_columns(event.headers, MAX_INBOUND_HEADER_BYTES),
        )
        return Arrival(message, message_id, [NewRow(message_id, each.name, *rest) for each in receivers])

    def _own_row(self, message_id: str, name: str, payload: str) -> NewRow:
        return NewRow(message_id, self.destination, name, 1, len(payload.encode()), payload)

    def try_storing(self, store: Store) -> None:
        """Raise unless the database takes a row now. The row is rolled back."""
        require_sound_tables(store)
        # Random, so that it does not shrink to fit in the last free bytes of a full disk.
        row = self._own_row(new_message_id(), REFUSED, f'"{secrets.token_urlsafe(kept.SMALL_PART_BYTES)}"')
        with suppress(_RollBack), store.transaction():
            store.lock_destination(self.destination)
            insert(store, [row], deduplicated=True, phase=Phase.FAILED)
            raise _RollBack

    def store(self, store: Store, arrivals: Sequence[Arrival]) -> Counter[str]:
        """Commit those that are no repeats, and count what became of them. After a database error, call it again."""
        with store.transaction():
            # Consumers of one source take turns, so that a key's rows get their ids in the broker's order.
            store.lock_destination(self.destination)
            # A row for any receiver is the memory. That another source ignored the message is not.
            seen = {
                message_id
                for message_id, destination in stored_ids(store, [arrival.message_id for arrival in arrivals])
                if destination == self.destination or kind_in(destination) != "source"
            }
            new = []
            for arrival in arrivals:
                if arrival.message_id not in seen:
                    seen.add(arrival.message_id)
                    new.append(arrival)
            destinations = _insert(store, new)
        wakeup.notify(store, destinations)
        for arrival in new:
            if arrival.phase is Phase.FAILED:
                logger.error(
                    'A message from "%s" is kept as the failed row %s: %s',
                    self.source.name,
                    arrival.message_id,
                    arrival.note.partition("\n")[0],
                    extra={"message_id": arrival.message_id, "destination": self.destination},
                )
        return Counter(_OUTCOMES[arrival.phase] for arrival in new) + Counter(repeated=len(arrivals) - len(new))


def _insert(store: Store, arrivals: Sequence[Arrival], *, skip_repeats: bool = False) -> set[str]:
    """Return the destinations that now have something to do."""
    wanted = [row for arrival in arrivals if arrival.phase is Phase.READY for row in arrival.rows]
    for chunk in in_chunks(wanted):
        insert(store, chunk, deduplicated=True, skip_repeats=skip_repeats)
    others: dict[tuple[Phase, str], list[NewRow]] = defaultdict(list)
    for arrival in arrivals:
        if arrival.phase is not Phase.READY:
            others[arrival.phase, arrival.note] += arrival.rows
    for (phase, note), rows in others.items():
        # The parts of a refused message must not add up to a statement as large as the one that was refused.
        for chunk in ([row] for row in rows) if rows[0].name == REFUSED else in_chunks(rows):
            insert(store, chunk, deduplicated=True, phase=phase, note=note)
    return {row.destination for row in wanted}


def _digest(record: bytes) -> str:
    return hashlib.sha256(record).hexdigest()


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


def read_again(catalog: Catalog, source: Source, store: Store, envelope: Envelope) -> None:
    """The handler of a source's own rows: read the kept message with today's settings and code."""
    inbox = Inbox(catalog, source)
    try:
        message = inbox.restore(store, envelope.payload)
    except UnreadableMessage as error:
        raise PermanentFailure(str(error)) from None
    with closing(build_reader(inbox.source)) as reader:
        arrival = inbox.read(message, reader.parse)
    if arrival.phase is Phase.FAILED:
        raise PermanentFailure(arrival.note.partition("\n")[0])
    if arrival.phase is Phase.DELIVERED:
        note = arrival.note
    elif all(kind_in(destination) == "source" for _, destination in stored_ids(store, [arrival.message_id])):
        wakeup.after_commit(store, _insert(store, [arrival], skip_repeats=True))
        note = f"Read again, and stored for its receivers as {arrival.message_id}."
    else:
        note = f"Read again: its receivers already have it as {arrival.message_id}."
    write_note(store, envelope.id, envelope.destination, note)


def check_sources(catalog: Catalog, problems: Problems) -> None:
    aliases = aliases_in(catalog.settings)
    for source in catalog.settings.sources.values():
        place = ("SOURCES", source.name)
        if source.transport and (reader := try_reader(source, problems)):
            reader.close()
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
