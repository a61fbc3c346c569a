"""Handlers that start threads and processes, and the dispatcher's own threads."""

import threading
from contextlib import contextmanager, suppress

import psutil
import pytest
from django.core.management import call_command
from django.db import connection

from dirthara_messaging.dispatcher import Dispatcher, maintenance, worker_group
from dirthara_messaging.dispatcher.runtime import Runtime
from dirthara_messaging.registry import get_catalog
from tests.support.outbox import commit, effects, rows, wait_for_deliveries
from tests.support.sessions import other_sessions
from tests.support.waiting import wait_until
from tests.testapp.messages import Job, Parcel

pytestmark = pytest.mark.django_db(transaction=True)


def test_handlers_that_fork_work_as_in_a_shell_and_keep_their_transaction(configure, spawn):
    configure(RETRY_SCHEDULE=[])
    habits = ["use_a_pool", "terminate_children", "fork_and_exit", "fork_and_return"]
    commit(Job(number, f"habit {habit}") for number, habit in enumerate(habits))
    commit([Job(4, "habit use_a_pool, habit fork_and_return, permanent")])

    dispatcher = spawn("outbox_dispatch", "--once")

    assert dispatcher.wait(60) == 0
    assert "Delivered 4, retried 0, failed 1" in dispatcher.output
    assert "ConnectionLost" not in dispatcher.output
    assert effects() == [0, 1, 2, 3]


@contextmanager
def child_in(path):
    wait_until(path.exists)
    child = psutil.Process(int(path.read_text()))
    try:
        yield child
    finally:
        with suppress(psutil.NoSuchProcess):
            child.kill()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.only_on("postgresql", "mysql")
def test_a_child_does_not_keep_a_dead_dispatchers_sessions_open(spawn, tmp_path):
    before = set(other_sessions())
    commit([Job(1, f"habit leave_a_child {tmp_path}/child, sleep 600")])
    dispatcher = spawn("outbox_dispatch")
    with child_in(tmp_path / "child") as child:
        dispatcher.kill()
        wait_until(lambda: set(other_sessions()) <= before, timeout=10)
        assert not has_ended(child)


def test_a_stop_ends_the_process_whatever_handlers_left_running(spawn, tmp_path):
    left = f"habit leave_a_thread, habit leave_an_executor, habit leave_a_child {tmp_path}/child"
    commit([Job(1, left), Job(2, f"touch {tmp_path}/entered, habit await_a_stuck_thread")])
    dispatcher = spawn("outbox_dispatch", "--grace", 0.2)
    with child_in(tmp_path / "child") as child:
        wait_until((tmp_path / "entered").exists)

        assert dispatcher.stop() == 0

        wait_until(lambda: has_ended(child), timeout=5)
    assert (effects(), rows.pending().get().attempts) == ([1], 0)
    assert "Exiting without waiting longer" in dispatcher.output


@pytest.mark.parametrize("habit", ["await_for_ever", "await_a_stuck_thread"])
def test_async_code_that_outlives_its_timeout_ends_the_process(configure, spawn, habit):
    configure(SEND_TIMEOUT=0.5, RETRY_SCHEDULE=[])
    commit([Job(1, f"habit {habit}")])

    assert spawn("outbox_dispatch", "--grace", 0.2).wait(30) == 1

    assert "SendTimeout" in rows.failed().get().last_error


def test_a_thread_that_ends_within_the_grace_is_waited_for(spawn, tmp_path):
    commit([Job(1, f"habit leave_a_thread 2 {tmp_path}/done")])
    assert spawn("outbox_dispatch", "--once").wait(30) == 0
    assert (tmp_path / "done").exists()


def test_a_run_with_once_starts_threads_only_for_destinations_with_rows(broker, configure, monkeypatch):
    configure(DESTINATIONS={name: broker.destination() for name in ["remote", *(f"idle-{n}" for n in range(200))]})
    names, start = [], Runtime.spawn
    monkeypatch.setattr(Runtime, "spawn", lambda self, name, run: names.append(name) or start(self, name, run))
    commit([Parcel(1), Job(2)])

    call_command("outbox_dispatch", once=True, verbosity=0)

    assert (broker.numbers, effects(), [name for name in names if "idle" in name]) == ([1], [2], [])


@contextmanager
def running_in_this_process():
    dispatcher = Dispatcher(get_catalog())
    running = threading.Thread(target=dispatcher.run)
    running.start()
    try:
        yield
    finally:
        dispatcher.request_stop()
        running.join()


@pytest.mark.slow
@pytest.mark.only_on("postgresql", "mysql")
def test_maintenance_that_outlasts_the_watchdog_interrupts_no_handler(configure, monkeypatch, tmp_path, caplog):
    configure(LEASE_SECONDS=2)
    entered, gate = tmp_path / "entered", tmp_path / "gate"

    def prune_slowly(pruner):
        if entered.exists() and not gate.exists():
            with pruner._borrow() as store:
                store.run("SELECT pg_sleep(8)" if connection.vendor == "postgresql" else "SELECT SLEEP(8)")
        return []

    monkeypatch.setattr(maintenance, "PRUNE_EVERY_SECONDS", 0.1)
    monkeypatch.setattr(maintenance.Pruner, "messages", prune_slowly)
    commit([Job(1, f"touch {entered}, wait {gate}")])
    with running_in_this_process():
        wait_until(lambda: "is failing" in caplog.text)
        wait_until(lambda: "is back" in caplog.text)
        gate.touch()
        wait_for_deliveries(1)
    assert (rows.get().last_error, effects()) == ("", [1])


def test_idle_workers_end_and_others_start_when_rows_come(broker, monkeypatch):
    def workers():
        return [thread for thread in threading.enumerate() if thread.name.startswith("outbox default remote")]

    monkeypatch.setattr(worker_group, "IDLE_SECONDS", 0.3)
    with running_in_this_process():
        for number in (1, 2):
            commit([Parcel(number)])
            wait_for_deliveries(number)
            wait_until(lambda: not workers())
    assert broker.numbers == [1, 2]
