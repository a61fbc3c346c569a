"""The command bus and the query bus, against the same work by hand, and when crowded."""

import asyncio
import time
from dataclasses import dataclass, make_dataclass
from functools import partial
from itertools import count, islice
from typing import Annotated

from django.apps import apps
from django.db import transaction

from dirthara_messaging.cqrs import IdempotencyKey, command_bus, command_handler, query_bus, query_handler
from dirthara_messaging.schema import IDEMPOTENCY_TABLE

from ..contenders.outbox import Outbox
from ..harness import statements
from ..harness.arrivals import BenchmarkError
from ..harness.clock import Stopwatch, seconds_each
from .startup import handler_for


@dataclass(frozen=True)
class Create:
    number: int


@dataclass(frozen=True)
class CreateOnce:
    number: Annotated[int, IdempotencyKey]


@dataclass(frozen=True)
class Echo:
    number: int


@dataclass(frozen=True)
class AsyncEcho:
    number: int


def echo(query: Echo) -> int:
    return query.number


async def async_echo(query: AsyncEcho) -> int:
    return query.number


BY_HAND, COMMAND, KEYED, DUPLICATE = "by hand in atomic", "command", "command with a key", "its duplicate"
CALL, QUERY, ASYNC_QUERY = "a plain call", "query", "aask"


class Buses(Outbox):
    """A command's work is one small INSERT by the ORM. A query does nothing, so the bus is all of its time."""

    apps = [*Outbox.apps, "django.contrib.contenttypes", "django.contrib.auth"]

    def __init__(self, database, other_handlers):
        super().__init__(database)
        self._groups, self._numbers = apps.get_model("auth", "Group").objects, count()

        def create(command: Create | CreateOnce) -> int:
            return self._groups.create(name=str(command.number)).pk

        def by_hand(number):
            with transaction.atomic():
                return create(Create(number))

        command_handler(create)
        query_handler(echo)
        query_handler(async_echo)
        for number in range(other_handlers):
            key = [("number", Annotated[int, IdempotencyKey])]
            command_handler(handler_for(make_dataclass(f"Command{number}", key)))
            query_handler(handler_for(make_dataclass(f"Query{number}", [("number", int)])))
        self._paths = {
            BY_HAND: by_hand,
            COMMAND: lambda number: command_bus.dispatch(Create(number)),
            KEYED: lambda number: command_bus.dispatch(CreateOnce(number)),
            DUPLICATE: lambda number: command_bus.dispatch(CreateOnce(-1)),
            CALL: lambda number: echo(Echo(number)),
            QUERY: lambda number: query_bus.ask(Echo(number)),
        }
        for path in self._paths.values():
            path(next(self._numbers))

    def time(self, path, times):
        numbers, before = list(islice(self._numbers, times)), self._groups.count()
        if path == ASYNC_QUERY:
            return asyncio.run(_time_aask(numbers))
        seconds = seconds_each(self._paths[path], numbers, None if path in (BY_HAND, CALL) else path)
        if (made := self._groups.count() - before) != (times if path in (BY_HAND, COMMAND, KEYED) else 0):
            raise BenchmarkError(f"{times} of {path} made {made} rows.")
        return seconds

    def statements_of(self, path):
        start = time.monotonic()
        self._paths[path](next(self._numbers))
        return statements.between(start, time.monotonic())


async def _time_aask(numbers):
    with Stopwatch(ASYNC_QUERY) as watch:
        for number in numbers:
            await query_bus.aask(AsyncEcho(number))
    return watch.seconds / len(numbers)


def buses(bench, section):
    """Both buses, alone and with 1,000 handlers each and a million stored keys."""
    small, large = bench.database(), bench.database()
    plain = bench.outbox(small, kind=Buses, other_handlers=0)
    crowded = bench.outbox(large, kind=Buses, other_handlers=bench.size(1_000, 20))
    large.query(
        f"INSERT INTO {IDEMPOTENCY_TABLE} (digest, fingerprint, result, expires_at)"
        " SELECT digest, digest, '1', now() + interval '1 day' FROM (SELECT encode(sha256(int8send(n)), 'hex') digest"
        f" FROM generate_series(1, {bench.size(1_000_000, 1_000)}) n ORDER BY 1) digests"
    )
    for database in (small, large):
        database.level()

    def measure(title, paths, times, crowded_paths):
        runs = {path: partial(plain.call, "time", path, times) for path in paths}
        runs |= {f"{path}, crowded": partial(crowded.call, "time", path, times) for path in crowded_paths}
        table = section.table(title, "µs", bench.alternate(runs, rounds=7), scale=1e6, baseline=paths[0])
        for path in crowded_paths:
            section.target(f"buses: {path}, crowded against not", table.ratio(f"{path}, crowded", path), "at most", 1.2)
        return table

    commands = measure("One command", [BY_HAND, COMMAND, KEYED, DUPLICATE], bench.size(300, 10), [COMMAND, KEYED])
    queries = measure("One query", [CALL, QUERY, ASYNC_QUERY], bench.size(50_000, 100), [QUERY])
    queries.note = "Crowded: 1,000 other handlers on each bus, and a million stored keys."
    section.target("buses: a command against the same by hand", commands.ratio(COMMAND, BY_HAND), "at most", 1.2)
    plain.call(statements.start_counting)
    without, with_key = (plain.call("statements_of", path) for path in (COMMAND, KEYED))
    if not without:
        raise BenchmarkError("A command's INSERT was not counted: the counter no longer sees statements.")
    section.target("buses: statements that a key adds", with_key - without, "at most", 2, unit="")
    section.distances["a command"] = commands.ratio(COMMAND, BY_HAND)
    section.distances["a command with a key"] = commands.ratio(KEYED, BY_HAND)
    section.distances["a query that does nothing"] = queries.ratio(QUERY, CALL)
