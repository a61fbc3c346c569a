import pytest

from .checker import History, check
from .project import journal

LEDGER = [(1, "remote", 7), (2, "remote", 7), (3, "remote", None), (4, "local", 7)]
ONE, TWO, THREE, FOUR = (1, "remote", "a"), (2, "remote", "b"), (3, "remote", "c"), (4, "local", "d")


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
    found = check(History(LEDGER, {1, 2}, {9}, arrivals))

    assert {kind: numbers for kind, numbers in found.items() if numbers} == violations


def test_it_holds_the_ledger_to_what_the_publishers_saw():
    found = check(History(LEDGER, {5}, {3}, [ONE, TWO, THREE, FOUR]))

    assert (found["lost"], found["never committed"]) == ([5], [3])


def test_a_write_that_a_kill_cut_short_spoils_no_other_record(tmp_path):
    path = tmp_path / "journal"
    path.write_text("\n[1];\n[2")
    journal.append(path, [3])

    assert journal.read(path) == [[1], [3]]
