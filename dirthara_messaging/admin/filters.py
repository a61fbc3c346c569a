"""The list's sidebar. The filters only offer links: `Selection` reads the parameters."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

from django.contrib import admin
from django.utils.translation import gettext_lazy as _

from ..registry import get_catalog
from ..store.databases import outbox_aliases
from ..store.states import MAIN_STATES, State
from ..text import printable

if TYPE_CHECKING:
    from .changelist import RowList


class Choices(admin.ListFilter):
    # As in SimpleListFilter. django-unfold fails on a filter without it.
    parameter_name: str

    def options(self, changelist: "RowList") -> Iterable[tuple[str, object]]:
        raise NotImplementedError

    def chosen(self, changelist: "RowList") -> Sequence[str]:
        raise NotImplementedError

    def has_output(self) -> bool:
        return True

    def expected_parameters(self) -> list[str | None]:
        return [self.parameter_name]

    def queryset(self, request: Any, queryset: Any) -> Any:
        return queryset

    def choices(self, changelist: Any) -> Iterator[Any]:
        for value, label in self.options(changelist):
            yield {
                "value": value,
                "selected": value in (self.chosen(changelist) or [""]),
                "query_string": changelist.get_query_string({self.parameter_name: value or None}),
                "display": label,
            }

    def _texts(self, changelist: "RowList", values: Iterable[str]) -> list[tuple[str, object]]:
        listed = sorted({*values, *self.chosen(changelist)} - {""})
        return [("", _("All")), *((value, printable(value)) for value in listed)]


class DatabaseFilter(Choices):
    title = _("database")
    parameter_name = "database"

    def has_output(self) -> bool:
        return len(outbox_aliases()) > 1

    def options(self, changelist: "RowList") -> Iterable[tuple[str, object]]:
        return [(alias, alias) for alias in outbox_aliases()]

    def chosen(self, changelist: "RowList") -> Sequence[str]:
        return [changelist.database]


class StateFilter(Choices):
    title = _("state")
    parameter_name = "state"
    template = "admin/dirthara_messaging/outboxmessage/state_filter.html"

    def options(self, changelist: "RowList") -> Iterable[tuple[str, object]]:
        return [("", _("All")), *State.choices]

    def chosen(self, changelist: "RowList") -> Sequence[str]:
        return changelist.selection.states

    def choices(self, changelist: Any) -> Iterator[Any]:
        for choice in super().choices(changelist):
            yield choice | {"is_part": choice["value"] not in ("", State.RETRYING, State.BLOCKING, *MAIN_STATES)}


class DestinationFilter(Choices):
    title = _("destination")
    parameter_name = "destination"

    def options(self, changelist: "RowList") -> Iterable[tuple[str, object]]:
        return self._texts(changelist, changelist.destinations)

    def chosen(self, changelist: "RowList") -> Sequence[str]:
        return changelist.selection.destinations


class TenantFilter(Choices):
    title = _("tenant")
    parameter_name = "tenant"
    template = "admin/dirthara_messaging/outboxmessage/tenant_filter.html"

    def options(self, changelist: "RowList") -> Iterable[tuple[str, object]]:
        # No index lists the tenants, so those in sight are offered, and any other can be typed.
        self.others = _other_parameters(changelist, "tenant", "lane")
        return self._texts(changelist, (row.tenant or "" for row in changelist.result_list))

    def chosen(self, changelist: "RowList") -> Sequence[str]:
        return changelist.selection.tenants

    def choices(self, changelist: Any) -> Iterator[Any]:
        # A lane belongs to one tenant.
        for choice in super().choices(changelist):
            changed = {"tenant": choice["value"] or None, "lane": None}
            yield choice | {"query_string": changelist.get_query_string(changed)}


class NameFilter(Choices):
    title = _("name")
    parameter_name = "name"

    def options(self, changelist: "RowList") -> Iterable[tuple[str, object]]:
        # No index lists the stored names, so the known ones are offered, and those in sight.
        known = [kind.name for kind in list(get_catalog().types.values())]
        return self._texts(changelist, chain(known, (row.name for row in changelist.result_list)))

    def chosen(self, changelist: "RowList") -> Sequence[str]:
        return changelist.filter_params.get("name", [])


class TimeFilter(Choices):
    title = _("time")
    parameter_name = "since"
    template = "admin/dirthara_messaging/outboxmessage/time_filter.html"

    def choices(self, changelist: Any) -> Iterator[Any]:
        typed = changelist.params
        self.since, self.until = typed.get("since", ""), typed.get("until", "")
        self.others = _other_parameters(changelist, "since", "until")
        ranges = {"": _("Any time"), "1h": _("Past hour"), "24h": _("Past 24 hours"), "7d": _("Past 7 days")}
        for since, label in ranges.items():
            yield {
                "selected": (self.since, self.until) == (since, ""),
                "query_string": changelist.get_query_string({"since": since or None, "until": None}),
                "display": label,
            }


def _other_parameters(changelist: "RowList", *own: str) -> list[tuple[str, str]]:
    """What a filter's form must send along, to keep the other filters."""
    return [(name, value) for name, values in changelist.filter_params.items() for value in values if name not in own]
