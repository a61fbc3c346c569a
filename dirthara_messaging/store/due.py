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


class Horizon:
    """The time at which searches for due rows begin, as the last full search found nothing to take before it."""

    def __init__(self) -> None:
        # The time, with the number of drops before its full search began. A later drop voids it.
        self._start: tuple[datetime | None, int] = (None, 0)
        self.drops = 0

    @property
    def start(self) -> datetime | None:
        start, drops = self._start
        return start if drops == self.drops else None

    def move(self, start: datetime | None, drops: int) -> None:
        self._start = (start, drops)

    def drop(self) -> None:
        """Held rows were woken, and they keep their old place in the index."""
        self.drops += 1


@dataclass(frozen=True)
class Scope:
    """One destination's rows, and of a local one only the names and versions that this process knows."""

    destination: str
    condition: str = ""
    params: tuple[str, ...] = ()
    horizon: Horizon = field(default_factory=Horizon, compare=False)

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
        """Those that may be taken, past `after` or else past the horizon."""
        if after is None and (start := self.horizon.start):
            after = (start, 0)
        return self._ready_rows(store, self.takeable(store), after)

    def known_rows(self, store: Store, after: Position | None = None) -> tuple[str, list[object]]:
        """Those that have come due, leased or not, whatever the horizon."""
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
