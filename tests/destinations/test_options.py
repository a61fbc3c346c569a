"""atomic=False, retry_schedule and Snooze, through the real dispatcher in this process."""

import logging
from contextlib import suppress
from datetime import timedelta

import pytest
from django.db import Error, IntegrityError, close_old_connections, connection, transaction
from django.utils import timezone

from dirthara_messaging import Snooze, message_handler, signals
from dirthara_messaging.dispatcher.settler import Settler
from dirthara_messaging.dispatcher.worker import Worker
from dirthara_messaging.store import Store
from dirthara_messaging.store.repair import pass_time
from dirthara_messaging.store.settle import renew
from dirthara_messaging.transports import Transport
from tests.support.outbox import commit, effects, rows
from tests.support.waiting import wait_until
from tests.testapp.messages import Job
from tests.testapp.models import Effect

from .samples import Note, Task, elsewhere, end_own_session, outcomes, write

DELIVERED = ("delivered", 1)


@pytest.fixture
def run_in_autocommit(dispatch):
    """Call the function for the second of three messages, between atomic jobs. Each handler writes first."""

    def run(function):
        @message_handler(atomic=False)
        def handle(task: Task):
            write(task)
            if task.number == 2:
                function()

        commit([Job(0), Task(1), Task(2), Task(3), Job(4)])
        dispatch()
        return rows.order_by("id")[2]

    return run


def test_without_a_transaction_others_see_the_writes_and_can_write_too(run_in_autocommit):
    def write_elsewhere():
        with transaction.atomic():
            assert len(rows.select_for_update()) == 5
            write(Task(sum(effects())))

    run_in_autocommit(lambda: elsewhere(write_elsewhere))
    assert (outcomes(), effects()) == ([DELIVERED] * 5, [0, 1, 2, 3, 3, 4])


def test_the_lease_is_renewed_while_it_runs(dispatch, configure):
    @message_handler(atomic=False)
    def handle(task: Task):
        first = rows.get().lease_until
        wait_until(lambda: rows.get().lease_until > first)

    configure(LEASE_SECONDS=3)
    commit([Task(1)])
    dispatch()
    assert outcomes() == [DELIVERED]


def test_a_failure_keeps_what_was_written_and_harms_no_other_row(run_in_autocommit):
    row = run_in_autocommit(lambda: Effect.objects.create(pk=Effect.objects.first().pk, number=-1))
    assert (row.state, effects(), rows.delivered().count()) == ("failed", [0, 1, 2, 3, 4], 4)
    assert IntegrityError.__name__ in row.last_error


def enter_atomic():
    transaction.atomic().__enter__()
    transaction.atomic().__enter__()


def begin_raw():
    with connection.cursor() as cursor:
        cursor.execute("BEGIN")


@pytest.mark.parametrize("begin", [enter_atomic, lambda: transaction.set_autocommit(False), begin_raw])
@pytest.mark.parametrize("raises", [False, True])
def test_a_transaction_that_it_leaves_open_is_rolled_back_and_fails_it(run_in_autocommit, begin, raises):
    def leave_open():
        begin()
        Effect.objects.create(number=-1)
        if raises:
            raise ValueError("its own error")

    row = run_in_autocommit(leave_open)
    assert (row.state, effects(), rows.delivered().count()) == ("failed", [0, 1, 2, 3, 4], 4)
    assert ("its own error" if raises else "left a transaction open") in row.last_error


def commit_raw():
    begin_raw()
    with connection.cursor() as cursor:
        cursor.execute("COMMIT")


@pytest.mark.parametrize("habit", [commit_raw, close_old_connections, lambda: connection.close(), lambda: commit([])])
def test_it_may_manage_transactions_and_close_its_connection(run_in_autocommit, habit):
    run_in_autocommit(habit)
    assert (outcomes(), effects()) == ([DELIVERED] * 5, [0, 1, 2, 3, 4])


@pytest.mark.only_on("postgresql", "mysql")
def test_a_lost_connection_costs_no_attempt(run_in_autocommit):
    habits = [end_own_session]
    run_in_autocommit(lambda: habits and habits.pop()())
    assert (outcomes(), effects()) == ([DELIVERED] * 5, [0, 1, 2, 2, 3, 4])


