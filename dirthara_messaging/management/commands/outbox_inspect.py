import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from django.core.management.base import CommandError, CommandParser

from ...conf import values
from ...models import OutboxMessage, OutboxMessageQuerySet
from ...operations.errors import summary
from ...operations.keys import place_in_key
from ...operations.on_failed import copy_states
from ...operations.parsing import parse_states
from ...operations.reader import for_lists, reading
from ...operations.selection import Selection
from ...store.states import State
from ...text import indented_json
from ..filters import add_filter_arguments, read_filters, visible_rows
from ..output import NEEDS_ATTENTION, OperatorCommand, counted, local_time, shortened, table

_Row = TypeVar("_Row", bound=OutboxMessage)

DEFAULT_LIMIT = 20
MAX_LIMIT = 100_000
# Each may hold a megabyte.
MAX_IN_FULL = 100

_COLUMNS = (
    *("destination", "tenant", "name", "version", "key", "replace_key", "correlation_id"),
    *("attempts", "compensations", "worker", "size"),
)
_TIMES = ("created_at", "due_at", "lease_until", "delivered_at", "erased_at")


class Command(OperatorCommand):
    help = "List the newest rows, or with --id show one message in full. Changes nothing."
    runs_in_tenant_schema = True

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("first_state", metavar="STATE", nargs="?", help="The same as --state. Default: all.")
        parser.add_argument("limit", metavar="LIMIT", nargs="?", help=f"The most rows. Default: {DEFAULT_LIMIT}.")
        super().add_arguments(parser)
        add_filter_arguments(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        states, limit = self._positionals(options["first_state"] or "all", options["limit"])
        aliases = self.migrated_aliases()
        filters = read_filters(self, aliases)
        filters = filters if self.listed("state") else replace(filters, states=states)
        if filters.ids:
            self._show(aliases, filters, min(limit or MAX_IN_FULL, MAX_IN_FULL))
        else:
            self._list(aliases, filters, limit or DEFAULT_LIMIT)

    def _positionals(self, state: str, limit: str | None) -> tuple[list[State], int | None]:
        if limit is None and state.strip().isdecimal():
            state, limit = "all", state
        try:
            return parse_states([state]), None if limit is None else values.whole(1, MAX_LIMIT)(limit)
        except values.Expected as expected:
            raise CommandError(f"LIMIT must be {expected}.") from None

    def _list(self, aliases: list[str], filters: Selection, limit: int) -> None:
        found = [
            _facts(row, row.error_start) | copies
            for alias in aliases
            for row, copies in _with_copies(alias, for_lists(_newest(alias, filters))[: limit + 1])
        ]
        if len(aliases) > 1:
            found.sort(key=lambda row: row["created_at"], reverse=True)
        self.emit(found[:limit])
        if not found:
            self.say("No rows.")
        elif not self.options["json"]:
            lines = list(map(_cells, found[:limit]))
            is_needed = {"DATABASE": len(aliases) > 1, "TENANT": any(line["TENANT"] for line in lines)}
            heading = [column for column in lines[0] if is_needed.get(column, True)]
            self.say(*table(heading, ([line[column] for column in heading] for line in lines)))
            if len(found) > limit:
                self.say(f"There are more than {counted(limit)}. For the older ones, raise LIMIT.")

    def _show(self, aliases: list[str], filters: Selection, limit: int) -> None:
        found = [
            _in_full(alias, row) | copies
            for alias in aliases
            for row, copies in _with_copies(alias, _newest(alias, filters)[: limit + 1])
        ]
        if len(found) > limit == MAX_IN_FULL:
            raise CommandError(f"Over {MAX_IN_FULL} rows match, too many to show in full. Give fewer ids.")
        self.emit(found[:limit])
        for row in found[:limit]:
            self.say(*_detail_lines(row), "")
        if missing := set(filters.ids) - {row["message_id"] for row in found}:
            raise CommandError(
                f"No matching row has the id {', '.join(sorted(map(str, missing)))}."
                " It may have been pruned, discarded or erased, or its transaction rolled back.",
                returncode=NEEDS_ATTENTION,
            )


def _newest(alias: str, filters: Selection) -> OutboxMessageQuerySet:
    return filters.apply(visible_rows(alias)).order_by("-id")


def _with_copies(alias: str, rows: Iterable[_Row]) -> Iterator[tuple[_Row, dict[str, Any]]]:
    rows = list(rows)
    copies = copy_states(alias, [row.pk for row in rows if row.compensations])
    return ((row, {"on_failed": [copy._asdict() for copy in copies.get(row.pk, ())]}) for row in rows)


def _facts(row: OutboxMessage, error: str) -> dict[str, Any]:
    return {
        "message_id": row.message_id,
        "database": row._state.db,
        "state": row.state.value,
        "held": State.HELD.includes(row),
        **{column: getattr(row, column) for column in (*_COLUMNS, *_TIMES)},
        "last_error": summary(error),
    }


def _in_full(alias: str, row: OutboxMessage) -> dict[str, Any]:
    with reading(alias, visible_rows(alias)) as reader:
        head = next((ahead.message_id for ahead in place_in_key(reader, row, 1).waits_for), None)
    # The payload stays text, as parsing could round its numbers, and a damaged one is no JSON.
    texts = {"last_error": row.last_error, "headers": row.headers, "payload": row.payload}
    return _facts(row, "") | {"waits_for": head} | texts


def _cells(row: dict[str, Any]) -> dict[str, Any]:
    copies = dict.fromkeys(copy["state"] for copy in row["on_failed"])
    outcomes = ("compensated" if state == State.DELIVERED else f"on_failed {state}" for state in copies)
    notes = {"held": row["held"]} | dict.fromkeys(outcomes, True)
    state = row["state"] + "".join(f" ({note})" for note, holds in notes.items() if holds)
    return {
        "ID": row["message_id"],
        "STATE": "erased" if row["erased_at"] else state,
        "DATABASE": row["database"],
        "DESTINATION": row["destination"],
        "TENANT": row["tenant"],
        "NAME": shortened(row["name"], 60),
        "KEY": shortened(row["key"], 30),
        "ATTEMPTS": row["attempts"],
        "CREATED": local_time(row["created_at"]),
        "LAST ERROR": shortened(row["last_error"], 100),
    }


def _detail_lines(row: dict[str, Any]) -> Iterator[str]:
    blocks = {
        "headers": json.dumps(row["headers"], indent=2, ensure_ascii=False) if row["headers"] else "",
        "payload": indented_json(row["payload"]),
        "last_error": row["last_error"],
    }
    for field, value in row.items():
        if field == "on_failed":
            yield from (f"on_failed copy: {copy['message_id']} ({copy['state']})" for copy in value)
        elif field not in blocks and value is not None and value is not False:
            yield f"{field.replace('_', ' ') + ':':<16}{local_time(value) if field in _TIMES else value}"
    for field, text in blocks.items():
        if text:
            yield f"{field.replace('_', ' ')}:"
            # Indented, so that stored text cannot pass for a line of the report.
            yield from (f"  {line}".rstrip() for line in text.split("\n"))
