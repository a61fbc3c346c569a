"""One source's loop: receive a batch, commit its rows, acknowledge."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from functools import partial
from itertools import count
from typing import TypeVar

from django.db import Error, IntegrityError, connections

from ..conf.problems import suggest
from ..exceptions import ConfigurationError, DispatchError, OutboxDisabled, OutboxNotMigrated, TransportUnavailable
from ..registry import Catalog
from ..store import Store
from ..store.conflicts import can_rerun, rerun_on_conflict
from ..store.databases import outbox_aliases, require_outbox_alias
from ..store.pool import Pool
from ..text import describe
from ..transports import Reader
from ..transports.loading import build_reader
from ..transports.reader import BATCH_BYTES
from .parsing import Arrival, Parser
from .storing import store_arrivals, try_storing

logger = logging.getLogger("dirthara_messaging")

T = TypeVar("T")

_WAIT_SECONDS = 0.25
_MAX_PAUSE_SECONDS = 5
# A message counts as refused when it has failed this often while the database took other rows.
_REFUSALS = 3
# How often a batch may meet an id that another writer has just stored.
_MAX_CLASHES = 10
# How long a stop waits for the batch under way. What is cut short was not acknowledged, and comes again.
_GRACE_SECONDS = 5


def _in_thread(name: str, work: Callable[[], T]) -> Future[T]:
    """Run it in a daemon thread. With an executor, Python would wait for the thread before it exits."""
    ended: Future[T] = Future()

    def run() -> None:
        try:
            ended.set_result(work())
        except BaseException as error:
            ended.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return ended


class Consumer:
    def __init__(self, catalog: Catalog, name: str, *, once: bool = False, batch_size: int | None = None) -> None:
        settings = catalog.settings
        if not settings.enabled:
            raise OutboxDisabled('The outbox is off. Set DIRTHARA_MESSAGING["ENABLED"] to True to consume.')
        if name.strip() not in settings.sources:
            remedy = suggest(name, settings.sources) if settings.sources else 'Add it to DIRTHARA_MESSAGING["SOURCES"].'
            raise ConfigurationError(f'There is no source "{name}". {remedy}')
        self.source = settings.sources[name.strip()]
        self.alias = require_outbox_alias(self.source.database or outbox_aliases()[0])
        self.once = once
        self.batch_size = batch_size or settings.policy.batch_size
        self.totals: Counter[str] = Counter()
        self._parser = Parser(catalog, self.source)
        self._pool = Pool(self.alias, 1, max(2.0, settings.policy.lease_seconds))
        self._stop_by: float | None = None
        self._down_since: float | None = None
        self._down = ""

    def request_stop(self) -> None:
        """Safe in a signal handler, as it takes no lock."""
        self._stop_by = self._stop_by or time.monotonic() + _GRACE_SECONDS

    def run(self, on_tick: Callable[[], object] = lambda: None) -> None:
        """The work is done in a thread, so that this one can end a silent database call, and can always stop."""

        def work() -> None:
            with closing(self._pool.members[0]):
                self._work()

        ended = _in_thread(f"outbox source {self.source.name}", work)
        try:
            while not wait([ended], _WAIT_SECONDS).done:
                if self._stop_by and time.monotonic() > self._stop_by:
                    return
                self._pool.members[0].cut_if_silent()
                on_tick()
        finally:
            self.request_stop()
        ended.result()

    def _work(self) -> None:
        # A broker may count each delivery, and drop a message after too many. So take none that cannot be stored.
        while not self._stop_by and not self._database_works():
            pass
        while not self._stop_by:
            reader = build_reader(self.source)
            try:
                self._consume(reader)
                return
            except (ConfigurationError, DispatchError, OutboxNotMigrated):
                raise
            except Exception as error:
                # A bug in the reader counts as an outage too: the messages stay with the broker.
                # Report it before closing the reader, which can be slow when the broker is gone.
                self._report(f'The source "{self.source.name}"', error)
            finally:
                with suppress(Exception):
                    reader.close()
                # A source's TENANT or parse() may have opened one, and lost it.
                connections.close_all()
            self._pause()

    def _consume(self, reader: Reader) -> None:
        arrivals: list[Arrival] = []
        timeout = usual_timeout = 0.01 if self.once else _WAIT_SECONDS
        while not self._stop_by:
            if arrivals := arrivals or self._receive(reader, timeout):
                stored, arrivals = self._store_and_read_ahead(reader, arrivals)
                if not stored:
                    return
                reader.acknowledge()
                # Straight after a batch there is no wait, so that --once ends promptly.
                timeout = 0
            elif self.once and reader.is_drained():
                return
            else:
                timeout = usual_timeout
            if self._down_since is not None:
                lasted, self._down_since, self._down = time.monotonic() - self._down_since, None, ""
                logger.warning('The source "%s" flows again after %.1f s.', self.source.name, lasted)

    def _receive(self, reader: Reader, timeout: float) -> list[Arrival]:
        return [self._parser.read(message, reader.parse) for message in reader.receive(self.batch_size, timeout)]

    def _store_and_read_ahead(self, reader: Reader, arrivals: list[Arrival]) -> tuple[bool, list[Arrival]]:
        """Whether these were stored, and the next batch if it was read meanwhile.

        Reading and parsing while the database works makes a Redis source about a quarter faster.
        """
        # No second batch is held in memory beside a large one.
        if not reader.reads_ahead or sum([each.rows[0].size for each in arrivals]) > BATCH_BYTES:
            return self._store(arrivals), []
        storing = _in_thread("outbox store", partial(self._store, arrivals))
        try:
            following = self._receive(reader, 0)
        finally:
            stored = storing.result()
        return stored, following

    def _store(self, arrivals: Sequence[Arrival]) -> bool:
        """Keep trying, since no later batch may pass this one. Returns False if it is told to stop first."""

        def write(store: Store) -> None:
            self.totals.update(store_arrivals(store, self.source, arrivals))

        refusals = 0
        while error := self._try(write):
            if self._stop_by:
                return False
            if not self._database_works():
                refusals = 0
            elif middle := len(arrivals) // 2:
                # The cause may be the batch's size, or one message in it.
                return self._store(arrivals[:middle]) and self._store(arrivals[middle:])
            elif (refusals := refusals + 1) == _REFUSALS:
                arrivals = [self._parser.set_aside(arrivals[0], error)]
            elif refusals > _REFUSALS:
                self._wait_for_database(error)
        return True

    def _try(self, work: Callable[[Store], None]) -> Exception | None:
        """The error that ended the work, if any. After a clash with another writer the work starts again."""
        connection, clashes = self._pool.members[0].store.connection, count(1)

        def transact() -> None:
            with self._pool.borrow() as store:
                work(store)

        def is_worth_a_rerun(error: Error) -> bool:
            if isinstance(error, IntegrityError):
                # Another source, or a replay, stored one of these ids just now.
                return not self._stop_by and next(clashes) < _MAX_CLASHES
            return not self._stop_by and can_rerun(connection, error)

        try:
            rerun_on_conflict(connection, transact, when=is_worth_a_rerun)
        except (ConfigurationError, OutboxNotMigrated):
            raise
        except Exception as error:
            return error
        return None

    def _database_works(self) -> bool:
        """Try to store a row. If that fails, report the outage and pause before returning False."""
        if (error := self._try(partial(try_storing, source=self.source))) and not self._stop_by:
            self._wait_for_database(error)
        return error is None

    def _wait_for_database(self, error: Exception) -> None:
        self._report(f'The database "{self.alias}"', error)
        self._pause()

    def _report(self, what: str, error: Exception) -> None:
        text = describe(error, self.source.secrets)
        summary = text.partition("\n")[0]
        if self.once:
            raise DispatchError(f"{what} is down, and its messages wait: {summary}") from None
        self._down_since = self._down_since or time.monotonic()
        if self._down != what:
            self._down = what
            logger.error("%s is down: %s", what, summary if isinstance(error, TransportUnavailable | Error) else text)

    def _pause(self) -> None:
        now = time.monotonic()
        until = now + min(0.1 + (now - (self._down_since or now)) / 2, _MAX_PAUSE_SECONDS)
        while not self._stop_by and time.monotonic() < until:
            time.sleep(0.05)
