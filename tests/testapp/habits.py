"""What handlers do with threads and processes. The script step "habit NAME" runs one."""

import asyncio
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from asgiref.sync import async_to_sync
from django.db import connection, connections

_FORK = multiprocessing.get_context("fork")
_executor = ThreadPoolExecutor()


def _ask_the_database(number):
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT {number}")
        answer = cursor.fetchone()[0]
    connections.close_all()
    return answer


def use_a_pool():
    connections.close_all()
    with _FORK.Pool(2) as pool:
        assert pool.map(_ask_the_database, range(4)) == [0, 1, 2, 3]


def terminate_children():
    for _ in range(10):
        child = _FORK.Process(target=time.sleep, args=[600])
        child.start()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM


def fork_and_exit():
    if (pid := os.fork()) == 0:
        sys.exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7


def fork_and_return():
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0


def await_for_ever():
    async_to_sync(asyncio.sleep)(600)


def await_a_stuck_thread():
    async_to_sync(asyncio.to_thread)(time.sleep, 600)


def leave_a_thread(seconds=600, path=os.devnull):
    threading.Thread(target=lambda: time.sleep(float(seconds)) or Path(path).touch(), daemon=False).start()


def leave_an_executor():
    _executor.submit(time.sleep, 600)


def leave_a_child(path):
    child = _FORK.Process(target=time.sleep, args=[600])
    child.start()
    Path(f"{path}.new").write_text(str(child.pid))
    Path(f"{path}.new").rename(path)
