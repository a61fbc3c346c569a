"""The overview's failure groups and blocked keys, with the addresses of their rows."""

from typing import Any

from ...operations.failures import failure_groups, largest_groups
from ...operations.keys import blocked_keys
from ...operations.overview import Overview
from ...operations.reader import Reader
from ...store.states import State
from ...text import printable
from ..display import Figure, Mention
from ..links import Links

GROUPS_SHOWN = 10
KEYS_SHOWN = 5


def failures_section(reader: Reader, overview: Overview, links: Links, *, with_errors: bool) -> dict[str, Any]:
    lines, left_out, partial = [], 0, False
    for state in (State.FAILED, State.RETRYING):
        groups = failure_groups(reader, overview, state, by_name=not with_errors)
        shown = largest_groups(groups, GROUPS_SHOWN)
        left_out += len(groups) - len(shown)
        for destination, text, names, rows in shown:
            partial |= rows.capped
            narrowed = {"error_group" if with_errors else "name": text}
            lines.append(
                {
                    "state": state.value,
                    "destination": printable(destination),
                    "error": printable(text) if with_errors else "",
                    "names": list(map(printable, names)),
                    "rows": Figure(rows, links.rows(state=state, destination=destination, **narrowed)),
                }
            )
    return {"groups": lines, "groups_left_out": left_out, "partial": partial}


def blocked_section(reader: Reader, links: Links) -> dict[str, Any]:
    keys, total = blocked_keys(reader, KEYS_SHOWN)
    lines = [
        {
            "url": links.rows_of_key(head),
            "head": Mention.of(head, links),
            "behind": Figure(behind, links.rows_of_key(head, behind=str(head.pk))),
        }
        for head, behind in keys
    ]
    return {"lines": lines, "total": Figure(total, links.rows(state=State.BLOCKING))}
