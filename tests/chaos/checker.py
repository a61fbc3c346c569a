"""Judge a run by the publishers' and the operator's records, and by what arrived. It knows nothing of the package."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

# The operator's deeds. The first two remove rows that were not delivered, and the third takes rows that were.
DELETED, DISCARDED, REPLAYED = "deleted", "discarded", "replayed"
# A replay of every row of one key has ended. Its numbers are those of the rows that the key then had.
REPLAYED_WHOLE = "replayed whole"
# The operator found these rows failed for good, and ended that state.
FOUND_FAILED = "found failed"
# A publisher was told that it had cancelled these, or replaced them in the transaction that wrote them.
CANCELLED = "cancelled"

# The destinations that are served by handlers.
HANDLED = ("local", "projection:tally")


class History(NamedTuple):
    # (number, destination, key) of each committed message, in publishing order.
    ledger: list
    # Numbers that a publisher saw commit, and saw roll back. One that died or lost its connection saw neither.
    committed: set
    rolled_back: set
    # (number, destination, message id) at the remote receivers, in order of arrival.
    sends: list
    # (number, message id, call, half) of each write of a handler, in order. A call writes halves 1 and 2 of each.
    writes: Sequence = ()
    # (kind, numbers) of each deed, in order.
    deeds: Sequence = ()
    # Numbers whose rows were still not delivered when the run ended.
    unfinished: Sequence = ()
    # Number -> the tenant that it was published for, and (number, tenant) as its handler or on_failed saw it.
    tenants: Mapping = {}
    contexts: Sequence = ()
    # Numbers whose handler has atomic=False.
    not_atomic: Set = frozenset()
    # Number -> its tenant and replace_key, in publishing order.
    replace_keys: Mapping = {}
    # Numbers whose handler has an on_failed, and the number of each call of it that was committed.
    with_on_failed: Set = frozenset()
    compensations: Sequence = ()
    # (number, culprit) of each attempt that was spent. The culprit is the message that caused the error, if any did.
    charges: Sequence = ()


def check(history):
    """For each way to break a guarantee, the numbers of the messages that did."""
    expected = {number: (destination, key) for number, destination, key in history.ledger}
    calls = defaultdict(list)
    for number, message_id, call, half in history.writes:
        calls[number, message_id, call].append(half)
    handled_at = {number: place for number, place, _ in history.ledger if place in HANDLED}
    arrivals = history.sends + [(number, handled_at.get(number, "local"), name) for number, name, _ in calls]
    arrived = Counter((number, destination) for number, destination, _ in arrivals)
    replayed, removed = _times(history, REPLAYED), _times(history, DELETED, DISCARDED)
    # A second cancel of a replace_key can only have found an older message, which is owed nothing.
    cancelled = set(_times(history, CANCELLED))
    # Each replay adds one delivery, and a removal or a cancel takes away the one that was still to come.
    owed = {
        (number, place): 1 + replayed[number] - removed[number] - (number in cancelled)
        for number, place, _ in history.ledger
    }
    # One that was replaced may have been under way already, or not.
    replaced = history.replace_keys.keys() - {name: number for number, name in history.replace_keys.items()}.values()
    exactly_once = handled_at.keys() - history.not_atomic
    too_often = {
        number
        for (number, place), times in arrived.items()
        if place in HANDLED and number not in history.not_atomic and times > owed.get((number, place), 1)
    }
    names = {(number, message_id) for number, _, message_id in arrivals}
    ids_of_number, numbers_of_id = Counter(number for number, _ in names), Counter(name for _, name in names)
    # A send that is under way cannot be called back, and the key does not wait for a row that is gone.
    may_be_late = {number for (number, _), times in owed.items() if number not in exactly_once and not times}
    handled = [number for number, _, _ in calls if number in exactly_once]
    failures, compensations = _times(history, FOUND_FAILED), Counter(history.compensations)
    compensations_owed = Counter({number: failures[number] for number in history.with_on_failed})
    found = {
        "lost": {number for (number, place), times in owed.items() if arrived[number, place] < times} - replaced
        | (history.committed - expected.keys()),
        "never committed": {
            number for number, place in arrived if (number, place) not in owed or number in history.rolled_back
        },
        "reordered": _reordered(arrivals, expected) - may_be_late,
        "half-applied": {number for (number, _, _), halves in calls.items() if halves != [1, 2]},
        "applied twice": too_often - cancelled,
        "wrong id": {number for number, name in names if ids_of_number[number] > 1 or numbers_of_id[name] > 1},
        "stuck": set(history.unfinished),
        "ended on an old message": _ended_on_old(history.deeds, handled, expected),
        "handled although cancelled": too_often & cancelled,
        "handled after its replacement": _reordered(
            arrivals, {number: ("local", name) for number, name in history.replace_keys.items()}
        ),
        "wrong tenant": {number for number, tenant in history.contexts if tenant != history.tenants.get(number)},
        "in a list of several tenants": _mixed(calls, history.tenants),
        "charged without fault": {number for number, culprit in history.charges if culprit != number},
        "on_failed missed": set(compensations_owed - compensations),
        "on_failed too often": set(compensations - compensations_owed),
    }
    return {kind: sorted(numbers) for kind, numbers in found.items()}


def _times(history, *kinds):
    return Counter(number for kind, numbers in history.deeds if kind in kinds for number in numbers)


def _mixed(calls, tenants):
    lists = defaultdict(set)
    for number, _, call in calls:
        lists[call].add(number)
    return {number for numbers in lists.values() if len(set(map(tenants.get, numbers))) > 1 for number in numbers}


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
    hide a fault nor look like one. Only calls in a transaction can be counted so: others may be repeats.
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
