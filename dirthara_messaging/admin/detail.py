"""What the page of one row says."""

from contextlib import suppress
from typing import Any

from django.utils.translation import gettext as _

from ..correlation import CAUSATION_ID
from ..destinations import destination_for
from ..destinations.handling import handlings_at
from ..exceptions import InvalidOption
from ..models import OutboxDestination
from ..operations.actions import ACTIONS
from ..operations.keys import place_in_key
from ..operations.on_failed import copy_ids
from ..operations.parsing import parse_id
from ..operations.reader import Reader, Row, for_lists
from ..operations.selection import Selection
from ..registry import get_catalog
from ..schema import ON_FAILED_SUFFIX
from ..store.states import State, detailed_state
from ..text import printable
from .display import Figure, Mention, exact, indented, lines, relative
from .links import Links


def describe(reader: Reader, links: Links, row: Row, *, with_contents: bool) -> dict[str, Any]:
    itself = reader.rows.filter(pk=row.pk)
    same_message = for_lists(reader.rows.filter(message_id=row.message_id))
    context: dict[str, Any] = {
        "row": Mention.of(row, links),
        "history_url": links.row(row.pk, "history"),
        "list_url": links.rows(),
        "name_url": links.rows(name=row.name),
        "destination_url": links.rows(destination=row.destination),
        "tenant_url": links.rows_of_tenant(row),
        "key_url": links.rows_of_tenant(row, key=row.key or ""),
        "replace_key_url": links.rows_of_tenant(row, replace_key=row.replace_key or ""),
        "chain_url": links.rows(q=row.correlation_id or str(row.message_id)),
        "correlation_id": printable(row.correlation_id or ""),
        "worker": printable(row.worker or ""),
        "most_attempts": _most_attempts(row),
        "times": _times(row),
        "next_attempt": _next_attempt(reader, row),
        "siblings": [Mention.of(each, links) for each in same_message if each.pk != row.pk],
        "fitting": [action for action in ACTIONS.values() if action.forced().fitting(itself).exists()],
    }
    context |= _order(reader, links, row) | _cause(reader, links, row) | _compensation(reader, links, row)
    if with_contents:
        context["payload"] = indented(row.payload)
        context["headers"] = [(printable(name), printable(value)) for name, value in sorted(row.headers.items())]
        context["error"], _blank, context["traceback"] = lines(row.last_error).partition("\n")
    return context


def _most_attempts(row: Row) -> int | None:
    catalog = get_catalog()
    if (destination := catalog.destinations.get(row.destination)) is None:
        return None
    handling = handlings_at(catalog, destination.name, destination.policy).get(row.name)
    return len((handling or destination.policy).retry_schedule) + 1


def _times(row: Row) -> list[tuple[str, str, str]]:
    moments = {
        _("Published"): row.created_at,
        _("Delivered"): row.delivered_at,
        _("Failed"): row.due_at if row.state is State.FAILED else None,
        _("Due"): row.due_at if row.state is State.PENDING else None,
        _("Erased"): row.erased_at,
        _("Lease until"): row.lease_until,
    }
    return [(label, exact(moment), relative(moment, row.seen_at)) for label, moment in moments.items() if moment]


def _next_attempt(reader: Reader, row: Row) -> str:
    if row.erased_at and not row.delivered_at:
        return _("None. It was erased before it was delivered.")
    state = detailed_state(row, row.seen_at)
    by_state = {
        State.DELIVERED: _("None. It was delivered."),
        State.FAILED: _("None, until someone retries it."),
        State.PROCESSING: _("A dispatcher is working on it."),
        State.HELD: _("When the rows that it waits for are delivered or discarded."),
    }
    if state in by_state:
        return by_state[state]
    destination = get_catalog().destinations.get(row.destination)
    if destination is None:
        return _("When a dispatcher runs that knows this destination. This site does not know it.")
    if not destination_for(get_catalog(), destination).is_dispatched:
        return _("None. This destination only stores messages.")
    if State.SCHEDULED.includes(row, row.seen_at):
        return exact(row.due_at)
    if Selection(states=[State.UNHANDLED]).apply(reader.rows).filter(pk=row.pk).exists():
        return _("When a dispatcher runs that has a handler for this name and version. This site has none.")
    if OutboxDestination.objects.using(reader.alias).filter(name=row.destination).exclude(down_since=None).exists():
        return _("When the destination is back. It is down, which costs no attempts.")
    if state is State.STALE:
        return _("As soon as a dispatcher takes it over. The one that claimed it stopped answering.")
    return _("As soon as a dispatcher reaches it.")


def _order(reader: Reader, links: Links, row: Row) -> dict[str, Any]:
    place = place_in_key(reader, row)
    ahead = Figure(place.ahead, links.rows_of_key(row, ahead_of=str(row.pk)))
    return {
        "waits_for": [Mention.of(each, links) for each in place.waits_for],
        "ahead": ahead if place.ahead.value > len(place.waits_for) else None,
        "behind": Figure(place.behind, links.rows_of_key(row, behind=str(row.pk))),
    }


def _cause(reader: Reader, links: Links, row: Row) -> dict[str, Any]:
    causation_id, causes = row.headers.get(CAUSATION_ID, ""), []
    with suppress(InvalidOption):
        causes = list(for_lists(reader.rows.filter(message_id=parse_id(causation_id))))
    if row.name.endswith(ON_FAILED_SUFFIX):
        causes = [each for each in causes if each.destination == row.destination]
    return {"causation_id": printable(causation_id), "causes": [Mention.of(each, links) for each in causes]}


def _compensation(reader: Reader, links: Links, row: Row) -> dict[str, Any]:
    copies = for_lists(reader.rows.filter(message_id__in=copy_ids(row.pk, row.message_id, row.compensations)))
    return {
        "is_on_failed": row.name.endswith(ON_FAILED_SUFFIX),
        "on_failed_rows": [Mention.of(each, links) for each in copies.order_by("id")],
    }