@pytest.mark.only_on("postgresql", "mysql")
def test_a_session_that_ended_unnoticed_is_not_given_to_the_next_batch(dispatch, configure):
    calls = []

    @message_handler(atomic=False)
    def handle(task: Task):
        calls.append(task.number)
        write(task)
        if task.number == 1:
            with suppress(Error):
                end_own_session()

    configure(BATCH_SIZE=1)
    commit([Task(1), Task(2)])
    dispatch()
    assert (calls, effects()) == ([1, 2], [1, 2])


def test_a_lease_can_be_renewed_while_the_last_row_of_its_batch_is_settled(dispatch, monkeypatch):
    renewed, settle_finished = [], Worker._settle_finished

    def settle_and_renew(worker, batch):
        settle_finished(worker, batch)
        renewed.append((batch.own_claim.ids, renew(Store.using("default"), batch.own_claim, 30)))

    monkeypatch.setattr(Worker, "_settle_finished", settle_and_renew)
    commit([Job(1, "fail")])
    dispatch()
    assert renewed == [([], True)]


@pytest.mark.only_on("postgresql", "mysql")
def test_whole_batches_are_settled_in_the_background_and_keep_each_key_in_order(dispatch, configure, monkeypatch):
    seen, in_background, settle = [], [], Settler._settle_in_background
    monkeypatch.setattr(Settler, "_settle_in_background", lambda *both: in_background.append(settle(*both)))

    @message_handler(atomic=False)
    def handle(task: Task):
        seen.append(task.number)

    configure(BATCH_SIZE=60)
    commit(map(Task, range(300)), key="k")
    dispatch()
    assert (seen, outcomes(), bool(in_background)) == (list(range(300)), [DELIVERED] * 300, True)


def test_a_handlers_schedule_replaces_the_destinations_and_tells_the_last_attempt(dispatch, configure):
    seen = []

    def fail(message, envelope):
        seen.append((message.number, envelope.attempt, envelope.is_last_attempt))
        raise ValueError

    @message_handler(retry_schedule=[0, timedelta(0)])
    def longer(task: Task, envelope):
        fail(task, envelope)

    @message_handler
    def default(note: Note, envelope):
        fail(note, envelope)

    configure(RETRY_SCHEDULE=[0])
    commit([Task(1), Note(2)])
    dispatch()
    assert sorted(seen) == [(1, 1, False), (1, 2, False), (1, 3, True), (2, 1, False), (2, 2, True)]
    assert outcomes() == [("failed", 3), ("failed", 2)]


@pytest.mark.parametrize("atomic", [True, False])
def test_a_snooze_spends_nothing_says_nothing_and_keeps_its_keys_order(dispatch, caplog, atomic):
    attempts, signalled = [], []

    def receiver(**arguments):
        signalled.append(arguments)

    @message_handler(atomic=atomic)
    def handle(task: Task, envelope):
        attempts.append(envelope.attempt)
        if len(attempts) < 3:
            raise Snooze(timedelta(hours=1))
        write(task)

    for signal in (signals.message_retried, signals.message_failed):
        signal.connect(receiver)
    commit([Task(1), Job(2)], key="k")
    commit([Job(3)])
    dispatch()
    row = rows.order_by("id").first()
    assert (row.state, row.attempts, row.claims, row.last_error, effects()) == ("pending", 0, 0, "", [3])
    assert row.due_at > timezone.now() + timedelta(minutes=50)
    for _ in range(2):
        pass_time(Store.using("default"), 3600)
        dispatch()
    assert (attempts, effects(), signalled) == ([1, 1, 1], [3, 1, 2], [])
    assert [each for each in caplog.records if each.levelno > logging.INFO] == []


def test_a_transport_can_snooze_and_is_told_the_last_attempt(dispatch, configure):
    seen = []

    class Busy(Transport):
        def send(self, envelope):
            seen.append(envelope.is_last_attempt)
            raise Snooze(3600)

    configure(ROUTES={Task: "busy"}, DESTINATIONS={"busy": {"TRANSPORT": Busy}})
    commit([Task(1)])
    dispatch()
    assert (seen, outcomes()) == ([True], [("pending", 0)])
