import pytest

from .checker import CANCELLED, DELETED, DISCARDED, FOUND_FAILED, REPLAYED, REPLAYED_WHOLE, History, check
from .project import journal

LEDGER = [(1, "remote", 7), (2, "remote", 7), (3, "remote", None), (4, "local", 7)]
ONE, TWO, THREE, FOUR = (1, "remote", "a"), (2, "remote", "b"), (3, "remote", "c"), (4, "local", "d")

# One key's messages for the handler, and one with no place in the order.
JOBS = [(1, "local", 7), (2, "local", 7), (3, "local", 7), (4, "local", None)]


def history(ledger, arrivals, committed=(), rolled_back=(), **more):
    """Each arrival at "local" is a whole call of the handler."""
    sends = [each for each in arrivals if each[1] != "local"]
    calls = [(number, name, call) for call, (number, place, name) in enumerate(arrivals) if place == "local"]
    writes = [(*call, half) for call in calls for half in (1, 2)]
    return History(ledger, set(committed), set(rolled_back), sends, writes, **more)


def violations_of(history):
    return {kind: numbers for kind, numbers in check(history).items() if numbers}


def handled(numbers, deeds=(), ledger=JOBS, **more):
    return history(ledger, [(number, "local", str(number)) for number in numbers], deeds=deeds, **more)


@pytest.mark.parametrize(
    ("arrivals", "violations"),
    [
        ([ONE, TWO, THREE, FOUR], {}),
        ([FOUR, THREE, ONE, TWO, ONE, THREE], {}),
        ([ONE, TWO, FOUR], {"lost": [3]}),
        ([ONE, TWO, THREE, FOUR, (9, "remote", "z")], {"never committed": [9]}),
        ([ONE, TWO, (3, "local", "c"), FOUR], {"lost": [3], "never committed": [3]}),
        ([TWO, ONE, TWO, THREE, FOUR], {"reordered": [1]}),
        ([ONE, TWO, THREE, FOUR, FOUR], {"applied twice": [4]}),
        ([ONE, TWO, THREE, FOUR, (1, "remote", "z")], {"wrong id": [1]}),
        ([ONE, TWO, (3, "remote", "a"), FOUR], {"wrong id": [1, 3]}),
    ],
)
def test_it_names_each_violation_and_allows_remote_repeats(arrivals, violations):
    assert violations_of(history(LEDGER, arrivals, {1, 2}, {9})) == violations


def test_it_holds_the_ledger_to_what_the_publishers_saw():
    found = check(history(LEDGER, [ONE, TWO, THREE, FOUR], {5}, {3}))

    assert (found["lost"], found["never committed"]) == ([5], [3])


@pytest.mark.parametrize(
    ("halves", "violations"),
    [
        ([("x", 1), ("x", 2)], {}),
        ([("x", 1)], {"half-applied": [1]}),
        ([("x", 2)], {"half-applied": [1]}),
        ([("x", 1), ("y", 2)], {"half-applied": [1], "applied twice": [1]}),
        ([("x", 2), ("y", 1), ("y", 2)], {"half-applied": [1], "applied twice": [1]}),
    ],
)
def test_both_writes_must_come_from_one_call(halves, violations):
    writes = [(1, "a", call, half) for call, half in halves]

    assert violations_of(History(JOBS[:1], {1}, set(), [], writes)) == violations


@pytest.mark.parametrize(
    ("numbers", "deeds", "violations"),
    [
        ([2, 4], [(DELETED, [1]), (DISCARDED, [3])], {}),
        ([3, 4], [(DELETED, [1])], {"lost": [2]}),
        ([1, 2, 3, 4], [(DISCARDED, [2])], {"applied twice": [2]}),
        ([3, 2, 4], [(DELETED, [1])], {"reordered": [2]}),
        ([1, 2, 3, 4, 1, 1], [(REPLAYED, [1]), (REPLAYED, [1])], {}),
        ([1, 2, 3, 4, 1, 1], [(REPLAYED, [1])], {"applied twice": [1]}),
        ([1, 2, 3, 4, 2], [(REPLAYED, [1])], {"lost": [1], "applied twice": [2]}),
        ([1, 2, 3, 4], [(REPLAYED, [1]), (DISCARDED, [1])], {}),
        ([2, 3, 4], [(REPLAYED, [1]), (DISCARDED, [1])], {"lost": [1]}),
    ],
)
def test_a_handler_runs_exactly_as_often_as_the_operators_deeds_say(numbers, deeds, violations):
    assert violations_of(handled(numbers, deeds)) == violations


