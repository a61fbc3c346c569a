"""Cancel and replace beside claims, each on a connection of its own."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from django.db import connection, connections, transaction
from django.test.utils import CaptureQueriesContext

from dirthara_messaging import outbox
from dirthara_messaging.store import Store
from dirthara_messaging.store.claim import Claimer
from dirthara_messaging.store.conflicts import rerun_on_conflict
from dirthara_messaging.store.stranded import StrandedRows
from tests.support.outbox import open_publisher, rows
from tests.testapp.messages import Parcel

from .claims import claim, deliver, fail

pytestmark = pytest.mark.django_db(transaction=True)
on_servers = pytest.mark.only_on("postgresql", "mysql")
publish = transaction.atomic(outbox.publish)


def replace(number, **options):
    return outbox.publish(Parcel(number), replace_key="k", **options)


def cancel():
    return outbox.cancel(Parcel, replace_key="k")


class Caller:
    """A project's thread and connection, at one isolation level."""

    def __init__(self, level):
        self.thread = ThreadPoolExecutor(1)
        self.run(self._connect, level)

    def _connect(self, level):
        own = connections["default"]
        if own.vendor == "mysql":
            options = own.settings_dict["OPTIONS"] | {"isolation_level": level}
            own.settings_dict = own.settings_dict | {"OPTIONS": options}
        self._set_level = f"SET TRANSACTION ISOLATION LEVEL {level}" if own.vendor == "postgresql" else None

    def run(self, function, *args, **options):
        return self.thread.submit(function, *args, **options).result(60)

    @contextmanager
    def atomic(self):
        """On the caller's own thread."""
        with transaction.atomic():
            if self._set_level:
                Store(connection).run(self._set_level)
            yield

    @contextmanager
    def transaction(self):
        """From the test's thread. Its snapshot is taken at once."""
        block = self.atomic()
        self.run(block.__enter__)
        try:
            self.run(rows.count)
            yield
        finally:
            self.run(block.__exit__, None, None, None)

    def close(self):
        self.run(connections.close_all)
        self.thread.shutdown()


@pytest.fixture(params=["read committed", "repeatable read"])
def level(request):
    return request.param


@pytest.fixture
def caller(level):
    yield (caller := Caller(level))
    caller.close()


@pytest.fixture
def rival(level):
    yield (rival := Caller(level))
    rival.close()


@pytest.fixture(autouse=True)
def _never_wait():
    """A statement of the test's own that meets a lock fails, as in a dispatcher."""
    if connection.vendor != "sqlite":
        setting = {"mysql": "SESSION innodb_lock_wait_timeout = 2", "postgresql": "lock_timeout = '2s'"}
        Store(connection).run(f"SET {setting[connection.vendor]}")
    yield
    connection.close()


@on_servers
@pytest.mark.parametrize("commits", [True, False])
@pytest.mark.parametrize("replaces", [True, False])
def test_an_open_call_delays_only_its_own_key(caller, commits, replaces):
    publish(Parcel(1), key="other")
    publish(Parcel(2), replace_key="k")
    with caller.transaction():
        assert caller.run(replace, 3) if replaces else caller.run(cancel)
        publish(Parcel(4), replace_key="other")
        assert deliver(claim()) == [1, 4]
        assert claim() is None
        caller.run(transaction.set_rollback, not commits)
    assert deliver(claim()) == ([3] * replaces if commits else [2])


@on_servers
@pytest.mark.parametrize("settled", [True, False])
def test_a_row_that_was_claimed_after_the_snapshot_is_neither_cancelled_nor_locked(caller, settled):
    message_id = publish(Parcel(1), replace_key="k")
    with caller.transaction():
        running = claim()
        if settled:
            deliver(running)
            rows.all().delete()
        assert (caller.run(cancel), caller.run(outbox.cancel, message_id)) == (False, False)
        publish(Parcel(2))
        caller.run(replace, 3)
        if not settled:
            assert deliver(running) == [1]
        assert deliver(claim()) == [2]
    assert deliver(claim()) == [3]


@pytest.fixture
def start_cancel(caller, monkeypatch):
    """Start the caller's cancel, and return its future once it has read the row and asks for its lock."""
    asking = threading.Event()

    def note_the_lock(execute, sql, *arguments):
        if "FOR UPDATE" in sql:
            asking.set()
        return execute(sql, *arguments)

    def start():
        future = caller.thread.submit(cancel)
        assert asking.wait(60)
        return future

    if connection.vendor == "mysql":
        # However slow this machine is, the cancel must take the lock for a claim's.
        monkeypatch.setattr("dirthara_messaging.store.dialects.mysql._CLAIM_SECONDS", 60)
        monkeypatch.setattr("dirthara_messaging.store.dialects.mysql.sleep", lambda _: asking.set())
    else:
        caller.run(lambda: connection.execute_wrappers.append(note_the_lock))
    return start


