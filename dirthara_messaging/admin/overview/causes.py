"""The overview's failure groups and blocked keys, with the addresses of their rows."""

from typing import Any

from ...operations.browse import Reader, blocked_keys, failure_groups
from ...text import printable
from ..display import Figure, Mention
from ..links import Links

GROUPS_SHOWN = 10
KEYS_SHOWN = 5


def failures_section(reader: Reader, links: Links, *, with_errors: bool) -> dict[str, Any]:
    lines, left_out, partial = [], 0, False
    for state in ("failed", "retrying"):
        groups = failure_groups(reader, state, by_name=not with_errors)
        left_out += len(groups[GROUPS_SHOWN:])
        for destination, error, names, rows in groups[:GROUPS_SHOWN]:
            partial |= rows.capped
            narrowed = {"error": error} if error else {"name": names[0]}
            lines.append(
                {
                    "state": state,
                    "destination": printable(destination),
                    "error": printable(error),
                    "names": list(map(printable, names)),
                    "rows": Figure(rows, links.rows(state=state, destination=destination, **narrowed)),
                }
            )
    return {"groups": lines, "groups_left_out": left_out, "partial": partial}


def blocked_section(reader: Reader, links: Links) -> dict[str, Any]:
    keys, total = blocked_keys(reader, KEYS_SHOWN)
    lines = []
    for head, behind in keys:
        of_key = {"key": head.key or "", "destination": head.destination}
        lines.append(
            {
                "url": links.rows(**of_key),
                "head": Mention.of(head, links),
                "behind": Figure(behind, links.rows(**of_key, state="pending")),
            }
        )
    return {"lines": lines, "total": Figure(total, links.rows(state="blocking"))}
