"""One source's loop: receive a batch, commit its rows, acknowledge."""

import logging
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from functools import partial
from typing import TypeVar

from django.db import Error, IntegrityError

from ..conf.problems import suggest
from ..exceptions import ConfigurationError, DispatchError, OutboxDisabled, TransportUnavailable
from ..registry import Catalog
from ..text import describe
from ..transports import Reader
from ..transports.loading import build_reader
from .databases import outbox_aliases, require_outbox_alias
from .dispatcher.pool import Pool
from .inbox import Arrival, Inbox
from .store.table_checks import require_sound_tables

logger = logging.getLogger("dirthara_messaging")

T = TypeVar("T")

_WAIT_SECONDS = 0.25
_MAX_PAUSE_SECONDS = 5
# No second batch is held in memory beside one with more data than this.
_READ_AHEAD_BYTES = 4_000_000
# How long a stop waits for the batch under way. What is cut short was not acknowledged, and comes again.
_GRACE_SECONDS = 5


def _in_thread(name: str, work: Callable[[], T]) -> Future[T]:
    """A daemon, unlike an executor's threads, which the interpreter would wait for at its exit."""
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
        self._inbox = Inbox(catalog, self.source)
        self._pool = Pool(self.alias, 1, max(2.0, settings.policy.lease_seconds))
        self._stop_by: float | None = None
        self._down_since: float | None = None

    def request_stop(self) -> None:
        """Safe in a signal handler, as it takes no lock."""
        self._stop_by = self._stop_by or time.monotonic() + _GRACE_SECONDS

    def run(self, on_tick: Callable[[], object] = lambda: None) -> None:
        """The work is done in a thread, so that this one can end a silent database call, and can always stop."""

        def work() -> None:
            with closing(self._pool.links[0]):
                self._work()

        ended = _in_thread(f"outbox source {self.source.name}", work)
        try:
            while not wait([ended], _WAIT_SECONDS).done:
                if self._stop_by and time.monotonic() > self._stop_by:
                    return
                self._pool.links[0].cut_if_silent()
                on_tick()
        finally:
            self.request_stop()
        ended.result()

    def _work(self) -> None:
        with self._pool.borrow() as store:
            require_sound_tables(store)
        while not self._stop_by:
            reader = build_reader(self.source)
            try:
                self._consume(reader)
                return
            except Exception as error:
                # A reader's own mistake is waited out too: the messages stay with the broker.
                failure = error
                if isinstance(error, DispatchError):
                    raise
            finally:
                with suppress(Exception):
                    reader.close()
            self._pause(f'The source "{self.source.name}"', failure)

    def _consume(self, reader: Reader) -> None:
        arrivals: list[Arrival] = []
        patience = usual_patience = 0.01 if self.once else _WAIT_SECONDS
        while not self._stop_by:
            if arrivals := arrivals or self._receive(reader, patience):
                stored, arrivals = self._store_and_read_ahead(reader, arrivals)
                if not stored:
                    return
                reader.acknowledge()
                # Straight after a batch there is no wait, so that --once ends promptly.
                patience = 0
            elif self.once and reader.is_drained():
                return
            else:
                patience = usual_patience
            if self._down_since is not None:
                lasted, self._down_since = time.monotonic() - self._down_since, None
                logger.warning('The source "%s" flows again after %.1f s.', self.source.name, lasted)

    def _receive(self, reader: Reader, patience: float) -> list[Arrival]:
        return [self._inbox.read(message, reader.parse) for message in reader.receive(self.batch_size, patience)]

    def _store_and_read_ahead(self, reader: Reader, arrivals: list[Arrival]) -> tuple[bool, list[Arrival]]:
        """Whether these were stored, and the next batch if it was read meanwhile."""
        if not reader.reads_ahead or sum([each.rows[0].size for each in arrivals]) > _READ_AHEAD_BYTES:
            return self._store(arrivals), []
        # Begun any sooner, the parsing would hold the GIL while the database stood idle.
        sent = threading.Event()
        storing = _in_thread("outbox store", partial(self._store, arrivals, sent.set))
        storing.add_done_callback(lambda _: sent.set())
        sent.wait()
        try:
            following = self._receive(reader, 0)
        finally:
            stored = storing.result()
        return stored, following

    def _store(self, arrivals: Sequence[Arrival], on_rows_sent: Callable[[], None] = lambda: None) -> bool:
        """Keep trying, since no later batch may pass this one. False when stopped first."""
        clashes = 0
        while True:
            try:
                with self._pool.borrow() as store:
                    store.on_rows_sent = on_rows_sent
                    self.totals.update(self._inbox.store(store, arrivals))
                return True
            except Error as error:
                if self._stop_by:
                    return False
                # A clash is another source, or a replay, that stored one of these ids just now.
                clashes += isinstance(error, IntegrityError)
                if self._pool.links[0].store.dialect.is_conflict(error) or (
                    isinstance(error, IntegrityError) and clashes < 10
                ):
                    time.sleep(random.uniform(0, 0.05))
                else:
                    self._pause(f'The database "{self.alias}"', error)

    def _pause(self, what: str, error: Exception) -> None:
        text = describe(error, self.source.secrets)
        summary = text.partition("\n")[0]
        if self.once:
            raise DispatchError(f"{what} is down, and its messages wait: {summary}") from None
        if self._down_since is None:
            self._down_since = time.monotonic()
            logger.error("%s is down: %s", what, summary if isinstance(error, TransportUnavailable | Error) else text)
        now = time.monotonic()
        until = now + min(0.1 + (now - self._down_since) / 2, _MAX_PAUSE_SECONDS)
        while not self._stop_by and time.monotonic() < until:
            time.sleep(0.05)
