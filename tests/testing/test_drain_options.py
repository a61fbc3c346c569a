"""drain_outbox with each option of a handler, in a test's own transaction."""

from contextlib import suppress

import pytest
from django.db import IntegrityError, transaction

from dirthara_messaging import Snooze, message_handler, publish
from dirthara_messaging.exceptions import DispatchError, TransactionRequired
from tests.destinations.samples import Task, numbers, outcomes, write
from tests.support.outbox import commit, effects
from tests.testapp.messages import Job
from tests.testapp.models import Effect


@pytest.fixture(autouse=True)
def _route_tasks(configure):
    configure(ROUTES={Job: "local", Task: "local"}, RETRY_SCHEDULE=[])


def test_on_failed_has_run_when_the_last_error_is_raised(drain_outbox):
    def refund(task, envelope, error):
        write(task)
        publish(Job(2))

    @message_handler(retry_schedule=[60], on_failed=refund)
    def charge(task: Task):
        raise ValueError("declined")

    commit([Task(1)], key="k")
    for advance, expected in ((0, []), (60, [1])):
        with pytest.raises(ValueError, match="declined"):
            drain_outbox(advance)
        assert effects() == expected
    drain_outbox()
    assert effects() == [1, 2]


def test_lists_have_the_handlers_size_and_the_bad_messages_error_is_raised(drain_outbox):
    lists = []

    @message_handler(batch_size=2)
    def index(tasks: list[Task]):
        lists.append(numbers(tasks))
        if Task(2) in tasks:
            raise ValueError(len(tasks))

    commit(map(Task, range(5)))
    with pytest.raises(ValueError, match="1"):
        drain_outbox()
    assert lists == [[0, 1], [2, 3], [2], [3], [4]]


def test_a_snooze_is_not_raised_and_ends_when_its_time_has_passed(drain_outbox):
    waits = [Snooze(60)]

    @message_handler
    def handle(task: Task):
        write(task)
        if waits:
            raise waits.pop()

    commit([Task(1)])
    drain_outbox()
    assert (outcomes(), effects()) == ([("pending", 0)], [])
    drain_outbox(advance=60)
    assert (outcomes(), effects()) == ([("delivered", 1)], [1])


def test_a_snooze_without_end_is_an_error(drain_outbox, monkeypatch):
    @message_handler
    def handle(task: Task):
        raise Snooze(0)

    monkeypatch.setattr("dirthara_messaging.testing.drain.MAX_ROUNDS", 3)
    commit([Task(1)])
    with pytest.raises(DispatchError, match="Snooze"):
        drain_outbox()


def break_unique():
    Effect.objects.create(pk=Effect.objects.first().pk, number=-1)


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda: publish(Job(9)), TransactionRequired),
        (break_unique, IntegrityError),
        (lambda: transaction.atomic().__enter__(), transaction.TransactionManagementError),
    ],
)
def test_without_a_transaction_a_mistake_fails_as_in_production_and_spares_the_test(drain_outbox, mistake, error):
    @message_handler(atomic=False)
    def handle(task: Task):
        mistake()

    commit([Job(0), Task(1), Job(2)])
    with pytest.raises(error):
        drain_outbox()
    assert (effects(), outcomes()[1]) == ([0, 2], ("failed", 1))


def test_without_a_transaction_a_caught_database_error_spares_the_test(drain_outbox):
    @message_handler(atomic=False)
    def handle(task: Task):
        with suppress(IntegrityError):
            break_unique()

    commit([Job(0), Task(1), Job(2)])
    drain_outbox()
    assert (effects(), outcomes()) == ([0, 2], [("delivered", 1)] * 3)
