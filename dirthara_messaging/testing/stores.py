"""The tests that every idempotency store passes.

class MyStoreTests(IdempotencyStoreConformance, TransactionTestCase):
    store = "myproject.stores.MyStore"
"""

# The assertions are unittest's, so that the suite needs no pytest.
# ruff: noqa: PT009, PT027

import threading
import time
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

from django.conf import settings
from django.db import connections, transaction
from django.test import override_settings

from ..cqrs import IdempotencyKey
from ..cqrs.idempotency import Once
from ..cqrs.idempotency.keys import KeyStrategy
from ..exceptions import DuplicateCommand, IdempotencyConflict, ResultUnavailable
from ..registry import Handler

if TYPE_CHECKING:
    from django.test import TransactionTestCase as _Base
else:
    _Base = object


def at_once(count: int, action: Callable[[int], object]) -> list[Any]:
    """Run the action in `count` threads, each on its own connection. Return what each returned or raised."""
    barrier = threading.Barrier(count)

    def run(number: int) -> object:
        try:
            barrier.wait()
            return action(number)
        except Exception as error:
            return error
        finally:
            connections.close_all()

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


@dataclass(frozen=True)
class _Command:
    key: Annotated[str, IdempotencyKey]
    data: str
    work: Callable[[], Any] = field(compare=False)


def _handle(command: _Command) -> str | None:
    result: str | None = command.work()
    return result


def _fail() -> None:
    raise ZeroDivisionError


class IdempotencyStoreConformance(_Base):
    """Mix into a TransactionTestCase. Its threads need a database server, or SQLite in a file."""

    store: str
    options: Mapping[str, Any] = {}
    using = "default"

    def setUp(self) -> None:
        super().setUp()
        self._once = Once(uuid.uuid4().hex, Handler(_handle), KeyStrategy(_Command, {"key": str}, {}))
        self.configure()

    def configure(self, **keys: object) -> None:
        section = {"STORE": self.store, "OPTIONS": self.options, "TTL": 60, **keys}
        changed = getattr(settings, "DIRTHARA_MESSAGING", {}) | {"IDEMPOTENCY": section}
        self.enterContext(override_settings(DIRTHARA_MESSAGING=changed))

    def send(self, work: Callable[[], Any] | str | None, key: str = "key", data: str = "") -> Any:
        """Dispatch a keyed command whose handler calls `work`, or returns it."""
        command = _Command(key, data, work if callable(work) else lambda: work)
        claim = self._once.claim_for(command, self.using)
        assert claim
        return self._once.run(command, claim)

    def test_a_duplicate_gets_the_first_result(self) -> None:
        for number, result in enumerate([None, "", "\0'%s\N{PARTY POPPER}" * 10_000]):
            self.assertEqual([self.send(result, f"k{number}"), self.send(_fail, f"k{number}")], [result, result])

    def test_keys_that_differ_in_case_spaces_or_accents_are_separate(self) -> None:
        keys = ["abc", "ABC", "abc ", "äbc", "abc" * 2_000]
        self.assertEqual([self.send(key, key) for key in keys], keys)

    def test_a_key_with_other_data_is_a_conflict_and_keeps_its_result(self) -> None:
        self.send("first")
        self.assertRaises(IdempotencyConflict, self.send, _fail, data="other")
        self.assertEqual(self.send(_fail), "first")

    def test_strict_refuses_a_duplicate(self) -> None:
        self.configure(STRICT=True)
        self.send("first")
        self.assertRaises(DuplicateCommand, self.send, _fail)

    def test_a_failure_frees_the_key_for_other_connections(self) -> None:
        self.assertRaises(ZeroDivisionError, self.send, _fail)
        self._assert_free("key")

    def test_a_failing_outer_command_frees_the_inner_key(self) -> None:
        self.assertRaises(ZeroDivisionError, self.send, lambda: [self.send("lost", "inner"), 1 / 0], "outer")
        self._assert_free("inner")

    def test_an_outer_transaction_sees_its_own_key_and_may_roll_it_back(self) -> None:
        with transaction.atomic(using=self.using):
            self.assertEqual([self.send("first"), self.send(_fail)], ["first", "first"])
            transaction.set_rollback(True, using=self.using)
        self.assertEqual(self.send("second"), "second")

    def test_a_hook_that_raises_after_the_commit_does_not_free_the_key(self) -> None:
        with self.assertRaises(ZeroDivisionError):
            self.send(lambda: transaction.on_commit(_fail, using=self.using))
        self.assertEqual(at_once(1, lambda _: self.send("second")), [None])

    def test_a_command_cannot_wait_for_itself(self) -> None:
        self.assertRaises(ResultUnavailable, self.send, lambda: self.send("inner"))

    def test_an_expired_key_serves_other_data(self) -> None:
        self.configure(TTL=0.05)
        self.send("first")
        self.configure()
        deadline = time.monotonic() + 20
        while isinstance(result := at_once(1, lambda _: self.send("second", data="new"))[0], IdempotencyConflict):
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.05)
        self.assertEqual([result, self.send(_fail, data="new")], ["second", "second"])

    def test_of_eight_at_once_one_runs_and_all_get_its_result(self) -> None:
        self._race(failures=0)

    def test_when_the_winner_fails_one_other_runs(self) -> None:
        self._race(failures=2)

    def _race(self, failures: int) -> None:
        runs: list[int] = []

        def work() -> str:
            runs.append(number := len(runs))
            # Lets the rivals queue up. The result must be the same if they are late.
            time.sleep(0.15)
            if number < failures:
                _fail()
            return f"run {number}"

        def send(number: int) -> object:
            if number % 2:
                return self.send(work)
            with transaction.atomic(using=self.using):
                return self.send(work)

        results = [each for each in at_once(8, send) if not isinstance(each, ZeroDivisionError)]
        self.assertEqual(results, [f"run {failures}"] * (8 - failures))
        self.assertEqual(len(runs), failures + 1)

    def _assert_free(self, key: str) -> None:
        started = time.monotonic()
        self.assertEqual(at_once(1, lambda _: self.send("second", key)), ["second"])
        self.assertLess(time.monotonic() - started, 20, "The key was free only once a claim had run out.")
