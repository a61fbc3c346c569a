"""Group errors that differ only in their numbers and ids, and find a group's rows again."""

import re
from collections import defaultdict
from collections.abc import Iterable

from django.db.models import Q

SUMMARY_LENGTH = 200
VARIES, CUT = "…", " [cut]"
# A few variants, such as HTTP 400 and HTTP 500, are different problems. Many are one problem.
MOST_VARIANTS = 3

# A whole word with a digit in it. Every database reads this as Python does, and it can match in one way only.
_VALUE = "[A-Za-z-]*[0-9][0-9A-Za-z-]*(?![0-9A-Za-z-])"
_VALUES = re.compile(f"(?<![0-9A-Za-z-])({_VALUE})")


def summary(error: str) -> str:
    """The first line, cut between words if it is long."""
    line = error.partition("\n")[0]
    if len(line) <= SUMMARY_LENGTH:
        return line
    start = line[:SUMMARY_LENGTH]
    return (start.rpartition(" ")[0] or start) + CUT


def patterns(summaries: Iterable[str]) -> dict[str, str]:
    """Summary -> its group's text, with an ellipsis for each word that varies within the group."""
    alike = defaultdict(list)
    for text in set(summaries):
        kind, colon, message = text.partition(": ")
        pieces = [kind + colon, "", *_VALUES.split(message)]
        alike[tuple(pieces[::2])].append(pieces)
    found = {}
    for variants in alike.values():
        shared = "".join(each[0] if len(set(each)) == 1 else VARIES for each in zip(*variants, strict=True))
        for text in map("".join, variants):
            found[text] = shared if len(variants) > MOST_VARIANTS else text
    return found


def with_error(pattern: str) -> Q:
    pieces = pattern.removesuffix(CUT).split(VARIES)
    end = "" if pattern.endswith(CUT) else "(\n|$)"
    return Q(last_error__regex="^" + f"({VARIES}|{_VALUE})".join(map(re.escape, pieces)) + end)
