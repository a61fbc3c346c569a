"""What middleware encloses and sees, in the dispatcher and in drain_outbox."""

import logging
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import pytest
from django.db import connection, transaction

from dirthara_messaging import Snooze, message_handler
from dirthara_messaging.testing import drain_outbox
from tests.observability.test_tracing import spans  # noqa: F401
from tests.support.outbox import commit, effects, rows

from .samples import Task, end_own_session, numbers, outcomes, write

DELIVERED = ("delivered", 1)
label = ContextVar("label", default=None)


@pytest.fixture(params=["dispatcher", "drain_outbox"])
def deliver(request, configure):
    if request.param == "dispatcher":
        return request.getfixturevalue("dispatch")
    configure(ROUTES={Task: "local"}, RETRY_SCHEDULE=[])

    def drain():
        for _ in range(5):
            with suppress(ArithmeticError):
                drain_outbox()

    return drain


def both_ways(test):
    """The dispatcher needs real commits, and drain_outbox runs in a test's own transaction."""
    ways = [
        pytest.param("dispatcher", marks=pytest.mark.django_db(transaction=True)),
        pytest.param("drain_outbox", marks=pytest.mark.django_db),
    ]
    return pytest.mark.parametrize("deliver", ways, indirect=True)(test)


@pytest.fixture
def around(configure):
    """Make this generator function the around_handler of the only middleware."""

    def install(function, **hooks):
        hooks = {"around_handler": contextmanager(function)} | hooks
        configure(MIDDLEWARE=[type("Hooks", (), {name: staticmethod(hook) for name, hook in hooks.items()})])

    return install


@both_ways
@pytest.mark.parametrize("atomic", [True, False])
def test_it_encloses_the_transaction_its_hooks_and_the_failure_log(deliver, around, atomic, caplog, monkeypatch):
    steps = []

    def note(step):
        steps.append((step, label.get()))

    def labelled(envelope):
        token = label.set(envelope.key)
        try:
            yield
        except ZeroDivisionError as error:
            note("seen with frames" if error.__traceback__.tb_next.tb_next else "seen")
        finally:
            label.reset(token)

    @message_handler(atomic=atomic)
    def handle(task: Task):
        note(1 // task.number)
        transaction.on_commit(lambda: note("committed"))

    around(labelled, in_transaction=lambda envelope: note("begun"))
    monkeypatch.setattr(caplog.handler, "emit", lambda record: record.levelno == logging.ERROR and note("logged"))
    commit([Task(1)], key="good")
    commit([Task(0)], key="bad")
    deliver()
    good, bad = ["begun", 1, "committed"], ["begun", "logged", "seen with frames"]
    assert steps == [(step, "good") for step in good[not atomic :]] + [(step, "bad") for step in bad[not atomic :]]
    assert outcomes() == [DELIVERED, ("failed", 1)]


@both_ways
def test_for_a_list_it_runs_once_and_its_error_finds_the_bad_message(deliver, around):
    seen = []

    def picky(envelope):
        seen.append(envelope.key)
        1 / (envelope.key != "0")
        yield

    @message_handler
    def handle(tasks: list[Task]):
        write(*tasks)

    around(picky)
    for number in range(4):
        commit([Task(number)], key=str(number))
    deliver()
    assert (seen, effects(), outcomes()) == (list("00012"), [1, 2, 3], [("failed", 1), *[DELIVERED] * 3])


@both_ways
def test_its_error_after_the_commit_is_logged_and_repeats_nothing(deliver, around, caplog):
    calls = []

    def fails_late(envelope):
        yield
        raise ZeroDivisionError

    @message_handler
    def handle(tasks: list[Task]):
        calls.append(numbers(tasks))

    around(fails_late)
    commit(map(Task, range(2)))
    deliver()
    assert (calls, outcomes()) == ([[0, 1]], [DELIVERED] * 2)
    assert "ZeroDivisionError; the handler had committed" in caplog.text


@both_ways
def test_its_error_does_not_hide_the_handlers(deliver, around, caplog):
    def fails_too(envelope):
        try:
            yield
        finally:
            raise OverflowError

    @message_handler
    def handle(task: Task):
        raise ZeroDivisionError

    around(fails_too)
    commit([Task(1)])
    deliver()
    assert (outcomes(), rows.get().last_error.partition("\n")[0]) == ([("failed", 1)], "ZeroDivisionError")
    assert "OverflowError; this came from MIDDLEWARE" in caplog.text


@pytest.mark.only_on("postgresql", "mysql")
def test_a_connection_that_it_finds_lost_costs_no_attempt(dispatch, around):
    habits = [end_own_session]

    def querying(envelope):
        habits.pop()() if habits else connection.cursor().execute("SELECT 1")
        yield

    @message_handler
    def handle(task: Task):
        write(task)

    around(querying)
    commit(map(Task, range(3)))
    dispatch()
    assert (outcomes(), effects()) == ([DELIVERED] * 3, [0, 1, 2])


@pytest.mark.only_on("sqlite")
def test_each_call_has_a_span_that_links_its_messages_and_a_snooze_is_no_error(dispatch, spans):  # noqa: F811
    @message_handler
    def handle(tasks: list[Task]):
        raise ValueError if Task(1) in tasks else Snooze(3600)

    commit(map(Task, range(2)))
    dispatch()
    calls = [(len(span.links), span.attributes.get("error.type")) for span in spans.named("process local")]
    assert calls == [(2, "ValueError"), (1, None), (1, "ValueError")]
