"""What the handler does between its two writes. Each habit is noted only once it has really happened."""

import multiprocessing
import os
import random
import signal
import sys
import threading
from contextlib import nullcontext, suppress
from functools import partial
from uuid import uuid4

from django.conf import settings
from django.db import Error, IntegrityError, close_old_connections, connection, connections, transaction

from . import journal
from .configuration import SEND_TIMEOUT
from .models import Lock

CHANCE = 0.03

# Both are shared by all processes. Habits take turns, so that a short run has each of them.
_turn = multiprocessing.RawValue("q")
hang_wanted = multiprocessing.RawValue("b")


def misbehave():
    if hang_wanted.value:
        hang_wanted.value = False
        journal.append(settings.CHAOS_FOLDER / "hangs", os.getpid())
        threading.Event().wait()
    if random.random() < CHANCE:
        _turn.value += 1
        choices = list(habits().items())
        name, habit = choices[_turn.value % len(choices)]
        habit(partial(journal.append, settings.CHAOS_FOLDER / "mischief", name))


def habits():
    found = {
        "handlers that caught an error, with a savepoint": partial(_catch_an_error, transaction.atomic),
        "handlers that caught an error, without a savepoint": partial(_catch_an_error, nullcontext),
        "handlers that rolled their transaction back": _roll_back,
        "handlers that closed connections": _close_connections,
        "handlers that lost their connection": _lose_the_connection,
        "handlers that forked with multiprocessing": _start_a_process,
        "handlers that forked with os.fork": _fork,
        "handlers that raised in an on_commit hook": _raise_in_a_hook,
    }
    if connection.vendor != "sqlite":
        found["handlers that caught a deadlock, with a savepoint"] = partial(_catch_a_deadlock, transaction.atomic)
        found["handlers that caught a deadlock, without a savepoint"] = partial(_catch_a_deadlock, nullcontext)
    return found


def _execute(sql, *parameters):
    """Unlike a model's save(), this does not tell Django when it fails."""
    with connection.cursor() as cursor:
        cursor.execute(sql, parameters)


def _catch_an_error(block, note):
    # On SQLite, OR ROLLBACK makes the error end the whole transaction.
    insert = random.choice(["INSERT", "INSERT OR ROLLBACK"]) if connection.vendor == "sqlite" else "INSERT"
    name = uuid4().hex
    try:
        with block():
            _execute(f"{insert} INTO {Lock._meta.db_table} (name) VALUES (%s), (%s)", name, name)
    except IntegrityError:
        note()


def _catch_a_deadlock(block, note):
    prefix, rival_is_ready = uuid4().hex, threading.Event()

    def take(*names):
        values = ", ".join(["(%s)"] * len(names))
        _execute(f"INSERT INTO {Lock._meta.db_table} (name) VALUES {values}", *(f"{prefix}{each}" for each in names))

    def rival():
        with suppress(Error), transaction.atomic():
            # InnoDB rolls back the transaction that has written less.
            take("theirs", *range(50))
            rival_is_ready.set()
            take("ours")
            transaction.set_rollback(True)
        rival_is_ready.set()
        connection.close()

    take("ours")
    if connection.vendor == "postgresql":
        # PostgreSQL fails the statement that looks for a deadlock first.
        _execute("SET LOCAL deadlock_timeout = '50ms'")
    threading.Thread(target=rival, daemon=True).start()
    rival_is_ready.wait()
    try:
        with block():
            take("theirs")
    except Error as error:
        if "deadlock" in str(error).lower():
            note()


def _roll_back(note):
    _execute("ROLLBACK")
    note()


def _close_connections(note):
    random.choice([close_old_connections, connections.close_all, connection.close])()
    note()


def _lose_the_connection(note):
    with suppress(Error):
        if connection.vendor == "sqlite":
            connection.connection.close()
        elif connection.vendor == "mysql":
            _execute("KILL CONNECTION_ID()")
        else:
            _execute("SELECT pg_terminate_backend(pg_backend_pid())")
    try:
        _execute("SELECT 1")
    except Error:
        note()


def _be_a_child():
    # Its parent may be killed, and then nobody else would end it.
    signal.alarm(2 * SEND_TIMEOUT)
    _execute("SELECT 1")
    connections.close_all()


def _start_a_process(note):
    child = multiprocessing.get_context("fork").Process(target=_be_a_child)
    child.start()
    child.join()
    if child.exitcode == 0:
        note()


def _fork(note):
    if (pid := os.fork()) == 0:
        _be_a_child()
        # This unwinds through the dispatcher's own code, with the parent's transaction open.
        sys.exit()
    if os.waitpid(pid, 0)[1] == 0:
        note()


def _raise_in_a_hook(note):
    def hook():
        note()
        raise RuntimeError("chaos: the handler has committed")

    transaction.on_commit(hook)
