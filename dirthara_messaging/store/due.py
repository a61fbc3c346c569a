"""Which rows a dispatcher may take."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from ..schema import DUE_INDEX, Phase
from .store import Store
from .together import Query, value_of_each

# A row's place in the due index: its `due_at` and id.
Position = tuple[datetime, int]


class ScopeBookmark:
    """The time at which searches for due rows start, as the last full search found nothing to take before it."""

    def __init__(self) -> None:
        # Rises with each clear(), so that a full search that is still running cannot bring the bookmark back.
        self.version = 0
        self._start: tuple[datetime | None, int] = (None, 0)

    @property
    def start(self) -> datetime | None:
        start, version = self._start
        return start if version == self.version else None

    def move(self, start: datetime | None, version: int) -> None:
        """`version` is the one from before the full search began."""
        self._start = (start, version)

    def clear(self) -> None:
        """Call this after waking held rows. They keep their old place in the index, which may be before the start."""
        self.version += 1


@dataclass(frozen=True)
class Scope:
    """One destination's rows, and of a local one only the names and versions that this process knows."""

    destination: str
    condition: str = ""
    params: tuple[str, ...] = ()
    bookmark: ScopeBookmark = field(default_factory=ScopeBookmark, compare=False)

    @classmethod
    def of_names(cls, destination: str, newest_versions: Mapping[str, int]) -> "Scope":
        names = defaultdict(list)
        for name, version in newest_versions.items():
            names[version].append(name)
        terms = [
            f"version <= {version} AND name IN ({', '.join(['%s'] * len(each))})" for version, each in names.items()
        ]
        params = tuple(name for each in names.values() for name in each)
        return cls(destination, f" AND ({' OR '.join(terms) or 'FALSE'})", params)

    def takeable(self, store: Store) -> str:
        """SQL that takes `params`: the row is due, has no live lease, and is known."""
        now = store.dialect.now
        return f"due_at <= {now} AND (lease_until IS NULL OR lease_until <= {now}){self.condition}"

    def due_rows(self, store: Store, after: Position | None = None) -> tuple[str, list[object]]:
        """Those that may be taken, past `after` or else past the bookmark."""
        if after is None and (start := self.bookmark.start):
            after = (start, 0)
        return self._ready_rows(store, self.takeable(store), after)

    def known_rows(self, store: Store, after: Position | None = None) -> tuple[str, list[object]]:
        """Those that have come due, leased or not, wherever the bookmark is."""
        return self._ready_rows(store, f"due_at <= {store.dialect.now}{self.condition}", after)

    def _ready_rows(self, store: Store, condition: str, after: Position | None) -> tuple[str, list[object]]:
        source = f"FROM {store.dialect.table(DUE_INDEX)} WHERE phase = {Phase.READY:d} AND destination = %s"
        past, position = store.dialect.after(*after) if after else ("TRUE", [])
        return f"{source} AND {condition} AND {past}", [self.destination, *self.params, *position]


def having_rows(store: Store, sources: Sequence[Query]) -> list[bool]:
    """For each `FROM … WHERE …` on the due index, whether it has a row. One statement, and no lock."""
    # ORDER BY keeps PostgreSQL on the index, where EXISTS would bet on a scan of the table.
    ids = value_of_each(store, [(f"SELECT id {source} ORDER BY due_at LIMIT 1", params) for source, params in sources])
    return [row_id is not None for row_id in ids]


def first_times(store: Store, sources: Sequence[Query]) -> list[datetime | None]:
    """For each `FROM … WHERE …` on the due index, the earliest `due_at`."""
    time = store.dialect.time_text("due_at")
    found = value_of_each(store, [(f"SELECT {time} {sql} ORDER BY due_at LIMIT 1", params) for sql, params in sources])
    return [datetime.fromisoformat(text) if text else None for text in found]
