"""What ordinary handlers do: share a client, outlast a server's timeout, raise in a hook, hold memory, take time."""

import asyncio
import gc
import logging
import threading
import time
import weakref
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from asgiref.sync import async_to_sync
from django.core.management import call_command
from django.db import OperationalError, connection, connections, transaction

from dirthara_messaging import message_handler, operations, signals
from dirthara_messaging.models import OutboxDestination
from dirthara_messaging.registry.event_loop import finish
from dirthara_messaging.store import Store
from dirthara_messaging.testing import drain_outbox
from tests.support.databases import default_database, isolation
from tests.support.outbox import commit, effects, rows
from tests.testapp.messages import Job, Parcel
from tests.testapp.models import Effect

pytestmark = pytest.mark.django_db(transaction=True)


@dataclass
class Task:
    number: int = 0


@pytest.fixture(autouse=True)
def _route_tasks(configure):
    configure(ROUTES={Job: "local", Task: "local", Parcel: "remote"}, RETRY_SCHEDULE=[])


def dispatch():
    call_command("outbox_dispatch", once=True, verbosity=0)


class Answering(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.send_response(204)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def client():
    with ThreadingHTTPServer(("127.0.0.1", 0), Answering) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        client = httpx.AsyncClient(base_url=f"http://127.0.0.1:{server.server_port}", trust_env=False)
        yield client
        finish(client.aclose())
        server.shutdown()


@pytest.mark.parametrize("concurrency", [1, 4])
@pytest.mark.parametrize("is_async", [True, False])
def test_handlers_share_an_async_client(configure, client, concurrency, is_async):
    configure(CONCURRENCY=concurrency)

    async def call(task: Task):
        (await client.get("/")).raise_for_status()
        await Effect.objects.acreate(number=task.number)

    def call_from_sync_code(task: Task):
        async_to_sync(call)(task)

    message_handler(call if is_async else call_from_sync_code)
    for start in (0, 12):
        commit(map(Task, range(start, start + 12)))
        dispatch()
    assert (rows.delivered().count(), sorted(effects())) == (24, list(range(24)))


@pytest.mark.filterwarnings("ignore")
def test_a_task_that_stops_the_loop_strands_no_handler():
    @message_handler
    async def handle(task: Task):
        asyncio.get_running_loop().stop()
        await asyncio.sleep(0.01)
        if task.number == 1:
            raise SystemExit

    commit(map(Task, range(3)))
    dispatch()
    assert (rows.delivered().count(), rows.failed().count()) == (2, 1)


def outlast_a_second(options):
    """Run a handler that sends a mail after a pause, between two others. Returns the mails."""
    mails = []

    @message_handler
    def handle(task: Task):
        Effect.objects.create(number=-1)
        time.sleep(2.2)
        mails.append(task)

    commit([Job(0), Job(1), Task(), Job(2)])
    with default_database(OPTIONS=options):
        dispatch()
    return mails


@pytest.mark.only_on("postgresql", "mysql")
def test_a_handler_that_outlasts_a_servers_timeout_runs_once_and_an_error_names_the_timeout():
    if connection.vendor == "postgresql":
        name, options = "idle_in_transaction_session_timeout", {"options": "-c idle_in_transaction_session_timeout=1s"}
    elif connection.mysql_is_mariadb:
        name, options = "idle_transaction_timeout", {"init_command": "SET idle_transaction_timeout = 1"}
    else:
        # MySQL has only this one, and the dispatcher raises it for its own sessions.
        assert len(outlast_a_second({"init_command": "SET wait_timeout = 1"})) == 1
        assert effects() == [0, 1, -1, 2]
        return

    assert len(outlast_a_second(options)) == 1

    row = rows.failed().get()
    assert (row.attempts, effects()) == (1, [0, 1, 2])
    assert f"outlasted the database's {name}" in row.last_error.partition("\n")[0]


@pytest.mark.only_on("postgresql", "mysql")
@pytest.mark.parametrize(("losses", "state"), [(1, "delivered"), (9, "failed")])
def test_a_lost_connection_is_excused_once_and_is_never_called_a_crash(losses, state):
    runs = []

    @message_handler
    def handle(task: Task):
        runs.append(task)
        Effect.objects.create(number=len(runs))
        if len(runs) <= losses:
            is_mysql = connection.vendor == "mysql"
            Store(connection).run(
                "KILL CONNECTION_ID()" if is_mysql else "SELECT pg_terminate_backend(pg_backend_pid())"
            )

    commit([Task()])
    dispatch()

    row = rows.get()
    assert (row.state, row.attempts, len(runs), effects()) == (state, 1, 2, [2] if state == "delivered" else [])
    assert row.last_error.startswith("dirthara_messaging.exceptions.ConnectionLost: The database connection ended")


def lock_conflict():
    if connection.vendor == "postgresql":
        Store(connection).run("DO $$ BEGIN RAISE 'busy' USING ERRCODE = '40P01'; END $$")
    raise OperationalError(1213, "database is locked")


def close_and_raise():
    connection.close()
    raise SystemExit


@pytest.mark.parametrize("hook", [lock_conflict, close_and_raise])
def test_a_hook_that_raises_costs_no_rerun_and_holds_up_no_key(caplog, hook):
    runs, signalled = [], []

    @message_handler
    def handle(task: Task):
        runs.append(task.number)
        if task.number == 2:
            transaction.on_commit(hook)

    def note(envelope, **_):
        signalled.append(envelope.id)

    signals.message_delivered.connect(note)
    commit(map(Task, range(6)), key="k")
    dispatch()

    assert runs == list(range(6))
    assert signalled == [str(row.message_id) for row in rows.delivered().filter(attempts=1).order_by("id")]
    assert len(signalled) == 6
    (logged,) = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert (logged.levelname, "the handler had committed" in logged.getMessage()) == ("ERROR", True)


@pytest.mark.parametrize("change", [lambda: rows.all().delete(), lambda: operations.replay(rows.all())])
def test_a_handler_that_changes_its_own_row_fails_and_does_not_run_without_end(change):
    runs = []

    @message_handler
    def handle(task: Task):
        runs.append(task)
        assert len(runs) == 1
        change()

    commit([Job(1), Task()], key="k")
    dispatch()

    assert (len(runs), effects(), rows.delivered().count()) == (1, [1], 1)
    assert "its own outbox row" in rows.failed().get().last_error


class Heavy:
    pass


@pytest.mark.parametrize("is_async", [False, True])
def test_a_failed_handlers_variables_are_freed_before_the_next_runs(monkeypatch, is_async):
    alive, most = weakref.WeakSet(), []
    # pytest would keep each record, and so its frames.
    monkeypatch.setattr(logging.getLogger("dirthara_messaging"), "disabled", True)

    def fail(task: Task):
        alive.add(heavy := Heavy())
        most.append(len(alive))
        try:
            raise KeyError(heavy)
        except KeyError as error:
            raise RuntimeError from error

    async def fail_async(task: Task):
        fail(task)

    message_handler(fail_async if is_async else fail)
    commit(map(Task, range(40)))
    gc.disable()
    try:
        dispatch()
    finally:
        gc.enable()
    assert (rows.failed().count(), max(most) <= 2) == (40, True)


@pytest.mark.only_on("postgresql", "mysql")
def test_an_error_that_the_connection_cannot_encode_is_recorded():
    @message_handler
    def handle(task: Task):
        raise RuntimeError("on \N{FIRE}")

    commit([Task(), Job(1)])
    options = {"charset": "utf8"} if connection.vendor == "mysql" else {}
    with default_database(OPTIONS=options):
        if connection.vendor == "postgresql":
            Store(connection).run("SET client_encoding = 'LATIN1'")
        with pytest.raises(RuntimeError):
            drain_outbox()
        Store(connections["default"]).record_outage("remote", "down \N{FIRE}")

    assert rows.failed().get().last_error.partition("\n")[0] in (
        r"RuntimeError: on \U0001f525",
        "RuntimeError: on \N{FIRE}",
    )
    assert OutboxDestination.objects.get(name="remote").last_error.startswith("down ")


@pytest.mark.only_on("postgresql", "mysql")
@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_handlers_that_share_no_data_do_not_conflict_over_their_acknowledgements(configure, level):
    configure(CONCURRENCY=4)
    runs, together = [], threading.Barrier(4, timeout=10)

    @message_handler
    def handle(task: Task):
        runs.append(task.number)
        if runs.count(task.number) == 1:
            together.wait()

    commit(map(Task, range(4)))
    with default_database(OPTIONS=isolation(level)):
        dispatch()
    assert (sorted(runs), rows.delivered().count()) == ([0, 1, 2, 3], 4)
