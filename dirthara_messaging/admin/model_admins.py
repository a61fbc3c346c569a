"""The pages, their addresses and who may use them."""

from typing import TYPE_CHECKING, Any

import django
from django.contrib import admin
from django.core.exceptions import BadRequest, PermissionDenied, ValidationError
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import path
from django.utils.translation import gettext_lazy as _

from .. import compat
from ..compat import ACTION_CHECKBOX_NAME
from ..context.schemas import confined
from ..models import OutboxDestination, OutboxMessage
from ..operations.actions import ACTIONS
from ..operations.reader import Row, for_lists, reading
from ..operations.selection import Selection
from ..schema import APP_LABEL
from ..store.databases import outbox_aliases
from ..text import printable
from . import detail, filters, overview
from .actions import as_admin_action
from .changelist import RowList
from .columns import Columns
from .history import describe_history
from .links import Links, dereference

if TYPE_CHECKING:
    _MessageAdmin = admin.ModelAdmin[OutboxMessage]
    _DestinationAdmin = admin.ModelAdmin[OutboxDestination]
else:
    _MessageAdmin = _DestinationAdmin = admin.ModelAdmin

TEMPLATES = f"admin/{APP_LABEL}/outboxmessage"


def _may(request: HttpRequest, codename: str) -> bool:
    return request.user.has_perm(f"{APP_LABEL}.{codename}")


def _is_row_number(text: str) -> bool:
    return text.isdecimal() and len(text) < 19


class _ReadOnly:
    """Rows change through the actions alone. A plain delete would leave the rest of a key held for ever."""

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return _may(request, "view_outboxmessage")


