"""Store a source's messages, once for each tenant, sender and id. Retry and replay read a kept one again."""

import logging
import secrets
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial

from ..conf import Source
from ..envelope import Envelope, new_message_id
from ..exceptions import PermanentFailure, UnreadableMessage
from ..registry import Catalog
from ..schema import SOURCE_PREFIX, Phase, kind_in
from ..store import Store, wakeup
from ..store.chunks import in_chunks
from ..store.inbound import stored_ids, stored_payload, write_note
from ..store.insert import NewRow, insert
from ..store.table_checks import require_sound_tables
from ..transports.loading import build_reader
from . import kept
from .parsing import Arrival, Parser

logger = logging.getLogger("dirthara_messaging")

_OUTCOMES = {Phase.READY: "stored", Phase.DELIVERED: "ignored", Phase.FAILED: "malformed"}


class _RollBack(Exception):
    pass


def try_storing(store: Store, source: Source) -> None:
    """Raise unless the database takes a row now. The row is rolled back."""
    require_sound_tables(store)
    own = SOURCE_PREFIX + source.name
    # Random, so that it does not shrink to fit in the last free bytes of a full disk.
    payload = f'"{secrets.token_urlsafe(kept.SMALL_PART_BYTES)}"'
    row = NewRow(new_message_id(), own, kept.REFUSED, 1, len(payload), payload)
    with suppress(_RollBack), store.transaction():
        store.lock_destination(own)
        insert(store, [row], deduplicated=True, phase=Phase.FAILED)
        raise _RollBack


def store_arrivals(store: Store, source: Source, arrivals: Sequence[Arrival]) -> Counter[str]:
    """Commit those that are no repeats, and count what became of them. After a database error, call it again."""
    own = SOURCE_PREFIX + source.name
    with store.transaction():
        # Consumers of one source take turns, so that a key's rows get their ids in the broker's order.
        store.lock_destination(own)
        # A message is a repeat if it has a row for any receiver, or at this source. Other sources' rows do not count.
        seen = {
            message_id
            for message_id, destination in stored_ids(store, [arrival.message_id for arrival in arrivals])
            if destination == own or kind_in(destination) != "source"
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
                source.name,
                arrival.message_id,
                arrival.note.partition("\n")[0],
                extra={"message_id": arrival.message_id, "destination": own},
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
        for chunk in ([row] for row in rows) if rows[0].name == kept.REFUSED else in_chunks(rows):
            insert(store, chunk, deduplicated=True, phase=phase, note=note)
    return {row.destination for row in wanted}


def read_again(catalog: Catalog, source: Source, store: Store, envelope: Envelope) -> None:
    """The handler of a source's own rows: read the kept message with today's settings and code."""
    try:
        message = kept.restore(
            envelope.payload, source.name, partial(stored_payload, store, destination=envelope.destination)
        )
    except UnreadableMessage as error:
        raise PermanentFailure(str(error)) from None
    with closing(build_reader(source)) as reader:
        arrival = Parser(catalog, source).read(message, reader.parse)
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
