"""Judge a run by the publishers' and the operator's records, and by what arrived. It knows nothing of the package."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

# The operator's deeds. The first two remove rows that were not delivered, and the third takes rows that were.
DELETED, DISCARDED, REPLAYED = "deleted", "discarded", "replayed"
# A replay of every row of one key has ended. Its numbers are those of the rows that the key then had.
REPLAYED_WHOLE = "replayed whole"


class History(NamedTuple):
    # (number, destination, key) of each committed message, in publishing order.
    ledger: list
    # Numbers that a publisher saw commit, and saw roll back. One that died or lost its connection saw neither.
    committed: set
    rolled_back: set
    # (number, destination, message id) at the remote receivers, in order of arrival.
    sends: list
    # (number, message id, call, half) of each write of the handler, in order. One call writes halves 1 and 2.
    writes: Sequence = ()
    # (kind, numbers) of each of the operator's deeds, in order.
    deeds: Sequence = ()
    # Numbers whose rows were still not delivered when the run ended.
    unfinished: Sequence = ()


def check(history):
    """For each way to break a guarantee, the numbers of the messages that did."""
    expected = {number: (destination, key) for number, destination, key in history.ledger}
    calls = defaultdict(list)
    for number, message_id, call, half in history.writes:
        calls[number, message_id, call].append(half)
    arrivals = history.sends + [(number, "local", message_id) for number, message_id, _ in calls]
    arrived = Counter((number, destination) for number, destination, _ in arrivals)
    replayed, removed = _times(history, REPLAYED), _times(history, DELETED, DISCARDED)
    # Each replay adds one delivery, and a removal cancels the one that was still to come.
    owed = {(number, place): 1 + replayed[number] - removed[number] for number, place, _ in history.ledger}
    names = {(number, message_id) for number, _, message_id in arrivals}
    ids_of_number, numbers_of_id = Counter(number for number, _ in names), Counter(name for _, name in names)
    # A send that is under way cannot be called back, and the key does not wait for a row that is gone.
    may_be_late = {number for (number, place), times in owed.items() if place != "local" and not times}
    found = {
        "lost": {number for (number, place), times in owed.items() if arrived[number, place] < times}
        | (history.committed - expected.keys()),
        "never committed": {
            number for number, place in arrived if (number, place) not in owed or number in history.rolled_back
        },
        "reordered": _reordered(arrivals, expected) - may_be_late,
        "half-applied": {number for (number, _, _), halves in calls.items() if halves != [1, 2]},
        "applied twice": {
            number
            for (number, place), times in arrived.items()
            if place == "local" and times > owed.get((number, place), 1)
        },
        "wrong id": {number for number, name in names if ids_of_number[number] > 1 or numbers_of_id[name] > 1},
        "stuck": set(history.unfinished),
        "ended on an old message": _ended_on_old(history.deeds, [number for number, _, _ in calls], expected),
    }
    return {kind: sorted(numbers) for kind, numbers in found.items()}


def _times(history, *kinds):
    return Counter(number for kind, numbers in history.deeds if kind in kinds for number in numbers)


def _reordered(arrivals, expected):
    """Those that first arrived after a later message of their key and destination."""
    position = {number: index for index, number in enumerate(expected)}
    furthest, late = defaultdict(int), set()
    for number in dict.fromkeys(number for number, _, _ in arrivals if number in expected):
        _, key = lane = expected[number]
        if key is not None and position[number] < furthest[lane]:
            late.add(number)
        furthest[lane] = max(furthest[lane], position[number])
    return late


def _ended_on_old(deeds, handled, expected):
    """Those that were handled after the latest message of a key that was replayed whole.

    A message that was replayed n times by then is judged by its call number n + 1, so that later replays neither
    hide a fault nor look like one. Only the handler's calls can be counted so: a remote receiver may see repeats.
    """
    position = {number: index for index, number in enumerate(expected) if expected[number][1] is not None}
    moments, replayed, late = defaultdict(list), Counter(), set()
    for moment, number in enumerate(handled):
        moments[number].append(moment)
    for kind, numbers in deeds:
        if kind == REPLAYED:
            replayed.update(numbers)
        elif kind == REPLAYED_WHOLE and (ordered := position.keys() & numbers):
            # One without that call was removed, or is reported as lost.
            at = {each: moments[each][replayed[each]] for each in ordered if replayed[each] < len(moments[each])}
            if (latest := max(ordered, key=position.get)) in at:
                late |= {number for number in at if at[number] > at[latest]}
    return late
