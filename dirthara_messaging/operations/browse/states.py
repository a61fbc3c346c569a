"""The four states and their finer parts: what each means, and where in the due index its rows lie."""

from collections.abc import Callable
from datetime import datetime
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Literal, NamedTuple

from django.db.models import BooleanField, Q
from django.db.models.expressions import RawSQL
from django.utils.translation import gettext_lazy as _

from ...destinations import all_destinations
from ...models import OutboxMessage
from ...registry import get_catalog
from ...schema import Phase
from ...store.states import State

if TYPE_CHECKING:
    from django_stubs_ext import StrOrPromise


class Part(NamedTuple):
    phase: Phase
    # Which side of the present `due_at` is on.
    side: Literal["past", "future"] | None = None

    def condition(self, now: datetime) -> Q:
        sides = {"past": Q(due_at__lte=now), "future": Q(due_at__gt=now), None: Q()}
        return Q(phase=self.phase) & sides[self.side]


class Situation(NamedTuple):
    label: "StrOrPromise"
    parts: tuple[Part, ...]
    # What else holds for its rows, given the time.
    further: Callable[[datetime], Q] = lambda now: Q()
    # Waiting rows are listed in the order in which they will go, finished ones latest first.
    latest_first: bool = False

    def condition(self, now: datetime) -> Q:
        return reduce(or_, (part.condition(now) for part in self.parts)) & self.further(now)


def _unhandled(now: datetime) -> Q:
    scopes = [scope for each in all_destinations(get_catalog()).values() if (scope := each.scope()).condition]
    unknown = (
        Q(RawSQL(f"NOT (TRUE{scope.condition})", scope.params, BooleanField()), destination=scope.destination)
        for scope in scopes
    )
    return reduce(or_, unknown, Q(pk__in=[]))


_COME_DUE, _LATER = Part(Phase.READY, "past"), Part(Phase.READY, "future")
_HELD, _FAILED = Part(Phase.HELD), Part(Phase.FAILED)

SITUATIONS = {
    "pending": Situation(State.PENDING.label, (Part(Phase.READY), _HELD), lambda now: Q(lease_token=None)),
    "due": Situation(_("Due"), (_COME_DUE,), lambda now: Q(lease_token=None)),
    "scheduled": Situation(_("Scheduled"), (_LATER,)),
    "retrying": Situation(_("Retrying"), (_LATER,), lambda now: Q(attempts__gt=0)),
    "held": Situation(_("Held"), (_HELD,)),
    "unhandled": Situation(_("No handler"), (_COME_DUE,), _unhandled),
    "processing": Situation(State.PROCESSING.label, (_COME_DUE,), lambda now: Q(lease_token__isnull=False)),
    "stale": Situation(_("Stale claim"), (_COME_DUE,), lambda now: Q(lease_until__lte=now)),
    "delivered": Situation(State.DELIVERED.label, (Part(Phase.DELIVERED),), latest_first=True),
    "failed": Situation(State.FAILED.label, (_FAILED,), latest_first=True),
    # A delayed row takes no part in ordering, so a later one that does is waiting for a retry.
    "blocking": Situation(_("Blocking a key"), (_FAILED, _LATER), lambda now: Q(in_order=True)),
}
ANY = Situation(_("All"), tuple(map(Part, Phase)), latest_first=True)


def situation_of(row: OutboxMessage, now: datetime) -> str:
    """The most telling key of SITUATIONS for one row."""
    if row.state is State.PROCESSING and row.lease_until and row.lease_until <= now:
        return "stale"
    if row.state is not State.PENDING:
        return str(row.state.value)
    if row.phase == Phase.HELD:
        return "held"
    if row.due_at <= now:
        return "due"
    return "retrying" if row.attempts else "scheduled"
