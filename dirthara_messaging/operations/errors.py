"""Group errors that differ only in their numbers and ids, and say which errors belong to a group."""

import re
from collections import defaultdict
from collections.abc import Iterable

from django.db.models import TextField
from django.db.models.functions import Left

SUMMARY_LENGTH = 200
# All that lists and groups read of an error. The extra character shows whether the first line goes on.
ERROR_START = Left("last_error", SUMMARY_LENGTH + 1, output_field=TextField())
VARIES, CUT, NO_TEXT = "…", " [cut]", "(no error text)"
# A few variants, such as HTTP 400 and HTTP 500, are different problems. Many are one problem.
MOST_VARIANTS = 3

# A whole word with a digit in it. Every database reads this as Python does, and it can match in one way only.
_VALUE = "[A-Za-z-]*[0-9][0-9A-Za-z-]*(?![0-9A-Za-z-])"
_VALUES = re.compile(f"(?<![0-9A-Za-z-])({_VALUE})")
_LAST_WORD = re.compile(r" *(?<![0-9A-Za-z-])[0-9A-Za-z-]{0,40}$")


def summary(error: str) -> str:
    """The first line. A long one is cut, and loses its last word, which may be incomplete."""
    line = error.partition("\n")[0]
    return line if len(line) <= SUMMARY_LENGTH else _LAST_WORD.sub("", line[:SUMMARY_LENGTH]) + CUT


def group_texts(summaries: Iterable[str]) -> dict[str, str]:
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
            found[text] = shared if len(variants) > MOST_VARIANTS else text or NO_TEXT
    return found


def group_regex(text: str) -> str:
    """Matches the ERROR_START of a group's rows. Python counts them with it, and the database selects them."""
    pieces = [] if text == NO_TEXT else text.removesuffix(CUT).split(VARIES)
    end = "" if text.endswith(CUT) else "(\n|$)"
    return "^" + f"({VARIES}|{_VALUE})".join(map(re.escape, pieces)) + end
