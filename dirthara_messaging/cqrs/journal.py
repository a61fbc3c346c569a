"""An aggregate's events, from being recorded until their rows are committed."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..compat import TransactionWatch
from ..events import dispatch_with_keys
from ..store.dialects import Connection


@dataclass(eq=False, slots=True)
class Entry:
    """One recording. The same event object may be recorded twice."""

    event: object


class Journal:
    def __init__(self, events: Iterable[object] = ()) -> None:
        self._unsaved = deque(map(Entry, events))
        self._written: list[tuple[TransactionWatch, Entry]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the aggregate takes its unsaved events along, but no connection.
        return Journal, ([entry.event for entry in self.unsaved()],)

    def record(self, event: object) -> Entry:
        self._unsaved.append(entry := Entry(event))
        return entry

    def unsaved(self) -> deque[Entry]:
        """The events to write next: first those whose rows were rolled back, then those that never had rows."""
        while self._written and self._written[-1][0].rolled_back:
            self._unsaved.appendleft(self._written.pop()[1])
        if self._written and self._written[-1][0].committed:
            self._written.clear()
        return self._unsaved

    def pull(self) -> list[Any]:
        events = [entry.event for entry in self.unsaved()]
        self._unsaved.clear()
        return events

    def mark_written(self, watch: TransactionWatch, count: int) -> None:
        self._written += [(watch, self._unsaved.popleft()) for _ in range(count)]

    def forget(self, entries: set[Entry]) -> None:
        self._unsaved = deque(entry for entry in self.unsaved() if entry not in entries)


def write_journals(keys: Mapping[Journal, str | None], connection: Connection) -> None:
    """Inside an atomic block, write the unsaved events of these journals, each under its key. All or none."""
    entries = {journal: list(journal.unsaved()) for journal in keys}
    events = ((entry.event, key) for journal, key in keys.items() for entry in entries[journal])
    dispatch_with_keys(events, using=connection.alias)
    watch = TransactionWatch(connection)
    for journal, written in entries.items():
        journal.mark_written(watch, len(written))
