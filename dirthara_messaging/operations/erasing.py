"""Erase rows, and account for every one that still has its contents afterwards."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from uuid import UUID

from django.db.models import Count, Q, QuerySet

from ..exceptions import InvalidOption
from ..models import OutboxDestination, OutboxMessage, OutboxMessageQuerySet
from ..models.fields import UTCNow
from ..schema import ON_FAILED_SUFFIX
from . import actions, batches, history, on_failed
from .batches import Row
from .contains import Contains
from .history import Actor
from .selection import Selection
from .stored_results import StoredResults

logger = logging.getLogger("dirthara_messaging")

# Not empty, since an outage is known by its error.
_ERASED_ERROR = "(erased)"


class Erased(int):
    """How many rows were erased. `skipped` has the primary keys of those that were in use, and keep their contents."""

    skipped: Sequence[int] = ()
    # How many stored results of idempotent commands had the text, whether or not they were erased.
    stored_results = 0


def erase(
    rows: OutboxMessageQuerySet,
    *,
    contains: str | Collection[str] | None = None,
    stored_results: bool = False,
    by: object = None,
) -> Erased:
    """Remove the contents of the rows and of their on_failed copies for good. Unfinished rows are discarded.

    With `contains`, only of those that have this text, or any of these, in their payload, headers, key or error.
    With `stored_results`, idempotent commands' results that have it go too, whatever their tenant.
    """
    texts: list[object] = [*contains] if isinstance(contains, list | tuple | set | frozenset) else [contains]
    text = None if contains is None else Contains(texts)
    if stored_results and not text:
        raise InvalidOption("Stored results are found only by their text. Pass contains too.")
    with actions.erase.called_with(rows):
        erasure = Erasure(rows, text)
        erased = Erased(erasure.run(history.caller(by)))
        erased.skipped = [row.id for row in erasure.remaining()]
        results = StoredResults(erasure.table.db, text)
        erased.stored_results = results.erase() if stored_results else len(results)
    if results and not stored_results:
        logger.warning("%d stored results have the text. To erase them, pass stored_results=True.", len(results))
    if erased.skipped:
        logger.warning("%d rows were in use, and were not erased. Erase them again.", len(erased.skipped))
    return erased


def select(selection: Selection, rows: OutboxMessageQuerySet) -> tuple[OutboxMessageQuerySet, dict[UUID, UUID]]:
    """Here an id or a name also stands for its on_failed copies, whose original may be gone.

    Returns the rows, and for the message id of each such copy the id that was given.
    """
    originals = on_failed.originals_by_copy(rows, selection.ids) if selection.ids else {}
    names = [*selection.names, *(name + ON_FAILED_SUFFIX for name in selection.names)]
    return replace(selection, ids=[*selection.ids, *originals], names=names).apply(rows), originals


class Erasure:
    """The rows that are to be erased, found once. Of each it keeps only the id."""

    def __init__(
        self,
        rows: OutboxMessageQuerySet,
        contains: Contains | None = None,
        on_batch: Callable[[int], object] = lambda searched: None,
        *,
        tenant: str | None = None,
    ) -> None:
        """With `tenant`, it names no other tenant's row, and leaves alone the outages, which all tenants share."""
        self.tenant = tenant
        self.store, self.rows, self.contains = batches.store_of(rows), rows, contains
        self.table = OutboxMessage.objects.using(self.store.connection.alias)
        if tenant:
            self.table = self.table.filter(tenant=tenant)
        self.ids: set[int] = set()
        # (destination, name) -> rows
        self.tally: Counter[tuple[str, str]] = Counter()
        for batch in chain.from_iterable(map(batches.split, actions.erase.pages(rows))):
            found = contains.among(self.store, batch) if contains else batch
            for row in (*found, *on_failed.copies_of(self.store, found)):
                self.tally[row.destination, row.name] += row.id not in self.ids
                self.ids.add(row.id)
            on_batch(len(batch))

    def run(self, by: Actor, on_batch: Callable[[list[Row]], object] = lambda rows: None) -> int:
        count = actions.erase.run(self.rows, by, counted=self.ids, on_batch=on_batch)
        for name, error in self.outage_errors():
            self._destinations().filter(name=name, last_error=error).update(last_error=_ERASED_ERROR)
        return count

    def outage_errors(self) -> list[tuple[str, str]]:
        """The destinations whose last outage has the text, as when the far side's answer quoted a message."""
        errors = self._destinations().exclude(last_error__in=["", _ERASED_ERROR]).values_list("name", "last_error")
        return [(name, error) for name, error in errors if self.contains.is_in(error)] if self.contains else []

    def _destinations(self) -> QuerySet[OutboxDestination]:
        destinations = OutboxDestination.objects.using(self.table.db)
        return destinations.none() if self.tenant else destinations

    def remaining(self, condition: Q | None = None) -> Iterator[Row]:
        """Those of the rows that have their contents now."""
        for part in batches.split(sorted(self.ids)):
            yield from sorted(batches.read(self.table.filter(condition or Q(), id__in=part, size__gt=0)))

    def tenants(self) -> Counter[str | None]:
        """Tenant -> rows. Ask before `run`."""
        found: Counter[str | None] = Counter()
        for part in batches.split(sorted(self.ids)):
            found.update(dict(self.table.filter(id__in=part).order_by().values_list("tenant").annotate(Count("id"))))
        return found

    def leased(self) -> Iterator[Row]:
        return self.remaining(Q(lease_token__isnull=False, lease_until__gt=UTCNow()))

    def other_rows(self) -> list[Row]:
        """The same messages' rows that were not chosen, such as an event's for another receiver. Ask before `run`."""
        found: set[Row] = set()
        for part in batches.split(sorted(self.ids)):
            messages = set(self.table.filter(id__in=part).values_list("message_id", flat=True))
            same = batches.read(self.table.filter(message_id__in=messages, size__gt=0))
            found.update(row for row in same if row.id not in self.ids)
        return sorted(found)
