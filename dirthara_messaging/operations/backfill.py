"""Give kept events to a receiver that has no row for them."""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import partial

from django.db.models import Count, Exists, OuterRef, Q, Subquery

from ..conf import DestinationSettings, Route
from ..conf.parse import OTHER_EVENTS
from ..exceptions import InvalidOption
from ..inbox.parsing import receivers_of
from ..models import OutboxDestination, OutboxMessage, OutboxMessageQuerySet
from ..registry import Catalog, get_catalog
from ..schema import NO_RECEIVER, ON_FAILED_SUFFIX, PROJECTION_PREFIX, SOURCE_PREFIX
from ..store import stats
from ..store.copy import copy_to
from ..store.prune import clock
from . import batches, history
from .actions import replay
from .batches import Row
from .history import Actor


class Backfill:
    """An event counts as kept while any of its rows has the payload, in whatever state, and none was erased."""

    def __init__(self, rows: OutboxMessageQuerySet, receiver: DestinationSettings) -> None:
        self.receiver = receiver
        self.store = batches.store_of(rows)
        there_or_erased = Q(destination=receiver.name) | Q(erased_at__isnull=False)
        there = OutboxMessage.objects.filter(there_or_erased, message_id=OuterRef("message_id"))
        self.lacking = (
            rows.using(self.store.connection.alias)
            .filter(_taken_by(get_catalog(), receiver), ~Exists(there), size__gt=0)
            .exclude(destination__startswith=SOURCE_PREFIX)
            .exclude(name__endswith=ON_FAILED_SUFFIX)
        )

    def count_by_name(self) -> Counter[str]:
        return _count_events(self.lacking)

    def count_too_old(self) -> int:
        """Events so old that the receiver may have had them, and its rows been pruned since."""
        seconds = self.receiver.policy.retention_seconds
        # Its retention may have been shorter once, or outbox_prune may have gone further.
        seen = OutboxDestination.objects.using(self.store.connection.alias).filter(name=self.receiver.name)
        old = Q(created_at__lte=Subquery(seen.values("pruned_until")))
        if seconds is not None:
            old |= Q(created_at__lte=clock(self.store) - timedelta(seconds=seconds))
        return _count_events(self.lacking.filter(old)).total()

    def choose(self) -> Sequence[int]:
        """The ids of the rows to copy, in publishing order."""
        # Not by id: the row that is left of an event may be a later copy. No index has this order, so the
        # ids are sorted once, and kept at eight bytes each.
        with stats.reading(self.store):
            return array("q", self.lacking.order_by("created_at", "id").values_list("id", flat=True).iterator())

    def run(self, ids: Sequence[int], by: Actor) -> Iterator[list[Row]]:
        """Yield the receiver's new rows as each batch commits."""
        for part in batches.split(ids):
            yield batches.commit(self.store, self.receiver.name, partial(self._copy, part, by))

    def _copy(self, ids: Sequence[int], by: Actor) -> list[Row]:
        name = self.receiver.name
        copies = OutboxMessage.objects.using(self.lacking.db).filter(message_id__in=copy_to(self.store, name, ids))
        # Not filtered by destination in SQL, which could lead a database to read all rows of that destination.
        rows = [row for row in batches.read(copies) if row.destination == name]
        if rows:
            history.record(self.store, by, replay.name, rows)
        return rows


def _count_events(rows: OutboxMessageQuerySet) -> Counter[str]:
    return Counter(dict(rows.values_list("name").annotate(events=Count("message_id", distinct=True))))


def _taken_by(catalog: Catalog, receiver: DestinationSettings) -> Q:
    """The rows of which the receiver would have had a copy, were they published or received now."""
    handled = catalog.handlers_at(receiver.name)
    events = [
        cls
        for cls in (*catalog.events, *handled)
        if cls not in catalog.routes and receiver in catalog.receivers_of_event(cls)
    ]
    inbound = [kind.cls for allowed in catalog.inbound.values() for kind in allowed.values()]
    received = [cls for cls in inbound if receiver in receivers_of(catalog, cls)]
    others = catalog.settings.events.get(OTHER_EVENTS, Route()).to
    takes_others = receiver.name in others and receiver.name not in catalog.local_names
    if not events and not received and not takes_others:
        raise InvalidOption(
            f'"{receiver.name}" takes no events. List it under a class in DIRTHARA_MESSAGING["EVENTS"],'
            " or give it a @projection_handler."
        )
    published = _of_classes(catalog, events)
    if takes_others:
        # An unlisted name is an event's only where such events go.
        places = Q(destination__in=[NO_RECEIVER, *others]) | Q(destination__startswith=PROJECTION_PREFIX)
        published |= places & ~_of_classes(catalog, [*catalog.events, *catalog.routes])
    # An event has no dedup_key, so a deduplicated one came from a source, and stays in this project.
    return (published & Q(deduplicated=False)) | (_of_classes(catalog, received) & Q(deduplicated=True))


def _of_classes(catalog: Catalog, classes: list[type]) -> Q:
    return Q(name__in=[name for cls in classes if cls in catalog.types for name in catalog.types[cls].names])
