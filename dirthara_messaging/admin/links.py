"""Addresses of the outbox's pages on one admin site."""

from typing import NamedTuple

from django.urls import reverse
from django.utils.http import urlencode

from .. import compat
from ..models import OutboxMessage
from ..schema import APP_LABEL
from ..store.databases import outbox_aliases


def reference(alias: str, row_id: int) -> str:
    """A row's name in addresses. Each database numbers its own rows."""
    return str(row_id) if alias == outbox_aliases()[0] else f"{alias}:{row_id}"


def dereference(text: str) -> tuple[str, str]:
    alias, _, row_id = text.rpartition(":")
    return alias or outbox_aliases()[0], row_id


class Links(NamedTuple):
    site: str
    alias: str

    def _url(self, page: str, *args: object) -> str:
        return reverse(f"admin:{APP_LABEL}_outboxmessage_{page}", args=args, current_app=self.site)

    def overview(self) -> str:
        return self._url("overview")

    def rows(self, **parameters: str) -> str:
        return self._with_query("changelist", parameters)

    def rows_of_key(self, row: OutboxMessage, **parameters: str) -> str:
        """Those that the row shares its order with."""
        key = {"replace_key": row.replace_key} if row.replace_key else {"key": row.key or ""}
        # The key alone would also find the rows of other tenants, and those that have a replace_key.
        return self.rows_of_tenant(row, **key, destination=row.destination, lane=str(row.lane), **parameters)

    def rows_of_tenant(self, row: OutboxMessage, **parameters: str) -> str:
        return self.rows(**parameters, **({"tenant": row.tenant} if row.tenant else {}))

    def rows_by_query(self, query: str) -> str:
        return f"{self._url('changelist')}?{query}"

    def history(self, **parameters: str) -> str:
        return self._with_query("actions", parameters)

    def _with_query(self, page: str, parameters: dict[str, str]) -> str:
        if self.alias != outbox_aliases()[0]:
            parameters["database"] = self.alias
        return self._url(page) + (f"?{urlencode(parameters)}" if parameters else "")

    def row(self, row_id: int, page: str = "change") -> str:
        return self._url(page, compat.quote_object_id(reference(self.alias, row_id)))