@pytest.mark.parametrize(
    ("arrivals", "deeds", "violations"),
    [
        ([TWO], [(DELETED, [1])], {}),
        ([TWO, ONE], [(DELETED, [1])], {}),
        ([TWO, ONE], [(DELETED, [2])], {"reordered": [1]}),
        ([TWO, ONE], [(REPLAYED, [1]), (DELETED, [1])], {"reordered": [1]}),
        ([ONE, TWO, ONE, ONE], [(REPLAYED, [1])], {}),
        ([ONE, TWO], [(REPLAYED, [1])], {"lost": [1]}),
    ],
)
def test_a_removed_row_may_still_be_sent_and_a_replayed_one_must_be(arrivals, deeds, violations):
    assert violations_of(history(LEDGER[:2], arrivals, deeds=deeds)) == violations


WHOLE = (REPLAYED_WHOLE, [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("numbers", "deeds", "late"),
    [
        ([4, 1, 2, 1, 2, 3], [(REPLAYED, [1, 2]), WHOLE], []),
        ([4, 1, 2, 3, 1, 2], [(REPLAYED, [1, 2]), WHOLE], [1, 2]),
        # The replay took the row that had overtaken the others.
        ([4, 1, 2, 3, 1, 2, 3], [(REPLAYED, [1, 2]), (REPLAYED, [3]), WHOLE], []),
        # It was cut short, or was of some rows only.
        ([4, 1, 2, 3, 1, 2], [(REPLAYED, [1, 2])], []),
        # The latest row had been pruned, or was then discarded.
        ([4, 1, 2, 3, 1, 2], [(REPLAYED, [1, 2]), (REPLAYED_WHOLE, [1, 2])], []),
        ([4, 1, 2, 3, 1, 2], [(REPLAYED, [1, 2, 3]), WHOLE, (DISCARDED, [3])], []),
        # A later replay is no fault, and hides none.
        ([4, 1, 2, 1, 2, 3, 1], [(REPLAYED, [1, 2]), WHOLE, (REPLAYED, [1])], []),
        ([4, 1, 2, 3, 1, 2, 3], [(REPLAYED, [1, 2]), WHOLE, (REPLAYED, [3])], [1, 2]),
        # Message 4 has no place in the order.
        ([1, 2, 3, 1, 2, 3, 4], [(REPLAYED, [1, 2, 3]), WHOLE], []),
    ],
)
def test_a_key_that_was_replayed_whole_ends_on_its_latest_message(numbers, deeds, late):
    assert violations_of(handled(numbers, deeds)) == ({"ended on an old message": late} if late else {})


@pytest.mark.parametrize("place", ["local", "projection:tally"])
@pytest.mark.parametrize(
    ("lists", "violations"),
    [
        ([[1, 2], [3]], {}),
        ([[3], [1], [2]], {}),
        ([[2, 1], [3]], {"reordered": [1]}),
        ([[1, 2], [2], [3]], {"applied twice": [2]}),
        ([[1, 2]], {"lost": [3]}),
        ([[1], [2, 3]], {"in a list of several tenants": [2, 3]}),
    ],
)
def test_a_list_is_written_once_in_the_order_of_its_keys_and_for_one_tenant(place, lists, violations):
    tenants = {1: "acme", 2: "acme", 3: None}
    ledger = [(number, place, (tenant, 7)) for number, tenant in tenants.items()]
    writes = [
        (each, str(each), call, half) for call, numbers in enumerate(lists) for half in (1, 2) for each in numbers
    ]

    assert violations_of(History(ledger, set(), set(), [], writes, tenants=tenants)) == violations


@pytest.mark.parametrize(("seen", "wrong"), [("acme", [2]), (None, [1]), ("globex", [1, 2])])
def test_a_handler_must_see_the_tenant_that_its_message_was_published_for(seen, wrong):
    run = handled([1, 2], ledger=JOBS[:2], tenants={1: "acme", 2: None}, contexts=[(1, seen), (2, seen)])

    assert violations_of(run) == {"wrong tenant": wrong}


def test_only_the_message_that_caused_an_error_may_spend_an_attempt():
    run = handled([1, 2, 3, 4], charges=[(1, 2), (2, 2), (3, None)])

    assert violations_of(run) == {"charged without fault": [1, 3]}


@pytest.mark.parametrize(
    ("numbers", "deeds", "violations"),
    [
        ([1, 2, 3, 2, 4], [], {}),
        ([1, 3, 2, 4], [(DELETED, [2])], {}),
        ([1, 2, 3, 1, 2, 3, 2, 4], [(REPLAYED, [1, 2, 3]), WHOLE], {}),
        ([1, 3, 4], [], {"lost": [2]}),
        ([1, 3, 2, 4], [], {"reordered": [2]}),
        ([1, 2, 3, 2, 3, 4], [], {"applied twice": [3]}),
    ],
)
def test_a_handler_that_is_not_atomic_runs_at_least_once(numbers, deeds, violations):
    assert violations_of(handled(numbers, deeds, not_atomic={2})) == violations


@pytest.mark.parametrize(
    ("failures", "compensations", "violations"),
    [
        ([1, 1, 2, 3], [1, 2, 1], {}),
        ([1, 1, 2], [1, 2], {"on_failed missed": [1]}),
        ([1], [1, 1], {"on_failed too often": [1]}),
        ([3], [2, 3], {"on_failed too often": [2, 3]}),
    ],
)
def test_on_failed_runs_once_for_each_final_failure(failures, compensations, violations):
    deeds = [(FOUND_FAILED, [number]) for number in failures]
    run = handled([1, 2, 3, 4], deeds, with_on_failed={1, 2}, compensations=compensations)

    assert violations_of(run) == violations


@pytest.mark.parametrize(
    ("numbers", "cancelled", "violations"),
    [
        ([3, 4], [], {}),
        ([4, 1, 2, 3], [], {}),
        ([1, 4], [3, 3], {}),
        ([1, 2, 4], [], {"lost": [3]}),
        # Another tenant's message replaces nothing.
        ([4], [], {"lost": [3]}),
        ([1, 3, 2, 4], [], {"handled after its replacement": [2]}),
        ([1, 1, 3, 4], [], {"applied twice": [1]}),
        ([2, 3, 4], [2], {"handled although cancelled": [2]}),
    ],
)
def test_the_last_replacement_is_handled_last_unless_it_was_cancelled(numbers, cancelled, violations):
    replace_keys = {1: ("acme", "k"), 2: ("acme", "k"), 3: ("acme", "k"), 4: ("globex", "k")}
    ledger = [(number, "local", None) for number in replace_keys]
    run = handled(numbers, [(CANCELLED, [number]) for number in cancelled], ledger, replace_keys=replace_keys)

    assert violations_of(run) == violations


@pytest.mark.parametrize(
    ("numbers", "violations"),
    [([1, 3, 4], {}), ([1, 2, 3, 4], {"handled although cancelled": [2]}), ([1, 4], {"lost": [3]})],
)
def test_a_message_is_handled_unless_its_cancel_said_that_it_went(numbers, violations):
    assert violations_of(handled(numbers, [(CANCELLED, [2])])) == violations


def test_a_row_that_is_left_unfinished_is_stuck_although_it_arrived():
    assert violations_of(history(LEDGER, [ONE, TWO, THREE, FOUR], unfinished=[2])) == {"stuck": [2]}


def test_a_write_that_a_kill_cut_short_spoils_no_other_record(tmp_path):
    path = tmp_path / "journal"
    path.write_text("\n[1];\n[2")
    journal.append(path, [3])

    assert journal.read(path) == [[1], [3]]
