"""The pages that say who did what: for all rows, for one row, and for one entry."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from django.http import Http404, HttpRequest
from django.utils.http import urlencode
from django.utils.translation import gettext as _

from .. import compat
from ..context.schemas import active_schema
from ..exceptions import InvalidOption, OutboxNotMigrated
from ..models import OutboxMessageQuerySet
from ..operations import history
from ..operations.actions import ACTIONS
from ..operations.parsing import parse_id
from ..store.databases import outbox_aliases
from ..text import printable
from .display import exact, number
from .links import Links, dereference

if TYPE_CHECKING:
    from .model_admins import OutboxMessageAdmin

ENTRIES_SHOWN, ROWS_SHOWN = 50, 3


def describe_history(model_admin: "OutboxMessageAdmin", request: HttpRequest, object_id: str | None) -> dict[str, Any]:
    """`object_id` names a row, which may be gone."""
    alias, row_text = request.GET.get("database", outbox_aliases()[0]), None
    if object_id:
        alias, row_text = dereference(compat.unquote_object_id(object_id))
    if alias not in outbox_aliases():
        raise Http404
    row_id, before, entry_id = map(_read_number, (row_text, request.GET.get("before"), request.GET.get("entry")))
    links, allowed = Links(model_admin.admin_site.name, alias), model_admin.get_queryset(request).using(alias)
    search, entries, problem = request.GET.get("q", "").strip(), [], ""
    try:
        if entry_id:
            entries = [entry for entry in history.read(alias, 1, before=entry_id + 1) if entry.id == entry_id]
        else:
            message_ids = [parse_id(search)] if search else []
            entries = history.read(alias, ENTRIES_SHOWN + 1, before=before, row_id=row_id, message_ids=message_ids)
    except (InvalidOption, OutboxNotMigrated) as error:
        problem = str(error)
    visible = (_within(allowed, entry, request.user.get_username()) for entry in entries[:ENTRIES_SHOWN])
    context: dict[str, Any] = {
        "title": _("History"),
        "entries": [_describe(entry, links, in_full=bool(entry_id)) for entry in visible if entry.rows],
        "problem": problem,
        "search": search,
        "alias": alias,
        "databases": [(each, links._replace(alias=each).history()) for each in outbox_aliases()],
        "all_history_url": links.history(),
        "is_for_row": bool(object_id),
    }
    if len(entries) > ENTRIES_SHOWN:
        context["older_url"] = "?" + urlencode(request.GET.dict() | {"before": entries[ENTRIES_SHOWN - 1].id})
    if row_id is not None and (row := allowed.filter(id=row_id).only("name", "message_id").first()):
        context |= {"row_name": printable(str(row)), "row_url": links.row(row.id)}
    return context


def _read_number(text: str | None) -> int | None:
    if text is None:
        return None
    with suppress(ValueError):
        if abs(int(text)) < 2**62:
            return int(text)
    raise Http404


def _within(allowed: OutboxMessageQuerySet, entry: history.Entry, username: str) -> history.Entry:
    """A restricted queryset cannot say whether it would have had a row that is gone. So only who acted sees that."""
    # Each schema may have a user of this name, and an entry does not say whose it was.
    is_own = (entry.via, entry.actor) == ("admin", username) and not active_schema()
    if is_own or not compat.is_filtered(allowed):
        return entry
    ids = set(allowed.filter(id__in=[row.id for row in entry.rows]).values_list("id", flat=True))
    return entry._replace(rows=[row for row in entry.rows if row.id in ids])


def _describe(entry: history.Entry, links: Links, *, in_full: bool) -> dict[str, Any]:
    shown = entry.rows if in_full else entry.rows[:ROWS_SHOWN]
    return {
        "time": exact(entry.at),
        "actor": entry.actor,
        "via": {"admin": _("in the admin"), "command": _("by a command")}.get(entry.via, _("from Python")),
        "action": ACTIONS[entry.action].past if entry.action in ACTIONS else entry.action,
        "destination": printable(entry.destination),
        "count": number(len(entry.rows)),
        "rows": [(links.row(row.id, "history"), printable(row.name), row.message_id) for row in shown],
        "url": links.history(entry=str(entry.id)) if len(shown) < len(entry.rows) else "",
    }