@on_servers
def test_a_cancel_that_meets_a_claim_under_way_loses_and_keeps_no_lock(caller, start_cancel, monkeypatch):
    publish(Parcel(1), replace_key="k")
    lease, answers = Claimer._lease, []

    def lease_during_a_cancel(*arguments):
        answers.append(start_cancel())
        return lease(*arguments)

    monkeypatch.setattr(Claimer, "_lease", lease_during_a_cancel)
    with caller.transaction():
        running = claim()
        assert answers[0].result(60) is False
        assert deliver(running) == [1]


@on_servers
@pytest.mark.parametrize("commits", [True, False])
def test_a_cancel_waits_for_an_open_replacement(caller, start_cancel, level, commits):
    publish(Parcel(1), replace_key="k")
    with caller.transaction():
        with transaction.atomic():
            replace(2)
            answer = start_cancel()
            transaction.set_rollback(not commits)
        is_unseen = commits and level == "repeatable read"
        assert answer.result(60) is not is_unseen
    assert deliver(claim()) == [2] * is_unseen


@on_servers
def test_concurrent_publishers_do_not_wait_and_the_last_wins(caller, rival):
    publish(Parcel(1), replace_key="k", delay=600)
    with caller.transaction(), rival.transaction():
        caller.run(replace, 2, delay=600)
        publish(Parcel(0))
        rival.run(replace, 3)
        assert deliver(claim()) == [0]
    assert deliver(claim()) == [3]
    assert not rows.pending().exists()


@on_servers
def test_a_replacement_is_not_stranded_behind_a_row_whose_cancel_rolls_back(caller):
    publish(Parcel(1), replace_key="k", delay=600)
    with caller.transaction():
        assert caller.run(cancel)
        publish(Parcel(2), replace_key="k")
        publish(Parcel(3))
        assert deliver(claim(1)) == [3]
        assert claim() is None
        caller.run(transaction.set_rollback, True)
    assert deliver(claim()) == [2]


@on_servers
def test_a_change_that_commits_after_the_newer_one_has_begun_is_still_handled():
    with open_publisher(Parcel(1), replace_key="k"):
        publish(Parcel(2), replace_key="k")
        running = claim()
    assert claim() is None
    assert deliver(running) + deliver(claim()) == [2, 1]


@on_servers
@pytest.mark.parametrize("commits", [True, False])
@pytest.mark.parametrize("is_held", [True, False])
def test_an_open_cancel_in_a_key_stalls_no_claim_or_settling(caller, commits, is_held):
    if is_held:
        publish(Parcel(0), key="k")
        running = claim()
    message_id = publish(Parcel(1), key="k")
    publish(Parcel(2), key="k")
    assert not is_held or claim() is None
    with caller.transaction():
        assert caller.run(outbox.cancel, message_id)
        if is_held:
            deliver(running)
        publish(Parcel(3), key="k")
        publish(Parcel(4), key="other")
        assert deliver(claim()) == [4]
        assert not StrandedRows(["remote"], Store(connection).lend).wake()
        caller.run(transaction.set_rollback, not commits)
    if is_held and not commits:
        assert StrandedRows(["remote"], Store(connection).lend).wake()
    assert deliver(claim()) == ([2, 3] if commits else [1, 2, 3])


def patiently(step, *arguments):
    """As a dispatcher does, when a busy machine makes a lock wait run out."""
    return rerun_on_conflict(connection, lambda: step(*arguments), seconds=60)


def beside_claims(caller, work, fails=lambda taken: False):
    """Claim and settle until the work is done and nothing is due. Return its result, and what was delivered."""
    future, handled = caller.thread.submit(work), []
    while True:
        was_done = future.done()
        if (taken := patiently(claim, 3)) is None and was_done:
            return future.result(), handled
        if taken and fails(taken):
            patiently(fail, taken, 0)
        else:
            handled += patiently(deliver, taken)


@on_servers
def test_each_message_is_either_cancelled_or_handled(caller):
    def work():
        cancelled = []
        for number in range(60):
            with caller.atomic():
                options = ({"replace_key": number}, {"key": "k"}, {})[number % 3]
                message_id = outbox.publish(Parcel(number), **options)
            with caller.atomic():
                if outbox.cancel(message_id) if number % 6 else outbox.cancel(Parcel, replace_key=number):
                    cancelled.append(number)
        return cancelled

    cancelled, handled = beside_claims(caller, work)
    assert sorted(cancelled + handled) == list(range(60))


@on_servers
def test_the_last_replacement_is_handled_and_arrives_last(caller):
    def work():
        for number in range(60):
            with caller.atomic():
                replace(number)

    _, handled = beside_claims(caller, work, lambda taken: taken.envelopes[0].attempt == 1 and taken.ids[0] % 2)
    assert handled == sorted(set(handled))
    assert handled[-1] == 59
    assert rows.count() == rows.delivered().count()


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize("call", [cancel, lambda: replace(1), lambda: outbox.cancel("0" * 32)])
def test_on_sqlite_the_write_lock_comes_before_any_read(call):
    with transaction.atomic(), CaptureQueriesContext(connection) as queries:
        call()
    assert queries[0]["sql"].startswith("UPDATE")
