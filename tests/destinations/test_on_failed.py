"""on_failed, through the real dispatcher in this process."""

import pytest
from django.db import OperationalError, connection

from dirthara_messaging import Snooze, message_handler
from dirthara_messaging.cqrs import projection_handler
from dirthara_messaging.envelope import on_failed_id
from dirthara_messaging.exceptions import PermanentFailure
from dirthara_messaging.schema import Phase
from dirthara_messaging.store import Store, settle
from dirthara_messaging.store.repair import pass_time
from dirthara_messaging.testing.factories import OutboxMessageFactory
from tests.support.outbox import commit, effects, rows
from tests.testapp.messages import Job

from .samples import Note, Task, outcomes, write


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def refund(refunds):
    def refund(message, envelope, error):
        assert connection.in_atomic_block
        write(Task(-message.number))
        refunds.append((message, envelope, error))

    return refund


def decline(task: Task):
    write(task)
    raise ValueError(f"declined {task.number}")


@pytest.mark.parametrize("atomic", [True, False])
def test_it_runs_once_after_the_last_attempt_with_the_failed_rows_envelope(dispatch, refund, refunds, atomic):
    seen = []

    @message_handler(atomic=atomic, retry_schedule=[0], on_failed=refund)
    def charge(task: Task, envelope):
        seen.append(envelope)
        raise ValueError(f"attempt {envelope.attempt}")

    commit([Task(7)], key="k", headers={"causation_id": "earlier", "language": "fr"})
    dispatch()
    dispatch()

    failed, copy = rows.order_by("id")
    ((message, envelope, error),) = refunds
    assert (outcomes(), effects(), failed.compensations) == ([("failed", 2), ("delivered", 1)], [-7], 1)
    assert (message, error) == (Task(7), failed.last_error)
    assert error.startswith("ValueError: attempt 2")
    for field in ("id", "name", "key", "headers", "payload", "created_at", "destination"):
        assert getattr(envelope, field) == getattr(seen[0], field)
    assert str(copy.message_id) == on_failed_id(failed.id, str(failed.message_id), 1)
    assert (copy.key, copy.lane, copy.correlation_id) == ("k", failed.lane, str(failed.message_id))


def test_it_passes_the_rows_that_wait_behind_the_failed_one(dispatch, refund):
    message_handler(decline, on_failed=refund)
    commit([Task(1), Job(2)], key="k")
    dispatch()
    assert (outcomes(), effects()) == ([("failed", 1), ("pending", 0), ("delivered", 1)], [-1])


def test_it_runs_for_a_permanent_failure_and_not_for_a_retry_or_a_snooze(dispatch, refund):
    @message_handler(retry_schedule=[3600], on_failed=refund)
    def charge(task: Task):
        raise [ValueError(), Snooze(3600), PermanentFailure()][task.number]

    commit(map(Task, range(3)))
    dispatch()
    assert (effects(), rows.count()) == ([-2], 4)


def test_it_runs_for_a_row_that_killed_its_dispatchers(dispatch, refund, refunds):
    message_handler(decline, on_failed=refund)
    OutboxMessageFactory(message=Task(1), claims=settle.RAN_ALONE + 5)
    dispatch()
    assert (effects(), "MessageAbandoned" in refunds[0][2]) == ([-1], True)


def test_its_own_retries_keep_the_error_and_its_failure_starts_no_other(dispatch, configure):
    calls = []

    async def refund(message, envelope, error):
        calls.append((envelope.attempt, envelope.is_last_attempt, error.partition("\n")[0]))
        raise RuntimeError("the bank is closed")

    message_handler(decline, retry_schedule=[], on_failed=refund)
    configure(RETRY_SCHEDULE=[3600])
    commit([Task(1)])
    dispatch()
    pass_time(Store.using("default"), 3600)
    dispatch()
    assert calls == [(1, False, "ValueError: declined 1"), (2, True, "ValueError: declined 1")]
    assert outcomes() == [("failed", 1), ("failed", 2)]


def test_each_failure_of_a_retried_row_runs_it_again(dispatch, refund):
    message_handler(decline, on_failed=refund)
    commit([Task(1)])
    dispatch()
    rows.failed().update(phase=Phase.READY, attempts=0)
    dispatch()
    assert (effects(), rows.failed().get().compensations) == ([-1, -1], 2)


def test_a_settling_that_breaks_off_and_is_repeated_writes_one_copy(dispatch, refund, monkeypatch):
    write_copies, breaks = settle.write_copies, [OperationalError("the server went away")] * 2

    def write_and_break(*arguments):
        write_copies(*arguments)
        if breaks:
            raise breaks.pop()

    monkeypatch.setattr(settle, "write_copies", write_and_break)
    message_handler(decline, on_failed=refund)
    commit([Task(1)])
    dispatch()
    assert (breaks, effects(), rows.failed().get().compensations) == ([], [-1], 1)


def test_a_row_that_another_dispatcher_took_over_gets_no_copy(dispatch, refund):
    @message_handler(atomic=False, on_failed=refund)
    def charge(task: Task):
        rows.update(lease_token=1)
        raise PermanentFailure

    commit([Task(1)])
    dispatch()
    assert outcomes() == [("processing", 0)]


def test_a_batch_handlers_gets_each_bad_message_by_itself(dispatch, refund):
    @message_handler(on_failed=refund)
    def charge(messages: list[Task | Note]):
        write(*messages)
        if any(isinstance(each, Note) for each in messages):
            raise ValueError

    commit([Task(1), Note(2), Task(3), Note(4)])
    dispatch()
    assert sorted(effects()) == [-4, -2, 1, 3]


def test_an_old_name_and_version_reach_it_as_todays_class_and_tenant(dispatch, configure, refund, refunds):
    message_handler(decline, on_failed=refund)
    route = {"TO": "local", "VERSION": 2, "ALIASES": ["old.Task"], "UPCAST": lambda _, data: {"number": data["n"]}}
    configure(ROUTES={Task: route})
    OutboxMessageFactory(name="old.Task", payload='{"n": 5}', tenant="acme")
    dispatch()
    assert (effects(), refunds[0][1].tenant, rows.delivered().get().name) == ([-5], "acme", "old.Task (on_failed)")


def test_a_projection_can_have_one(dispatch, configure, refund):
    configure(ROUTES={})
    projection_handler("totals", on_failed=refund)(decline)
    OutboxMessageFactory(name="tests.Task", payload='{"number": 3}', destination="projection:totals")
    dispatch()
    assert effects() == [-3]
