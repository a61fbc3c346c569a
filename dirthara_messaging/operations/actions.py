"""Each action on rows: which rows it takes, what it does, and the words that the admin and the commands show."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Self

from django.db import transaction
from django.db.models import QuerySet
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext_lazy

from .. import compat
from ..exceptions import InvalidOption
from ..models import OutboxMessage, OutboxMessageQuerySet
from ..registry import get_catalog
from ..store import Store, repair
from ..store.states import MAIN_STATES, State
from . import batches, history, on_failed, overtakers
from .batches import Row
from .history import Actor

if TYPE_CHECKING:
    from django_stubs_ext import StrOrPromise

logger = logging.getLogger("dirthara_messaging")

# How many rows a warning names.
MOST_NAMED = 20


@dataclass(frozen=True, kw_only=True, repr=False)
class Action:
    # Also the start of its permission's name, and what the history stores.
    name: str
    states: tuple[State, ...]
    change: repair.Change
    deletes: bool = False
    # It takes delivered rows. They must still have their payload, and the order of their keys needs care.
    sends_again: bool = False
    # Destinations that it takes although the settings do not have them.
    also_at: tuple[str, ...] = ()
    # It takes only rows that still have their contents, and their on_failed copies with them.
    erases: bool = False
    # It never takes a row that has an unfinished on_failed copy.
    waits_for_copies: bool = False
    # SQL for the rows that it passes over unless someone has named them.
    spares: str = ""

    button: "StrOrPromise"
    menu: "StrOrPromise"
    past: "StrOrPromise"
    done: "StrOrPromise"
    rule: "StrOrPromise"
    # What a confirmation says. An action with no warning never asks.
    warning: "StrOrPromise" = ""
    # Why it spares rows.
    caution: "StrOrPromise" = ""

    do_not_call_in_templates = True

    def __call__(self, rows: OutboxMessageQuerySet, *, by: object = None, force: bool = False) -> int:
        """Change the rows that fit, pass over the others, and return how many changed.

        `by` is who the history names, such as `request.user`. The default is the user that runs this process.
        With `force`, a retry also takes compensated rows, a replay the rows that ran an on_failed, and a discard
        the rows that have yet to.
        """
        action = self.forced() if force else self
        with self.called_with(rows):
            if spared := action.count_spared(rows):
                text = "operations.%s() passes over %d rows. %s To take them too, pass force=True."
                logger.warning(text, self.name, spared, self.caution)
            for refusal in islice(action.refusals(rows), MOST_NAMED):
                logger.warning("%s", refusal)
            return action.run(rows, history.caller(by))

    def called_with(self, rows: OutboxMessageQuerySet) -> AbstractContextManager[object]:
        """Check the argument of a call from Python, and enclose its work."""
        if not compat.yields_instances(rows, OutboxMessage):
            given = type(rows).__name__
            if isinstance(rows, QuerySet):
                given = f"a queryset of {'values' if issubclass(rows.model, OutboxMessage) else rows.model.__name__}"
            raise InvalidOption(
                f"operations.{self.name}() takes a queryset of OutboxMessage rows, but got {given}."
                " Pass, for example, OutboxMessage.objects.filter(pk=row.pk)."
            )
        alias = batches.store_of(rows).connection.alias
        # With autocommit off the caller has a transaction, which our batches must not commit.
        return nullcontext() if transaction.get_autocommit(alias) else transaction.atomic(alias)

    def forced(self) -> Self:
        """The action for rows that someone has named one by one."""
        return replace(self, spares="")

    def count_spared(self, rows: OutboxMessageQuerySet) -> int:
        if not self.spares:
            return 0
        return sum(self.forced().fitting(part).extra(where=[self.spares]).count() for part in _narrowable(rows))

    def refusals(self, rows: OutboxMessageQuerySet) -> Iterator[on_failed.Refusal]:
        """The rows that it passes over even if they are named, although their state fits."""
        for part in _narrowable(rows) if self.waits_for_copies else ():
            for page in self.forced().pages(part.filter(compensations__gt=0)):
                yield from on_failed.refusals(part.db, page)

    def fitting(self, rows: OutboxMessageQuerySet) -> OutboxMessageQuerySet:
        """Those of the rows that the action would change now, but for its `refusals`."""
        store = batches.store_of(rows)
        # The list of phases lets a database use the due index.
        phases = sorted({rule.phase for state in self.states for rule in state.rules})
        rows = rows.using(store.connection.alias).filter(phase__in=phases).extra(where=[self.condition(store)])
        # At a destination that was removed, a row that is sent again would wait for ever.
        return rows.filter(destination__in=[*get_catalog().destinations, *self.also_at]) if self.sends_again else rows

    def condition(self, store: Store) -> str:
        fits = repair.condition(store, self.states, with_payload=self.sends_again or self.erases)
        return f"{fits} AND ({self.spares}) IS NOT TRUE" if self.spares else fits

    def pages(self, rows: OutboxMessageQuerySet, *, newest_first: bool = False) -> Iterator[list[Row]]:
        """The rows that fit, by id."""
        for part in _narrowable(rows, newest_first=newest_first):
            yield from batches.pages(self.fitting(part), newest_first=newest_first)

    def run(
        self,
        rows: OutboxMessageQuerySet,
        by: Actor,
        *,
        counted: Set[int] | None = None,
        form_digest: str | None = None,
        on_batch: Callable[[list[Row]], object] = lambda rows: None,
    ) -> int:
        """Change and record the rows, a batch at a time. `on_batch` gets each batch after its commit.

        `counted` has the ids that a confirmation counted. No other row changes, except a replay's overtakers.
        A second run with the same `form_digest` raises IntegrityError, and changes nothing.
        """
        run = _Run(self, batches.store_of(rows), by, form_digest, on_batch)
        rows = rows.using(run.store.connection.alias)
        chosen, can_be_narrowed = rows, compat.can_be_narrowed(rows)
        if counted is not None and can_be_narrowed:
            chosen = rows.filter(id__range=(min(counted), max(counted))) if counted else rows.none()
        # If a key's first row were deleted first, a dispatcher could send the next one before that was deleted too.
        pages = self.pages(chosen, newest_first=self.deletes)
        run.change((row for row in page if counted is None or row.id in counted) for page in pages)
        if can_be_narrowed:
            run.replay_overtakers(self.fitting(rows))
        return run.count


def _narrowable(rows: OutboxMessageQuerySet, *, newest_first: bool = False) -> Iterable[OutboxMessageQuerySet]:
    """The same rows, in querysets that can be filtered.

    A slice or the like is read once, because each change would bring other rows into it.
    """
    rows = rows.using(batches.store_of(rows).connection.alias)
    if compat.can_be_narrowed(rows):
        return [rows]
    ids = sorted(set(rows.values_list("id", flat=True)), reverse=newest_first)
    return (OutboxMessage.objects.using(rows.db).filter(id__in=part) for part in batches.split(ids))


@dataclass
class _Run:
    action: Action
    store: Store
    by: Actor
    form_digest: str | None
    on_batch: Callable[[list[Row]], object]
    count: int = 0
    # Destination -> lane -> the id of the last row that was replayed there.
    last_replayed: defaultdict[str, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))

    def change(self, pages: Iterable[Iterable[Row]]) -> None:
        for batch in chain.from_iterable(map(batches.by_destination, pages)):
            destination = batch[0].destination
            changed = self._commit(destination, partial(self._choose, batch))
            if self.action.sends_again:
                self.last_replayed[destination] |= {row.lane: row.id for row in changed if row.lane is not None}

    def _choose(self, batch: list[Row]) -> list[Row]:
        if self.action.erases:
            return on_failed.lock_with_copies(self.store, batch, self.action.condition(self.store))
        if self.action.waits_for_copies:
            return on_failed.lock_retriable(self.store, batch, self.action.condition(self.store))
        return batch

    def replay_overtakers(self, rows: OutboxMessageQuerySet) -> None:
        for destination, last_replayed in self.last_replayed.items():
            there = rows.filter(destination=destination)
            for lanes in overtakers.overtaken_lanes(there, last_replayed):
                self._commit(destination, partial(overtakers.lock_later_rows, self.store, there, destination, lanes))

    def _commit(self, destination: str, choose: Callable[[], list[Row]]) -> list[Row]:
        """One transaction chooses the rows, changes them and records that."""
        action, store = self.action, self.store

        def change() -> list[Row]:
            if not (rows := choose()):
                return []
            ids = set(action.change(store, destination, [row.id for row in rows], action.condition(store)))
            changed = [row for row in rows if row.id in ids]
            for number, part in enumerate(batches.split(changed)):
                form_digest = None if self.count or number else self.form_digest
                history.record(store, self.by, action.name, part, form_digest)
            return changed

        if changed := batches.commit(store, destination, change):
            self.count += len(changed)
            self.on_batch(changed)
        return changed


retry = Action(
    name="retry",
    states=(State.FAILED,),
    change=repair.retry,
    waits_for_copies=True,
    spares="compensations > 0",
    button=_("Retry"),
    menu=_("Retry selected failed rows"),
    past=_("Retried"),
    done=ngettext_lazy("%(rows)s row will be retried now.", "%(rows)s rows will be retried now.", "count"),
    rule=_("Only failed rows can be retried. A row must wait until its on_failed copies have finished."),
    caution=_("A compensated row has been given to its on_failed, so a retry may do work that was already undone."),
)
send_now = Action(
    name="send_now",
    states=(State.SCHEDULED,),
    change=repair.send_now,
    button=_("Send now"),
    menu=_("Send selected scheduled rows now"),
    past=_("Made due"),
    done=ngettext_lazy("%(rows)s row is due now.", "%(rows)s rows are due now.", "count"),
    rule=_("Only rows that wait for a delay or for their next attempt can be sent now."),
)
replay = Action(
    name="replay",
    states=(State.DELIVERED,),
    change=repair.replay,
    sends_again=True,
    spares=repair.IS_ON_FAILED_COPY,
    button=_("Replay"),
    menu=_("Replay selected delivered rows"),
    past=_("Replayed"),
    done=ngettext_lazy("%(rows)s row will be sent again.", "%(rows)s rows will be sent again.", "count"),
    rule=_(
        "Only delivered rows can be replayed. They must have their payload, which erased rows do not,"
        " and a destination in the settings."
    ),
    caution=_("Replaying a row that ran an on_failed compensates a second time."),
    warning=_(
        "Each message is sent again under the same id. Handlers and projections run again."
        " If a later row of the same key matches too and is delivered in the meantime, it is also sent again,"
        " although it is not counted here. That way each key ends on its latest message."
    ),
)
recover = Action(
    name="recover",
    states=(State.STALE,),
    change=repair.recover,
    button=_("Recover"),
    menu=_("Recover selected stale claims"),
    past=_("Recovered"),
    done=ngettext_lazy("%(rows)s row was recovered.", "%(rows)s rows were recovered.", "count"),
    rule=_("Only rows whose lease has ended can be recovered."),
)
discard = Action(
    name="discard",
    states=(State.PENDING, State.STALE, State.FAILED),
    change=repair.discard,
    deletes=True,
    spares=repair.IS_ON_FAILED_COPY,
    button=_("Discard"),
    menu=_("Discard selected undelivered rows"),
    past=_("Discarded"),
    done=ngettext_lazy("%(rows)s row was discarded.", "%(rows)s rows were discarded.", "count"),
    rule=_("Delivered rows, and rows that a dispatcher is working on, cannot be discarded."),
    caution=_("An on_failed copy that is discarded never runs, so what it was to undo or refund stays as it is."),
    warning=_("A discarded message is never delivered, and cannot be brought back. Its key moves on without it."),
)
# Python and the command use it through erasing.py.
erase = Action(
    name="erase",
    states=MAIN_STATES,
    change=repair.erase,
    deletes=True,
    erases=True,
    button=_("Erase"),
    menu=_("Erase the contents of selected rows"),
    past=_("Erased"),
    done=ngettext_lazy("%(rows)s row was erased.", "%(rows)s rows were erased.", "count"),
    rule=_("Rows that are in use, as by a dispatcher, and rows that have no contents left, cannot be erased."),
    warning=_(
        "The payload, headers, keys and error text are removed for good, also from on_failed copies."
        " An undelivered message is never delivered, and its key moves on. A delivered one cannot be replayed."
    ),
)

ACTIONS = {action.name: action for action in (retry, send_now, replay, recover, discard, erase)}