class OutboxMessageAdmin(_ReadOnly, Columns, _MessageAdmin):
    list_display = ("message", "state", "destination_name", "tenant_name", "key_text", "time")
    list_filter = (
        filters.DatabaseFilter,
        filters.StateFilter,
        filters.DestinationFilter,
        filters.TenantFilter,
        filters.TimeFilter,
        filters.NameFilter,
    )
    list_per_page = 50
    # Any other order, and any count beside a filter, would read the whole table.
    sortable_by = ()
    show_facets = admin.ShowFacets.NEVER
    search_fields = ("message_id", "key", "correlation_id")
    search_help_text = _("A whole message id, key or correlation id.")
    actions = tuple(map(as_admin_action, ACTIONS.values()))
    fields = ("message_id",)

    class Media:
        css = {"all": [f"{APP_LABEL}/admin.css"]}

    def has_view_payload_permission(self, request: HttpRequest) -> bool:
        return _may(request, "view_payload")

    def has_retry_permission(self, request: HttpRequest) -> bool:
        return _may(request, "retry_outboxmessage")

    def has_send_now_permission(self, request: HttpRequest) -> bool:
        return _may(request, "send_now_outboxmessage")

    def has_replay_permission(self, request: HttpRequest) -> bool:
        return _may(request, "replay_outboxmessage")

    def has_recover_permission(self, request: HttpRequest) -> bool:
        return _may(request, "recover_outboxmessage")

    def has_discard_permission(self, request: HttpRequest) -> bool:
        return _may(request, "discard_outboxmessage")

    def has_erase_permission(self, request: HttpRequest) -> bool:
        return _may(request, "erase_outboxmessage")

    def get_actions(self, request: HttpRequest, action_location: Any = None) -> dict[str, Any]:
        """Without the site-wide ones: an export would show payloads, and a bulk edit could break a key's order."""
        # Django 6.1 added the location.
        actions = super().get_actions(request, *([action_location] if action_location else []))
        own = {getattr(action, "__name__", action) for action in self.actions or ()}
        return {name: action for name, action in actions.items() if name in own}

    def get_urls(self) -> list[Any]:
        view = self.admin_site.admin_view(self.overview_view)
        patterns = [
            path("overview/", view, name=f"{APP_LABEL}_outboxmessage_overview"),
            path("history/", self.admin_site.admin_view(self.history_view), name=f"{APP_LABEL}_outboxmessage_actions"),
            *super().get_urls(),
        ]
        # Under ATOMIC_REQUESTS an action would hold a destination's lock, and its dispatchers, to the very end.
        for pattern in patterns:
            for alias in connections:
                compat.decorate_view(pattern, transaction.non_atomic_requests(alias))
        return patterns

    def get_queryset(self, request: HttpRequest) -> Any:
        return confined(super().get_queryset(request).using(outbox_aliases()[0]))

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> tuple[Any, bool]:
        return Selection(search=search_term).apply(queryset), False

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[RowList]:
        return RowList

    def get_object(self, request: HttpRequest, object_id: str, from_field: str | None = None) -> Row | None:
        alias, row_id = dereference(object_id)
        if alias not in outbox_aliases():
            return None
        try:
            rows = for_lists(self.get_queryset(request).using(alias)).defer(None)
            return rows.filter(pk=self.opts.pk.to_python(row_id)).first()
        except ValidationError:
            return None

    def shared_context(self, request: HttpRequest) -> dict[str, Any]:
        return {
            "overview_url": Links(self.admin_site.name, outbox_aliases()[0]).overview(),
            "all_history_url": Links(self.admin_site.name, outbox_aliases()[0]).history(),
            "may_view_payload": self.has_view_payload_permission(request),
            "may": set(self.get_actions(request)),
            "breadcrumbs_are_a_list": django.VERSION >= (6, 1),
        }

    def render(self, request: HttpRequest, template: str, context: dict[str, Any]) -> TemplateResponse:
        request.current_app = self.admin_site.name
        shared = self.admin_site.each_context(request) | self.shared_context(request)
        return TemplateResponse(
            request, f"{TEMPLATES}/{template}", shared | {"opts": self.opts, "media": self.media} | context
        )

    def overview_view(self, request: HttpRequest) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        rows, with_errors = self.get_queryset(request), self.has_view_payload_permission(request)
        links = [Links(self.admin_site.name, alias) for alias in outbox_aliases()]
        databases = [overview.describe(each, rows, with_errors=with_errors) for each in links]
        return self.render(request, "overview.html", {"title": _("Outbox overview"), "databases": databases})

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> HttpResponse:
        if not all(map(_is_row_number, request.POST.getlist(ACTION_CHECKBOX_NAME))):
            raise BadRequest("Rows are selected by their numbers.")
        context = self.shared_context(request) | {"title": _("Outbox messages")}
        return super().changelist_view(request, context | (extra_context or {}))

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        """For a row that is gone, show its history, which says whether someone removed it."""
        alias, row_id = dereference(compat.unquote_object_id(object_id))
        if (
            self.has_view_permission(request)
            and alias in outbox_aliases()
            and _is_row_number(row_id)
            and not self.get_queryset(request).using(alias).filter(id=int(row_id)).exists()
        ):
            return HttpResponseRedirect(Links(self.admin_site.name, alias).row(int(row_id), "history"))
        return super().change_view(request, object_id, *args, **kwargs)

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        row = context["original"]
        with reading(row._state.db, self.get_queryset(request)) as reader:
            links = Links(self.admin_site.name, reader.alias)
            context |= detail.describe(reader, links, row, with_contents=self.has_view_payload_permission(request))
        # Django's add_preserved_filters cannot add to an address that already names a database.
        came_from = compat.change_list_query(request)
        context["close_url"] = links.rows_by_query(came_from) if came_from else links.rows()
        context |= self.shared_context(request) | {"title": printable(row.name), "subtitle": None}
        return super().render_change_form(request, context, *args, **kwargs)

    def history_view(
        self, request: HttpRequest, object_id: str | None = None, extra_context: dict[str, Any] | None = None
    ) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        return self.render(request, "history.html", describe_history(self, request, object_id) | (extra_context or {}))

    def get_list_display(self, request: HttpRequest) -> Any:
        columns = super().get_list_display(request)
        if not self.has_view_payload_permission(request):
            return columns
        return ["message_and_error" if column == "message" else column for column in columns]


class OutboxOverviewAdmin(_ReadOnly, _DestinationAdmin):
    """Gives the overview an entry of its own in the admin's index and sidebar."""

    def get_urls(self) -> list[Any]:
        view = self.admin_site.admin_view(self.changelist_view)
        return [path("", view, name=f"{APP_LABEL}_outboxdestination_changelist")]

    def get_model_perms(self, request: HttpRequest) -> dict[str, bool]:
        return super().get_model_perms(request) if self.admin_site.is_registered(OutboxMessage) else {}

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> HttpResponse:
        return HttpResponseRedirect(Links(self.admin_site.name, outbox_aliases()[0]).overview())
