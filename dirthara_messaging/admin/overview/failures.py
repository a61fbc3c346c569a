"""The latest failures, and the rows about to be retried, grouped by error."""

from collections import Counter, defaultdict
from typing import NamedTuple

from ...outbox.operations.overview import Count
from ...text import printable
from ..display import Figure
from ..errors import SUMMARY_LENGTH, patterns, summary
from ..links import Links
from ..reader import Reader
from ..selection import Selection

ROWS_READ = 1_000
GROUPS_SHOWN = 10


class Group(NamedTuple):
    state: str
    destination: str
    # Empty for someone who may not see errors, whose groups go by name.
    error: str
    names: list[str]
    rows: Figure


class Failures(NamedTuple):
    groups: list[Group]
    groups_left_out: int
    # Whether there are rows beyond those that were read.
    partial: bool


def failure_groups(reader: Reader, links: Links, *, with_errors: bool) -> Failures:
    groups, partial, left_out = [], False, 0
    for state in ("failed", "retrying"):
        selection = Selection(reader.alias, state)
        page = reader.page(
            reader.runs(selection),
            ROWS_READ,
            backwards=selection.situation.latest_first,
            reach=ROWS_READ,
            columns=["destination", "name", f"SUBSTR(last_error, 1, {SUMMARY_LENGTH + 1})"],
        )
        rows = Counter((destination, name, summary(error)) for destination, name, error in (s.values for s in page.steps))
        pattern_of = patterns(error for _, _, error in rows)
        names: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        for (destination, name, error), count in rows.items():
            names[destination, pattern_of[error] if with_errors else name][name] += count
        largest = sorted(names.items(), key=lambda group: -group[1].total())
        for (destination, text), counts in largest[:GROUPS_SHOWN]:
            url = links.rows(state=state, destination=destination, **{"error" if with_errors else "name": text})
            figure = Figure(Count(counts.total(), page.resume is not None), url)
            shown = [printable(name) for name, _ in counts.most_common()]
            groups.append(Group(state, printable(destination), printable(text) if with_errors else "", shown, figure))
        left_out += len(largest[GROUPS_SHOWN:])
        partial |= bool(page.resume and page.steps)
    return Failures(groups, left_out, partial)
