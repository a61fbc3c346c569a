"""What each state of a row means. The queries, the SQL and the test of a loaded row all come from one table."""

import operator
from collections.abc import Callable
from datetime import datetime
from functools import reduce
from typing import Any, NamedTuple

from django.db.models import Expression, Q, TextChoices
from django.utils.translation import gettext_lazy as _

from ..schema import Phase


class State(TextChoices):
    """Every row is in exactly one of MAIN_STATES. The others are parts of those, and may overlap."""

    PENDING = "pending", _("Pending")
    DUE = "due", _("Due")
    SCHEDULED = "scheduled", _("Scheduled")
    HELD = "held", _("Held")
    UNHANDLED = "unhandled", _("No handler")
    PROCESSING = "processing", _("Processing")
    STALE = "stale", _("Stale claim")
    DELIVERED = "delivered", _("Delivered")
    FAILED = "failed", _("Failed")
    RETRYING = "retrying", _("Retrying")
    BLOCKING = "blocking", _("Blocking a key")

    @property
    def rules(self) -> list["Rule"]:
        return _RULES[self]

    def condition(self, now: datetime | Expression | None = None) -> Q:
        """For the ORM. The main states need no time."""
        return reduce(operator.or_, (Q(*(test.q(now) for test in tests), phase=phase) for phase, tests in self.rules))

    def sql(self, now: str) -> str:
        """In brackets, and with no parameters. `now` is SQL too, such as `dialect.now`."""
        rules = ([f"phase = {phase:d}", *(test.sql(now) for test in tests)] for phase, tests in self.rules)
        return f"({' OR '.join(map(' AND '.join, rules))})"

    def includes(self, row: Any, now: datetime | None = None) -> bool:
        return any(row.phase == phase and all(test.passes(row, now) for test in tests) for phase, tests in self.rules)


MAIN_STATES = (State.PENDING, State.PROCESSING, State.DELIVERED, State.FAILED)
# The first of these that includes a row says the most about it.
_BY_DETAIL = (State.STALE, State.PROCESSING, State.RETRYING, State.HELD, State.DUE, State.SCHEDULED, *MAIN_STATES)


def main_state(row: Any) -> State:
    return next(state for state in MAIN_STATES if state.includes(row))


def detailed_state(row: Any, now: datetime) -> State:
    return next(state for state in _BY_DETAIL if state.includes(row, now))


_NOW = "now"
_COMPARISONS: dict[str, tuple[str, Callable[[Any, Any], bool]]] = {
    "exact": ("=", operator.eq),
    "gt": (">", operator.gt),
    "lte": ("<=", operator.le),
}


class _Test(NamedTuple):
    """One of Django's field lookups, such as `attempts__gt=0`."""

    column: str
    lookup: str
    value: object

    def q(self, now: object) -> Q:
        return Q((f"{self.column}__{self.lookup}", self._value(now)))

    def sql(self, now: str) -> str:
        if self.lookup == "isnull":
            return f"{self.column} IS {'' if self.value else 'NOT '}NULL"
        return f"{self.column} {_COMPARISONS[self.lookup][0]} {self._value(now)}"

    def passes(self, row: Any, now: object) -> bool:
        stored = getattr(row, self.column)
        if self.lookup == "isnull":
            return (stored is None) == self.value
        return stored is not None and _COMPARISONS[self.lookup][1](stored, self._value(now))

    def _value(self, now: object) -> object:
        return now if self.value == _NOW else self.value


_COME_DUE = _Test("due_at", "lte", _NOW)
_DUE_LATER = _Test("due_at", "gt", _NOW)
_UNCLAIMED = _Test("lease_token", "isnull", True)
_CLAIMED = _Test("lease_token", "isnull", False)
_LEASE_ENDED = _Test("lease_until", "lte", _NOW)
_ATTEMPTED = _Test("attempts", "gt", 0)
_IN_KEY_ORDER = _Test("in_order", "exact", True)


class Rule(NamedTuple):
    """A value of the column `phase`, and what else must hold. A row is in a state if any of its rules fits."""

    phase: Phase
    tests: tuple[_Test, ...] = ()

    @property
    def only_past(self) -> bool:
        """Whether `due_at` has passed for all its rows. Only a row that has come due is ever claimed."""
        return _COME_DUE in self.tests or _CLAIMED in self.tests

    @property
    def only_future(self) -> bool:
        return _DUE_LATER in self.tests


_RULES = {
    State.PENDING: [Rule(Phase.READY, (_UNCLAIMED,)), Rule(Phase.HELD)],
    State.DUE: [Rule(Phase.READY, (_UNCLAIMED, _COME_DUE))],
    State.SCHEDULED: [Rule(Phase.READY, (_UNCLAIMED, _DUE_LATER))],
    State.HELD: [Rule(Phase.HELD)],
    # Of these, only the rows that no handler in this process takes. No column says which, so a Selection adds that.
    State.UNHANDLED: [Rule(Phase.READY, (_UNCLAIMED, _COME_DUE))],
    State.PROCESSING: [Rule(Phase.READY, (_CLAIMED,))],
    State.STALE: [Rule(Phase.READY, (_CLAIMED, _LEASE_ENDED))],
    State.DELIVERED: [Rule(Phase.DELIVERED)],
    State.FAILED: [Rule(Phase.FAILED)],
    # Whether its next attempt is scheduled, due or under way.
    State.RETRYING: [Rule(Phase.READY, (_ATTEMPTED,))],
    State.BLOCKING: [Rule(Phase.FAILED, (_IN_KEY_ORDER,)), Rule(Phase.READY, (_ATTEMPTED, _IN_KEY_ORDER))],
}
