"""Messages for the handlers that tests register themselves."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from django.db import connection, connections

from tests.support.outbox import rows
from tests.testapp.models import Effect


@dataclass
class Task:
    number: int


@dataclass
class Note:
    number: int


def numbers(messages):
    return [each.number for each in messages]


def write(*messages):
    Effect.objects.bulk_create(Effect(number=each.number) for each in messages)


def outcomes():
    """Each row's state and attempts, by id."""
    return [(row.state, row.attempts) for row in rows.order_by("id")]


def elsewhere(function):
    """Call it on another thread and connection."""

    def run():
        try:
            return function()
        finally:
            connections.close_all()

    with ThreadPoolExecutor() as pool:
        return pool.submit(run).result()


def end_own_session():
    statements = {"postgresql": "SELECT pg_terminate_backend(pg_backend_pid())", "mysql": "KILL CONNECTION_ID()"}
    with connection.cursor() as cursor:
        cursor.execute(statements[connection.vendor])
    Effect.objects.count()
