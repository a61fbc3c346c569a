"""Messages for the handlers that tests register themselves."""

from dataclasses import dataclass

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
