"""A handler or command that has lost, broken or ended its transaction never passes for a success."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Annotated

import pytest
from channels.db import database_sync_to_async
from django.core.management import call_command
from django.db import DatabaseError, close_old_connections, connection, connections, transaction
from django.db.transaction import TransactionManagementError

from dirthara_messaging import message_handler, publish
from dirthara_messaging.cqrs import IdempotencyKey, command_bus, command_handler
from dirthara_messaging.testing import drain_outbox
from tests.cqrs.support import redis_caches
from tests.support.outbox import commit, effects, rows
from tests.testapp.messages import Parcel
from tests.testapp.models import Effect

pytestmark = pytest.mark.django_db(transaction=True)

DEBIT, CREDIT = 1, 2


@dataclass
class Task:
    pass


@dataclass
class Transfer:
    request_id: Annotated[str, IdempotencyKey]


@pytest.fixture(autouse=True)
def _set_up(configure):
    configure(ROUTES={Task: "local", Parcel: "remote"}, RETRY_SCHEDULE=[600])


def run_sql(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)


@contextmanager
def rival():
    """Another session, with an open transaction that is rolled back in the end."""
    with ThreadPoolExecutor(1) as elsewhere:
        elsewhere.submit(transaction.set_autocommit, False).result()
        try:
            yield elsewhere
        finally:
            elsewhere.submit(transaction.rollback).result()
            elsewhere.submit(connections.close_all).result()


def lock(number, **options):
    return list(Effect.objects.select_for_update(**options).filter(pk=10**6 + number))


def catch_a_deadlock():
    with rival() as elsewhere:
        # InnoDB rolls back the transaction that has written less.
        elsewhere.submit(Effect.objects.bulk_create, [Effect(number=-1) for _ in range(50)]).result()
        elsewhere.submit(run_sql, "UPDATE testapp_effect SET number = -2 WHERE id = 1000001").result()
        lock(2)
        elsewhere.submit(run_sql, "UPDATE testapp_effect SET number = -2 WHERE id = 1000002")
        with pytest.raises(DatabaseError, match="Deadlock"):
            lock(1)


def catch_a_refused_lock():
    with rival() as elsewhere:
        elsewhere.submit(run_sql, "UPDATE testapp_effect SET number = -2 WHERE id = 1000001").result()
        with pytest.raises(DatabaseError, match="lock"):
            lock(1, nowait=True)


def catch_a_failed_read():
    with pytest.raises(DatabaseError):
        run_sql("SELECT 1 / 0")


def catch_a_conflict_that_rolls_back():
    with pytest.raises(DatabaseError):
        run_sql("INSERT OR ROLLBACK INTO testapp_effect (id, number) VALUES (1000001, 0)")


BREAKING = [
    pytest.param(catch_a_deadlock, marks=pytest.mark.only_on("mysql")),
    pytest.param(catch_a_refused_lock, marks=pytest.mark.only_on("postgresql")),
    pytest.param(catch_a_failed_read, marks=pytest.mark.only_on("postgresql")),
    pytest.param(catch_a_conflict_that_rolls_back, marks=pytest.mark.only_on("sqlite")),
]


@pytest.fixture
def transfer():
    """Returns a body for a handler, which does its mischief between two writes."""
    Effect.objects.bulk_create(Effect(pk=10**6 + number, number=0) for number in (1, 2))
    hooks = []

    def run(mischief):
        transaction.on_commit(lambda: hooks.append("committed"))
        Effect.objects.create(number=DEBIT)
        publish(Parcel(1))
        mischief()
        with suppress(DatabaseError):
            run_sql(f"INSERT INTO testapp_effect (number) VALUES ({CREDIT})")

    run.hooks = hooks
    return run


def written():
    return [number for number in effects() if number]


def handle_with(body):
    @message_handler
    def handle(task: Task):
        body()

    commit([Task()])
    call_command("outbox_dispatch", once=True, verbosity=0)
    return rows.get(destination="local")


@pytest.mark.parametrize("mischief", BREAKING)
def test_a_handler_that_catches_the_end_of_its_transaction_has_failed_and_written_nothing(transfer, mischief):
    row = handle_with(lambda: transfer(mischief))
    assert (row.state, row.attempts, written(), transfer.hooks, rows.count()) == ("pending", 1, [], [], 1)
    assert "broken transaction" in row.last_error


@pytest.mark.parametrize("store", ["database", "memory", pytest.param("cache", marks=pytest.mark.service("redis"))])
@pytest.mark.parametrize("mischief", BREAKING)
def test_such_a_command_raises_runs_no_hook_and_frees_its_key(transfer, configure, settings, mischief, store):
    settings.CACHES = redis_caches()
    configure(IDEMPOTENCY={"STORE": store})
    steps = [mischief, lambda: None]

    @command_handler
    def handle(command: Transfer) -> str:
        transfer(steps.pop(0))
        return "done"

    key = f"{store} {mischief.__name__}"
    with pytest.raises(TransactionManagementError, match="broken transaction"):
        command_bus.dispatch(Transfer(key))
    assert (written(), transfer.hooks, rows.count()) == ([], [], 0)

    assert [command_bus.dispatch(Transfer(key)) for _ in range(2)] == ["done", "done"]
    assert (written(), transfer.hooks, rows.count()) == ([DEBIT, CREDIT], ["committed"], 1)


@pytest.mark.parametrize(
    "statement",
    [
        "COMMIT",
        "ROLLBACK",
        pytest.param("DROP TABLE IF EXISTS no_such_table", marks=pytest.mark.only_on("mysql")),
    ],
)
def test_a_handler_that_ends_its_transaction_fails_at_once_as_a_retry_could_repeat_writes(transfer, statement):
    row = handle_with(lambda: transfer(lambda: run_sql(statement)))
    assert (row.state, row.attempts, transfer.hooks) == ("failed", 1, [])
    assert "ended the transaction that it runs in" in row.last_error
    assert written() == ([] if statement == "ROLLBACK" else [DEBIT])


def catch_an_error_in_a_savepoint():
    with pytest.raises(DatabaseError), transaction.atomic():
        Effect.objects.create(pk=10**6 + 1, number=0)


def close_the_connection():
    connection.close()


def reconnect():
    connection.close()
    connection.connect()


def close_all_connections():
    connections.close_all()


HARMLESS = [
    catch_an_error_in_a_savepoint,
    close_old_connections,
    close_the_connection,
    reconnect,
    close_all_connections,
]


@pytest.mark.parametrize("step", HARMLESS)
def test_a_handler_goes_on_in_its_transaction_after(transfer, step):
    row = handle_with(lambda: transfer(step))
    assert (row.state, row.attempts, written(), transfer.hooks) == ("delivered", 1, [DEBIT, CREDIT], ["committed"])


@pytest.mark.parametrize("step", HARMLESS)
def test_a_command_goes_on_in_its_transaction_after(transfer, step):
    @command_handler
    def handle(command: Transfer) -> None:
        transfer(step)

    command_bus.dispatch(Transfer("a"))
    assert (written(), transfer.hooks) == ([DEBIT, CREDIT], ["committed"])
    connection.close()
    assert connection.connection is None


@pytest.mark.parametrize("deliver", [drain_outbox, lambda: call_command("outbox_dispatch", once=True, verbosity=0)])
def test_an_async_handler_may_use_channels_database_sync_to_async(deliver):
    @message_handler
    async def handle(task: Task):
        for number in (DEBIT, CREDIT):
            await database_sync_to_async(Effect.objects.create)(number=number)

    commit([Task()])
    deliver()
    assert (rows.delivered().get().attempts, effects()) == (1, [DEBIT, CREDIT])
