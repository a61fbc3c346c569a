"""Each destination's latest failed rows, or the next to be retried, grouped by error."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Literal, NamedTuple

from ...store import walk
from ..overview import Count
from .errors import SUMMARY_LENGTH, patterns, summary
from .reader import Reader
from .selection import Selection

ROWS_READ = 1_000


class FailureGroup(NamedTuple):
    destination: str
    error: str
    # The most frequent first.
    names: list[str]
    # Capped when there are rows beyond those that were read.
    rows: Count


def failure_groups(
    reader: Reader, state: Literal["failed", "retrying"] = "failed", *, by_name: bool = False
) -> list[FailureGroup]:
    """The largest first. Groups `by_name` give away nothing about the errors."""
    selection = Selection(reader.alias, state)
    columns = ["name", "''" if by_name else f"SUBSTR(last_error, 1, {SUMMARY_LENGTH + 1})"]
    rows: Counter[tuple[str, str, str]] = Counter()
    capped = set()
    for destination in reader.destinations[selection.situation.parts[0].phase]:
        (run,) = reader.runs(replace(selection, destination=destination))
        tallied, more = walk.tally(reader.store, run, columns, ROWS_READ, backwards=selection.latest_first)
        capped |= {destination} if more else set()
        for (name, error), count in tallied.items():
            rows[destination, name, summary(error)] += count
    pattern_of = patterns(error for _, _, error in rows)
    groups: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    for (destination, name, error), count in rows.items():
        groups[destination, pattern_of[error], name if by_name else ""][name] += count
    found = [
        FailureGroup(
            destination, error, [name for name, _ in names.most_common()], Count(names.total(), destination in capped)
        )
        for (destination, error, _), names in groups.items()
    ]
    return sorted(found, key=lambda group: -group.rows.value)
