"""After the commit, tell listeners what was published. Until then, keep little of it in memory."""

import pickle
import weakref
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from tempfile import SpooledTemporaryFile

from django.dispatch import Signal

from .. import compat
from ..envelope import Envelope, read_headers
from ..signals import message_published
from ..store.dialects import Connection
from ..store.insert import NewRow

# For metrics, which need no payloads. It is sent with `counts`, the rows of each destination, and `using`.
rows_published = Signal()

_SPOOL_BYTES = 8_000_000


class Announcement:
    """The rows of one call. They are in one savepoint, so one on_commit hook serves them all."""

    def __init__(self, connection: Connection, source: str) -> None:
        self._alias, self._source = connection.alias, source
        self._counts: Counter[str] = Counter()
        self._first: list[NewRow] = []
        self._spool: SpooledTemporaryFile[bytes] | None = None
        self._spooled_chunks = 0
        connection.on_commit(self._send)

    @staticmethod
    def is_wanted(connection: Connection) -> bool:
        is_heard = compat.has_receivers(message_published) or compat.has_receivers(rows_published)
        return is_heard and compat.in_atomic_block(connection)

    def add(self, rows: list[NewRow]) -> None:
        self._counts.update(row.destination for row in rows)
        if not compat.has_receivers(message_published):
            return
        if not self._first:
            self._first = rows
            return
        # They cannot be read back from the table, where a dispatcher may already have deleted them.
        if self._spool is None:
            self._spool = SpooledTemporaryFile(_SPOOL_BYTES)  # noqa: SIM115
            # Django has no hook for a rollback: it only drops this object.
            weakref.finalize(self, self._spool.close)
        pickle.dump(rows, self._spool)
        self._spooled_chunks += 1

    def _rows(self) -> Iterator[NewRow]:
        yield from self._first
        if self._spool is not None:
            self._spool.seek(0)
            for _ in range(self._spooled_chunks):
                yield from pickle.load(self._spool)

    def _send(self) -> None:
        rows_published.send_robust(Envelope, counts=self._counts, using=self._alias)
        now = datetime.now(UTC)
        for row in self._rows():
            headers = read_headers(row.headers) if row.headers else {}
            envelope = Envelope(
                row.message_id,
                self._source,
                row.name,
                row.version,
                row.key,
                row.payload.encode(),
                headers,
                now,
                0,
                row.destination,
                row.tenant,
            )
            message_published.send_robust(Envelope, envelope=envelope, using=self._alias)
