"""What the page of one row says."""

from contextlib import suppress
from typing import Any

from django.utils.translation import gettext as _

from ..correlation import CAUSATION_ID
from ..destinations import destination_for
from ..exceptions import InvalidOption
from ..models import OutboxDestination
from ..operations import parse_id
from ..operations.actions import ACTIONS
from ..operations.browse import SITUATIONS, Reader, Row, for_lists, place_in_key, situation_of
from ..registry import get_catalog
from ..store.states import State
from ..text import printable
from .display import Figure, Mention, exact, indented, lines, relative
from .links import Links


def describe(reader: Reader, links: Links, row: Row, *, with_contents: bool) -> dict[str, Any]:
    destination = get_catalog().destinations.get(row.destination)
    itself = reader.rows.filter(pk=row.pk)
    same_message = for_lists(reader.rows.filter(message_id=row.message_id))
    context: dict[str, Any] = {
        "row": Mention.of(row, links),
        "history_url": links.row(row.pk, "history"),
        "list_url": links.rows(),
        "name_url": links.rows(name=row.name),
        "destination_url": links.rows(destination=row.destination),
        "key_url": links.rows(key=row.key or ""),
        "chain_url": links.rows(q=row.correlation_id or str(row.message_id)),
        "correlation_id": printable(row.correlation_id or ""),
        "worker": printable(row.worker or ""),
        "most_attempts": destination and len(destination.policy.retry_schedule) + 1,
        "times": _times(row),
        "next_attempt": _next_attempt(reader, row),
        "siblings": [Mention.of(each, links) for each in same_message if each.pk != row.pk],
        "fitting": [action for action in ACTIONS.values() if action.fitting(itself).exists()],
    }
    context |= _order(reader, links, row) | _cause(reader, links, row)
    if with_contents:
        context["payload"] = indented(row.payload)
        context["headers"] = [(printable(name), printable(value)) for name, value in sorted(row.headers.items())]
        context["error"], _blank, context["traceback"] = lines(row.last_error).partition("\n")
    return context


def _times(row: Row) -> list[tuple[str, str, str]]:
    moments = {
        _("Published"): row.created_at,
        _("Delivered"): row.delivered_at,
        _("Failed"): row.due_at if row.state is State.FAILED else None,
        _("Due"): row.due_at if row.state is State.PENDING else None,
        _("Lease until"): row.lease_until,
    }
    return [(label, exact(moment), relative(moment, row.seen_at)) for label, moment in moments.items() if moment]


def _next_attempt(reader: Reader, row: Row) -> str:
    situation = situation_of(row, row.seen_at)
    settled = {
        "delivered": _("None. It was delivered."),
        "failed": _("None, until someone retries it."),
        "processing": _("A dispatcher is working on it."),
        "held": _("When the rows that it waits for are delivered or discarded."),
    }
    if situation in settled:
        return settled[situation]
    destination = get_catalog().destinations.get(row.destination)
    if destination is None:
        return _("When a dispatcher runs that knows this destination. This site does not know it.")
    if not destination_for(get_catalog(), destination).is_dispatched:
        return _("None. This destination only stores messages.")
    if situation in ("scheduled", "retrying"):
        return exact(row.due_at)
    if reader.rows.filter(SITUATIONS["unhandled"].condition(reader.now), pk=row.pk).exists():
        return _("When a dispatcher runs that has a handler for this name and version. This site has none.")
    if OutboxDestination.objects.using(reader.alias).filter(name=row.destination).exclude(down_since=None).exists():
        return _("When the destination is back. It is down, which costs no attempts.")
    if situation == "stale":
        return _("As soon as a dispatcher takes it over. The one that claimed it stopped answering.")
    return _("As soon as a dispatcher reaches it.")


def _order(reader: Reader, links: Links, row: Row) -> dict[str, Any]:
    place = place_in_key(reader, row)
    of_key = {"key": row.key or "", "destination": row.destination}
    return {
        "waits_for": [Mention.of(each, links) for each in place.waits_for],
        "ahead": Figure(place.ahead, links.rows(**of_key)) if place.ahead.value > len(place.waits_for) else None,
        "behind": Figure(place.behind, links.rows(**of_key, state="pending")),
    }


def _cause(reader: Reader, links: Links, row: Row) -> dict[str, Any]:
    causation_id, causes = row.headers.get(CAUSATION_ID, ""), []
    with suppress(InvalidOption):
        causes = list(for_lists(reader.rows.filter(message_id=parse_id(causation_id))))
    return {"causation_id": printable(causation_id), "causes": [Mention.of(each, links) for each in causes]}
