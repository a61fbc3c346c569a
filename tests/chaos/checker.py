"""Judge a run by the publishers' records and by what arrived. It knows nothing of the outbox or its table."""

from collections import Counter, defaultdict
from typing import NamedTuple


class History(NamedTuple):
    # (number, destination, key) of each committed message, in publishing order.
    ledger: list
    # Numbers that a publisher saw commit, and saw roll back. One that died or lost its connection saw neither.
    committed: set
    rolled_back: set
    # (number, destination, message id), in order of arrival. For "local", each is a write of the handler.
    arrivals: list


def check(history):
    """For each way to break a guarantee, the numbers of the messages that did."""
    expected = {number: (destination, key) for number, destination, key in history.ledger}
    arrived = Counter((number, destination) for number, destination, _ in history.arrivals)
    due = {(number, destination) for number, destination, _ in history.ledger}
    names = {(number, message_id) for number, _, message_id in history.arrivals}
    ids_of_number, numbers_of_id = Counter(number for number, _ in names), Counter(name for _, name in names)
    found = {
        "lost": {number for number, _ in due - arrived.keys()} | (history.committed - expected.keys()),
        "never committed": {
            number
            for number, destination in arrived
            if (number, destination) not in due or number in history.rolled_back
        },
        "reordered": _reordered(history, expected),
        "applied twice": {number for (number, place), times in arrived.items() if place == "local" and times > 1},
        "wrong id": {number for number, name in names if ids_of_number[number] > 1 or numbers_of_id[name] > 1},
    }
    return {kind: sorted(numbers) for kind, numbers in found.items()}


def _reordered(history, expected):
    """Those that first arrived after a later message of their key and destination."""
    position = {number: index for index, number in enumerate(expected)}
    furthest, late = defaultdict(int), set()
    for number in dict.fromkeys(number for number, _, _ in history.arrivals if number in expected):
        _, key = lane = expected[number]
        if key is not None and position[number] < furthest[lane]:
            late.add(number)
        furthest[lane] = max(furthest[lane], position[number])
    return late
