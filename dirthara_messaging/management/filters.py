"""The options with which commands choose rows."""

import re
from collections.abc import Iterable, Sequence
from uuid import UUID

from django.core.management.base import CommandParser

from ..conf.problems import suggest
from ..exceptions import InvalidOption, dotted
from ..operations import Filters, parse_id, parse_time
from ..registry import get_catalog
from ..schema import NO_RECEIVER, PROJECTION_PREFIX, Phase
from ..store import Store, stats
from ..store.states import State
from .output import OperatorCommand

MAX_IDS = 10_000


def add_filter_arguments(parser: CommandParser) -> None:
    group = parser.add_argument_group("filters", "A row must match them all. Repeat one to allow several values.")
    for option, metavar, text in [
        ("--id", "ID", "The message id, in any letter case, with or without hyphens."),
        ("--destination", "NAME", "The destination, such as billing or projection:totals."),
        ("--name", "NAME", "The type's name, such as shop.SendReceipt, or its class's dotted path."),
        ("--key", "KEY", "The key, exactly."),
        ("--correlation-id", "ID", "Everything that one command or message caused."),
        ("--error", "TEXT", "The last error contains this text, in any letter case."),
    ]:
        group.add_argument(option, action="append", metavar=metavar, help=text)
    group.add_argument(
        "--since", metavar="TIME", help='Published at or after this: 2026-03-01, "2026-03-01 14:30", or an age like 2h.'
    )
    group.add_argument("--until", metavar="TIME", help="Published before this.")


def read_filters(command: OperatorCommand, aliases: Sequence[str]) -> Filters:
    # A script's unset variable must not widen the choice to every row.
    for option in ("id", "ids", "destination", "name", "key", "correlation_id", "error"):
        if any(not (text if option == "key" else text.strip(", \t\r\n")) for text in command.listed(option)):
            label = "An id" if option == "ids" else f"--{option.replace('_', '-')}"
            raise InvalidOption(f"{label} is empty. Give it a value, or leave it out.")
    since, until = (next(map(parse_time, command.listed(option)), None) for option in ("since", "until"))
    return Filters(
        ids=_ids(command.listed("ids") + command.listed("id")),
        destinations=read_destinations(command.listed("destination"), aliases),
        names=[name for typed in command.listed("name") for name in _names(typed.strip())],
        keys=command.listed("key"),
        correlation_ids=command.listed("correlation_id"),
        errors=command.listed("error"),
        since=since,
        until=until,
    )


def read_state(text: str, choices: Sequence[str]) -> list[State]:
    """No state at all for "all"."""
    word = text.strip().lower()
    if word not in choices:
        raise InvalidOption(f'"{text}" is no state that this command takes. {suggest(text, choices)}')
    return [] if word == "all" else [State(word)]


def read_destinations(typed: Sequence[str], aliases: Sequence[str]) -> list[str]:
    """Each is known to this process or has rows, since a mistyped name would look like an empty backlog."""
    if not typed:
        return []
    names = {*get_catalog().destinations, NO_RECEIVER}
    for store in map(Store.using, aliases):
        with stats.reading(store):
            names.update(name for phase in Phase for name in stats.destinations_in(store, phase))
    return [find_destination(text, names) for text in typed]


def find_destination(text: str, names: Iterable[str]) -> str:
    """The exact name, or else the only one that differs by letter case or by "projection:"."""
    typed, choices = text.strip(), sorted(names)
    if typed in choices:
        return typed
    alike = [name for name in choices if name.casefold() in (typed.casefold(), PROJECTION_PREFIX + typed.casefold())]
    if len(alike) == 1:
        return alike[0]
    if alike:
        raise InvalidOption(f'"{typed}" could be {" or ".join(alike)}. Type one of them exactly.')
    raise InvalidOption(f'There is no destination "{typed}". {suggest(typed, choices)}')


def _ids(typed: Sequence[str]) -> list[UUID]:
    ids = list(dict.fromkeys(parse_id(part) for text in typed for part in re.findall(r"[^\s,]+", text)))
    if len(ids) > MAX_IDS:
        raise InvalidOption(f"{len(ids):,} ids are over the limit of {MAX_IDS:,}. Use filters, or several runs.")
    return ids


def _names(typed: str) -> Sequence[str]:
    """A known type stands for all the names that its rows may have."""
    catalog = get_catalog()
    if typed in catalog.by_name:
        return catalog.by_name[typed].names
    alike = [
        kind
        for cls, kind in catalog.types.items()
        if typed.casefold() in map(str.casefold, (*kind.names, dotted(cls), cls.__name__))
    ]
    if len(alike) > 1:
        raise InvalidOption(f'"{typed}" could be {" or ".join(kind.name for kind in alike)}. Type one of them exactly.')
    return (typed, *alike[0].names) if alike else (typed,)
