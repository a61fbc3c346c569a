"""The options with which commands choose rows. `Selection.parse` gives them their meaning."""

from collections.abc import Sequence

from django.core.management.base import CommandParser

from ..context.schemas import confined, refuse_other_tenants
from ..models import OutboxMessage, OutboxMessageQuerySet
from ..operations.selection import Selection
from ..store.states import State
from .output import OperatorCommand

# Filter -> what it takes, and its help.
_REPEATABLE = {
    "id": ("ID", "The message id, in any letter case, with or without hyphens."),
    "state": ("STATE", f"One of: all, {', '.join(State.values)}."),
    "destination": ("NAME", "The destination, such as billing or projection:totals."),
    "tenant": ("TENANT", "The tenant, exactly."),
    "name": ("NAME", "The type's name, such as shop.SendReceipt, or its class's dotted path."),
    "key": ("KEY", "The key, exactly. Without --tenant, of every tenant."),
    "replace_key": ("KEY", "The replace_key, exactly."),
    "correlation_id": ("ID", "Everything that one command or message caused."),
    "error": ("TEXT", "The last error contains this text, in any letter case."),
    "error_group": ("TEXT", "Exactly the rows of an error group. Copy its text from outbox_ready."),
}
_TIMES = {
    "since": 'Delivered, failed or due at or after this: 2026-03-01, "2026-03-01 14:30", or an age such as 2h.',
    "until": "Delivered, failed or due before this.",
    "published_since": "Published at or after this.",
    "published_until": "Published before this.",
}


def add_filter_arguments(parser: CommandParser) -> None:
    group = parser.add_argument_group("filters", "A row must match them all. Repeat one to allow several values.")
    for name, (metavar, text) in _REPEATABLE.items():
        group.add_argument(_option(name), action="append", metavar=metavar, help=text)
    for name, text in _TIMES.items():
        group.add_argument(_option(name), metavar="TIME", help=text)


def read_filters(command: OperatorCommand, aliases: Sequence[str]) -> Selection:
    typed = {name: command.listed(name) for name in (*_REPEATABLE, *_TIMES)}
    typed["id"] += command.listed("ids")
    selection = Selection.parse(typed, aliases)
    refuse_other_tenants(selection.tenants)
    return selection


def visible_rows(alias: str) -> OutboxMessageQuerySet:
    """All that a command may see and change in this database."""
    return confined(OutboxMessage.objects.using(alias))


def _option(name: str) -> str:
    return f"--{name.replace('_', '-')}"
