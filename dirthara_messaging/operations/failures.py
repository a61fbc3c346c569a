"""A destination's latest failed rows, or the next to be retried, grouped by error."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ..exceptions import InvalidOption
from ..store import walk
from ..store.states import State
from .errors import CUT, ERROR_START, group_regex, group_texts, summary
from .overview import Overview
from .parsing import parse_name
from .reader import SEARCH_LIMIT, Count, Reader
from .selection import Selection

ROWS_READ = 1_000
# For each destination and state. Each group takes a pass over the rows that were read.
MOST_GROUPS = 100

# (name, the start of the error) -> rows
_Tally = Counter[tuple[str, str]]


class FailureGroup(NamedTuple):
    destination: str
    # For a Selection: one of its `error_groups`, or in a group by name a name to parse.
    text: str
    # The most frequent first.
    names: list[str]
    # Capped when there are rows beyond those that were read.
    rows: Count


def failure_groups(reader: Reader, overview: Overview, state: State, *, by_name: bool = False) -> list[FailureGroup]:
    """Failed or retrying rows, the largest group first. Groups `by_name` tell nothing about the errors."""
    found = []
    for backlog in overview.backlogs:
        if not backlog.counts[state]:
            continue
        tally, capped = _read(reader, state, backlog.destination)
        covered: set[tuple[str, str]] = set()
        for text, members in _by_name(tally) if by_name else _by_error(tally):
            if not covered.issuperset(members):
                covered.update(members)
                names: Counter[str] = Counter()
                for name, error in members:
                    names[name] += tally[name, error]
                frequent = [name for name, _ in names.most_common()]
                found.append(FailureGroup(backlog.destination, text, frequent, Count(names.total(), capped)))
    return sorted(found, key=lambda group: -group.rows.value)


def _read(reader: Reader, state: State, destination: str) -> tuple[_Tally, bool]:
    tally: _Tally = Counter()
    capped = False
    # Each range by itself, so that a backlog of due rows does not hide the scheduled retries.
    for each in reader.ranges(Selection(states=[state], destinations=[destination])):
        page = walk.page(reader.store, [each], ROWS_READ, SEARCH_LIMIT, backwards=state is State.FAILED)
        tally.update(reader.rows.filter(pk__in=page.ids).values_list("name", ERROR_START))
        capped |= page.next_start is not None
    return tally, capped


def _by_error(tally: _Tally) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    """A group's members are those that its regex matches, as they will be when its rows are selected."""
    text_of = group_texts(summary(error) for _, error in tally)
    sizes: Counter[str] = Counter()
    for (_, error), rows in tally.items():
        sizes[text_of[summary(error)]] += rows
    # A text that was cut also matches every longer one that begins with it, so it goes first.
    for text in sorted(dict(sizes.most_common(MOST_GROUPS)), key=lambda text: len(text.removesuffix(CUT))):
        matches = re.compile(group_regex(text)).match
        yield text, [(name, error) for name, error in tally if matches(error)]


def _by_name(tally: _Tally) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    sizes = Counter(name for name, _ in tally.elements())
    for text, _ in sizes.most_common(MOST_GROUPS):
        names = {text}
        with suppress(InvalidOption):
            names.update(parse_name(text))
        yield text, [(name, error) for name, error in tally if name in names]


def largest_groups(groups: list[FailureGroup], limit: int) -> list[FailureGroup]:
    """The first `limit`, and the largest of each other destination, so that every one in trouble shows a cause."""
    largest = {group.destination: group for group in reversed(groups)}
    return [group for place, group in enumerate(groups) if place < limit or largest[group.destination] is group]
