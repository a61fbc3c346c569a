"""Django's change list, paged by position and with a count that stops."""

from datetime import datetime
from typing import Any

from django.contrib.admin.views.main import ChangeList
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ..conf import get_settings
from ..exceptions import InvalidOption, OutboxNotMigrated
from ..operations.keys import KEY_COUNT_LIMIT
from ..operations.reader import COUNT_LIMIT, SEARCH_LIMIT, Count, is_latest_first, is_ordered_by_time, reading
from ..operations.selection import Selection
from ..store import Store, walk
from ..store.databases import outbox_aliases
from ..store.walk import Position
from ..text import printable
from .display import number
from .filters import TenantFilter
from .links import Links
from .query import PARAMETERS, read_database, read_selection

AFTER, FURTHER = "after", "further"
# The request's attribute for why its filters cannot be read. Django gives an action the request, but not the list.
PROBLEM = "outbox_filter_problem"
# How many rows a page searches once the operator has asked to search further.
FURTHER_SEARCH_LIMIT = 100_000


class RowList(ChangeList):
    model_admin: Any
    root_queryset: Any
    filter_params: dict[str, list[str]]
    # Why the list is empty. A filter that cannot be read matches nothing, so that no action goes too far.
    problem = ""
    next_url = first_url = searched = ""

    def get_filters_params(self, params: Any = None) -> dict[str, Any]:
        return {name: value for name, value in super().get_filters_params(params).items() if name not in PARAMETERS}

    def get_queryset(self, request: HttpRequest, exclude_parameters: Any = None) -> Any:
        for name in (AFTER, FURTHER):
            self.params.pop(name, None)
            self.filter_params.pop(name, None)
        self.filter_specs, self.has_filters, unknown, _duplicates, _active = self.get_filters(request)
        self.has_active_filters = bool(self.params.keys() - {"database", "q"})
        self.clear_all_filters_qs = self.get_query_string(dict.fromkeys(self.params.keys() - {"database", "q"}))
        self.database, self.selection = outbox_aliases()[0], Selection()
        try:
            self.database = read_database(request.GET)
            Store.using(self.database).require_migrated()
            self.selection = read_selection(request.GET)
            if unknown:
                raise InvalidOption(_("There is no filter “%(name)s”.") % {"name": printable(next(iter(unknown)))})
        except (InvalidOption, OutboxNotMigrated) as error:
            self.problem = str(error)
            setattr(request, PROBLEM, self.problem)
            return self.root_queryset.none()
        reads_errors = self.selection.errors or self.selection.error_groups
        if reads_errors and not self.model_admin.has_view_payload_permission(request):
            raise PermissionDenied
        rows: Any = self.selection.apply(self.root_queryset.using(self.database))
        for spec in self.filter_specs:
            narrowed = spec.queryset(request, rows)
            rows = rows if narrowed is None else narrowed
        return rows

    def get_results(self, request: HttpRequest) -> None:
        self.links = Links(self.model_admin.admin_site.name, self.database)
        self.result_list: Any = []
        self.destinations: set[str] = set()
        self.total = Count()
        self.total_is_known = True
        try:
            if not self.problem:
                self._read(request)
        except InvalidOption as error:
            self.problem = str(error)
        self.result_count = self.full_result_count = max(self.total.value, len(self.result_list))
        self.show_full_result_count = self.can_show_all = False
        self.show_admin_actions = bool(self.result_list)
        self.multi_page = bool(self.next_url or self.first_url)
        if not (get_settings().tenant or self.selection.tenants or any(row.tenant for row in self.result_list)):
            self.list_display = [column for column in self.list_display if column != "tenant_name"]
            self.filter_specs = [spec for spec in self.filter_specs if not isinstance(spec, TenantFilter)]

    def _read(self, request: HttpRequest) -> None:
        selection, backwards = self.selection, is_latest_first(self.selection)
        start = _read_position(request.GET.get(AFTER), is_ordered_by_time(selection))
        search_limit = FURTHER_SEARCH_LIMIT if FURTHER in request.GET else SEARCH_LIMIT
        count_limit = KEY_COUNT_LIMIT if selection.keys or selection.lanes or selection.search else COUNT_LIMIT
        with reading(self.database, self.root_queryset) as reader:
            self.destinations = reader.visible_destinations()
            ranges = reader.ranges(selection, self.queryset)
            page = walk.page(reader.store, ranges, self.list_per_page, search_limit, start, backwards=backwards)
            self.result_list = reader.load(page.ids)
            is_full = len(page.ids) == self.list_per_page
            # A first page that is not full has already seen all that a count would.
            self.total = Count(len(self.result_list), bool(page.next_start))
            if start or is_full:
                self.total = Count(*walk.count(reader.store, ranges, count_limit, backwards=backwards))
        # The matches among the first rows searched say nothing about how many there are.
        self.total_is_known = not self.total.capped or self.total.value == count_limit
        if start:
            self.first_url = self.get_query_string()
        if page.next_start:
            self.searched = "" if is_full else number(search_limit)
            further = {FURTHER: "1"} if not is_full or FURTHER in request.GET else {}
            self.next_url = self.get_query_string({AFTER: _write_position(page.next_start)} | further)

    @property
    def total_text(self) -> str:
        if not self.total_is_known:
            return _("total not counted")
        plural = 2 if self.total.capped else self.total.value
        return ngettext("%(count)s row", "%(count)s rows", plural) % {"count": number(self.total)}

    @property
    def narrowed_by(self) -> list[tuple[str, str, str]]:
        """The filters that the sidebar does not show: label, value, and the address without it."""
        labels = {
            "id": _("Message id"),
            "key": _("Key"),
            "replace_key": _("Replace key"),
            "correlation_id": _("Correlation id"),
            "error": _("Error contains"),
            "error_group": _("Error"),
            "published_since": _("Published since"),
            "published_until": _("Published before"),
            "behind": _("Behind row"),
            "ahead_of": _("Ahead of row"),
        }
        # In the admin's own links a lane comes with its key, and is removed with it.
        keys = self.filter_params.keys() & {"key", "replace_key"}
        if not keys:
            labels["lane"] = _("Lane")
        return [
            (label, printable(", ".join(values)), self._without(name, *(["lane"] if name in keys else [])))
            for name, label in labels.items()
            if any(values := self.filter_params.get(name, []))
        ]

    def _without(self, *names: str) -> str:
        return self.get_query_string(dict.fromkeys(names))

    def url_for_result(self, result: Any) -> str:
        return self.links.row(result.pk)


def _write_position(position: Position) -> str:
    return f"{position.due_at.isoformat()}_{position.id}" if position.due_at else str(position.id)


def _read_position(text: str | None, by_time: bool) -> Position | None:
    if not text:
        return None
    moment, _separator, row_id = text.rpartition("_")
    try:
        position = Position(datetime.fromisoformat(moment) if by_time else None, int(row_id))
        if 0 <= position.id < 2**63 and (not position.due_at or 1970 < position.due_at.year < 9999):
            return position
    except ValueError:
        pass
    raise InvalidOption(_("This is no page of the list. Choose a filter to start again."))
