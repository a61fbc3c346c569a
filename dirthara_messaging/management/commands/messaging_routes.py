import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from django.core.management.base import CommandParser

from ...cqrs.routes import Command as CommandEntry
from ...cqrs.routes import Published, Receiver, RouteMap, read_map
from ...text import printable
from ..base import MessagingCommand


class Command(MessagingCommand):
    help = "Print each command, query, message and event with its handlers, destinations and idempotency."
    runs_in_tenant_schema = True

    def add_arguments(self, parser: CommandParser) -> None:
        form = parser.add_mutually_exclusive_group()
        form.add_argument("--json", action="store_true", help="Print JSON.")
        form.add_argument("--mermaid", action="store_true", help="Print a Mermaid flowchart.")

    def handle(self, *args: Any, **options: Any) -> None:
        routes = read_map()
        if options["json"]:
            self.stdout.write(json.dumps(asdict(routes), indent=2))
            return
        lines = list(_mermaid(routes) if options["mermaid"] else _text(routes))
        self.stdout.write("\n".join(map(printable, lines)).strip() or "Nothing is routed or handled yet.")


def _text(routes: RouteMap) -> Iterator[str]:
    if routes.commands:
        yield f'Commands (idempotency store "{routes.idempotency_store}")'
    for command in routes.commands:
        yield f"  {command.type}"
        yield f'    -> {command.handler}, on the database "{command.database}"'
        yield f"    idempotency: {_idempotency(command)}"
    if routes.queries:
        yield from ("", "Queries")
    for query in routes.queries:
        yield from (f"  {query.type}", f"    -> {query.handler}")
    for title, entries in (("Messages", routes.messages), ("Events", routes.events)):
        if entries:
            yield from ("", title)
        for entry in entries:
            yield from _published(entry)


def _published(entry: Published) -> Iterator[str]:
    key = f", key {entry.key}" if entry.key else ""
    yield f"  {entry.type} ({entry.name} v{entry.version}{key})" if entry.name else f"  {entry.type}"
    yield from (f"    <- source {source}" for source in entry.sources)
    for receiver in entry.destinations:
        yield f"    -> {_destination(receiver)}{': ' if receiver.handlers else ''}{', '.join(receiver.handlers)}"
        for place, options in receiver.options.items():
            whose = f"{place}: " if len(receiver.handlers) > 1 else ""
            yield f"       {whose}{', '.join(f'{name}={value}' for name, value in options.items())}"
    if not entry.destinations:
        yield "    -> no destination"


def _idempotency(command: CommandEntry) -> str:
    return f"{command.idempotency} {', '.join(command.key_fields)}".strip()


def _destination(receiver: Receiver) -> str:
    means = receiver.publisher or receiver.transport
    return receiver.destination if means == "local" else f"{receiver.destination} ({means})"


def _mermaid(routes: RouteMap) -> Iterator[str]:
    nodes: dict[tuple[str, str], str] = {}

    def node(shape: str, text: str) -> str:
        """Declared where it first appears. Text is quoted and escaped, and never part of an id."""
        if (shape, text) in nodes:
            return nodes[shape, text]
        nodes[shape, text] = name = f"n{len(nodes)}"
        escaped = "".join(char if char.isalnum() or char in " .,:_-()" else f"#{ord(char)};" for char in text)
        return name + shape.format(f'"{escaped}"')

    sent, handler, place = "([{}])", "[{}]", "[({})]"
    yield "flowchart LR"
    for command in routes.commands:
        arrow = "==>" if command.idempotency == "none" else f'==>|"once by {_idempotency(command)}"|'
        yield f"  {node(sent, f'command {command.type}')} {arrow} {node(handler, command.handler)}"
    for query in routes.queries:
        yield f"  {node(sent, f'query {query.type}')} -.-> {node(handler, query.handler)}"
    for kind, entries in (("message", routes.messages), ("event", routes.events)):
        for entry in entries:
            text = f"{kind} {entry.type}"
            yield f"  {node(sent, text)}"
            yield from (f"  {node(place, f'source {source}')} --> {node(sent, text)}" for source in entry.sources)
            for receiver in entry.destinations:
                if not receiver.handlers:
                    yield f"  {node(sent, text)} --> {node(place, _destination(receiver))}"
                for each in receiver.handlers:
                    yield f'  {node(sent, text)} -->|"{receiver.destination}"| {node(handler, each)}'
                    if on_failed := receiver.options.get(each, {}).get("on_failed"):
                        yield f'  {node(handler, each)} -.->|"on_failed"| {node(handler, str(on_failed))}'
