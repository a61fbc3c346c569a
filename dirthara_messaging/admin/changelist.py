"""Django's change list, paged by position and with a count that stops."""

from datetime import datetime
from itertools import chain
from typing import Any

from django.contrib.admin.views.main import ChangeList
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ..exceptions import InvalidOption, OutboxNotMigrated
from ..operations.browse import REACH, Selection, reading
from ..operations.overview import COUNT_LIMIT, Count
from ..store import Store
from ..store.databases import outbox_aliases
from ..store.prune import clock
from ..store.walk import Position
from ..text import printable
from .display import number
from .links import Links
from .query import PARAMETERS, read_selection

AFTER, FURTHER = "after", "further"
# How many of the latest rows are searched for a name alone. When asked to search further, a page may take longer.
LATEST_REACH = 10_000
FURTHER_REACH = 100_000

# The rows of one key or chain lie scattered through the table, so each may cost a read from disk.
SEARCH_COUNT_LIMIT = 1_000


class RowList(ChangeList):
    model_admin: Any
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
        self.selection = Selection(outbox_aliases()[0])
        try:
            self.selection = read_selection(request.GET)
            if unknown:
                raise InvalidOption(_("There is no filter “%(name)s”.") % {"name": printable(next(iter(unknown)))})
        except InvalidOption as error:
            self.problem = str(error)
            return self.root_queryset.none()
        if self.selection.error and not self.model_admin.has_view_payload_permission(request):
            raise PermissionDenied
        alias = self.selection.database
        rows = self.root_queryset.using(alias).filter(self.selection.condition(clock(Store.using(alias))))
        for spec in self.filter_specs:
            narrowed = spec.queryset(request, rows)
            rows = rows if narrowed is None else narrowed
        return rows

    def get_results(self, request: HttpRequest) -> None:
        self.links = Links(self.model_admin.admin_site.name, self.selection.database)
        self.result_list: Any = []
        self.destinations: set[str] = set()
        self.total = Count()
        try:
            self._read(request)
        except (InvalidOption, OutboxNotMigrated) as error:
            self.problem = str(error)
        self.result_count = self.full_result_count = self.total.value
        self.show_full_result_count = self.can_show_all = False
        self.show_admin_actions = bool(self.result_list)
        self.multi_page = bool(self.next_url or self.first_url)

    def _read(self, request: HttpRequest) -> None:
        selection = self.selection
        start = _read_position(request.GET.get(AFTER), selection.is_by_time)
        backwards = selection.latest_first
        reach = FURTHER_REACH if FURTHER in request.GET else REACH if selection.is_by_time else LATEST_REACH
        with reading(selection.database) as reader:
            self.destinations = set(chain(*reader.destinations.values()))
            runs = [] if self.problem else reader.runs(selection, self.queryset)
            page = reader.page(runs, self.list_per_page, start, backwards=backwards, reach=reach)
            self.result_list = reader.load(page.ids)
            ran_out = len(page.steps) < self.list_per_page
            # A first page that is not full has already seen all that a count would.
            counted = Count(0, bool(page.resume))
            if start or not ran_out:
                limit = SEARCH_COUNT_LIMIT if selection.key or selection.q else COUNT_LIMIT
                counted = reader.count(runs, backwards=backwards, limit=limit)
        self.total = counted._replace(value=max(counted.value, len(self.result_list)))
        if start:
            self.first_url = self.get_query_string()
        if page.resume:
            self.searched = number(reach) if ran_out else ""
            further = {FURTHER: "1"} if ran_out or FURTHER in request.GET else {}
            self.next_url = self.get_query_string({AFTER: _write_position(page.resume)} | further)

    @property
    def total_text(self) -> str:
        plural = 2 if self.total.capped else self.total.value
        return ngettext("%(count)s row", "%(count)s rows", plural) % {"count": number(self.total)}

    @property
    def narrowed_by(self) -> list[tuple[str, str, str]]:
        """The filters that links set and the sidebar does not show: label, value, and the address without it."""
        labels = {"key": _("Key"), "error": _("Error")}
        return [
            (label, printable(value), self.get_query_string({name: None}))
            for name, label in labels.items()
            if (value := getattr(self.selection, name))
        ]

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
