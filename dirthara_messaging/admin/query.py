"""Read the list's query string, whose parameters are the filters of a Selection and the database."""

from django.http import QueryDict

from ..context.schemas import refuse_other_tenants
from ..operations.selection import FILTERS, Selection
from ..store.databases import outbox_aliases, require_outbox_alias

PARAMETERS = ("database", *FILTERS)
# A form also sends the fields that were left blank.
_FORM_FIELDS = ("q", "since", "until")


def read_database(query: QueryDict) -> str:
    alias = query.get("database", "").strip()
    return require_outbox_alias(alias) if alias else outbox_aliases()[0]


def read_selection(query: QueryDict) -> Selection:
    typed = {
        name: [text for text in query.getlist(name) if text.strip() or name not in _FORM_FIELDS] for name in FILTERS
    }
    selection = Selection.parse(typed, [read_database(query)])
    refuse_other_tenants(selection.tenants)
    return selection
