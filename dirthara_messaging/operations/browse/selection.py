"""Which rows to look at."""

from dataclasses import dataclass
from datetime import datetime

from django.db.models import Q

from ..selection import with_correlation_id, with_key
from .errors import with_error
from .states import ANY, SITUATIONS, Situation


@dataclass(frozen=True)
class Selection:
    """A row must match every field that is given. `error` is a group's text, and `q` a search."""

    database: str
    state: str = ""
    destination: str = ""
    name: str = ""
    key: str = ""
    error: str = ""
    q: str = ""
    # On `due_at`, which is when a row was delivered, failed or is due: from `since`, and before `until`.
    since: datetime | None = None
    until: datetime | None = None

    @property
    def situation(self) -> Situation:
        return SITUATIONS.get(self.state, ANY)

    @property
    def is_by_time(self) -> bool:
        """Whether the due index orders the rows. Otherwise their ids do."""
        return bool(self.state or self.destination or self.since or self.until) and not (self.key or self.q)

    @property
    def latest_first(self) -> bool:
        return self.situation.latest_first or not self.is_by_time

    def end(self, now: datetime) -> datetime | None:
        """A range such as "the past hour" leaves out next week's scheduled rows."""
        return self.until or (now if self.since and self.since < now else None)

    def condition(self, now: datetime) -> Q:
        terms = [
            self.state and self.situation.condition(now),
            self.destination and Q(destination=self.destination),
            self.name and Q(name=self.name),
            self.key and with_key(self.key),
            self.error and with_error(self.error),
            self.q and matching(self.q),
            self.since and Q(due_at__gte=self.since),
            self.end(now) and Q(due_at__lt=self.end(now)),
        ]
        return Q(*filter(None, terms))


def matching(search: str) -> Q:
    """A message id, a correlation id or a key. Spaces around a key may be part of it or an accident."""
    return with_correlation_id(search) | with_key(search, search.strip())
