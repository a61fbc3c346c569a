"""Read the list's query string, whose parameters are the filters of a Selection and the database."""

from django.http import QueryDict

from ..operations.selection import FILTERS, Selection
from ..store.databases import outbox_aliases, require_outbox_alias

PARAMETERS = ("database", *FILTERS)


def read_database(query: QueryDict) -> str:
    alias = query.get("database", "").strip()
    return require_outbox_alias(alias) if alias else outbox_aliases()[0]


def read_selection(query: QueryDict) -> Selection:
    """A form also sends the fields that were left blank. Only a key can consist of spaces."""
    typed = {
        name: [text for text in query.getlist(name) if (text if name == "key" else text.strip())] for name in FILTERS
    }
    return Selection.parse(typed, [read_database(query)])
