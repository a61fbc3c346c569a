"""What each process does. `random` is seeded before any of these starts."""

import random
import sys
import time
from contextlib import contextmanager
from itertools import count

from django.core.management import execute_from_command_line
from django.db import Error, connection, transaction
from django.db.models import F

from dirthara_messaging import outbox
from dirthara_messaging.dispatcher.settler import Settler
from dirthara_messaging.store.bookmarks import LaneBookmarks

from . import journal, mischief, operator
from .messages import BY_DESTINATION
from .models import KEYS, Entry, Key


def dispatch(folder, trap, sabotage):
    mischief.trap = trap
    settle = Settler._settle_in_background

    def settle_and_note(settler, batch):
        journal.append(folder / "overlaps", len(batch.delivered))
        settle(settler, batch)

    Settler._settle_in_background = settle_and_note
    # No dispatcher here lives to see the usual number, and lanes would never get a bookmark.
    LaneBookmarks.ROWS_PER_CHECK = 10
    if sabotage:
        sabotage()
    # As from a shell, so that the command chooses the exit code.
    sys.argv = ["manage.py", "outbox_dispatch", "--skip-checks"]
    execute_from_command_line()


def publish(folder, first_number, quota, tallies, slot):
    """Commit messages while the publishers' tallies add up to less than the quota."""
    numbers = count(first_number)
    while True:
        if sum(tallies) >= quota.value:
            time.sleep(0.005)
            continue
        with _through_outages():
            kept, undone = _transact(numbers)
            journal.append(folder / "transactions", {"committed": kept, "rolled_back": undone})
            tallies[slot] += len(kept)


def _transact(numbers):
    # Low keys are much busier than high ones.
    keys = sorted({int(random.random() ** 2 * KEYS) + 1 for _ in range(3)})
    kept, undone = [], []
    with transaction.atomic():
        for key in keys:
            Key.objects.filter(pk=key).update(uses=F("uses") + 1)
        for _ in range(random.randint(1, 6)):
            with transaction.atomic():
                written = _write(numbers, random.choice([None, *keys]))
                transaction.set_rollback(undo := random.random() < 0.05)
            (undone if undo else kept).extend(written)
        transaction.set_rollback(undo := random.random() < 0.1)
    return ([], kept + undone) if undo else (kept, undone)


def _write(numbers, key):
    destination = random.choice(list(BY_DESTINATION))
    (size,) = random.choices([1, 2, 5, 20, 200], weights=[40, 20, 20, 18, 2])
    messages = [BY_DESTINATION[destination](next(numbers)) for _ in range(size)]
    delay = random.uniform(0.01, 0.5) if random.random() < 0.05 else None
    if len(messages) == 1:
        outbox.publish(messages[0], key=key, delay=delay)
    else:
        outbox.publish_many(messages, key=key, delay=delay)
    place = None if delay else key
    Entry.objects.bulk_create(Entry(number=each.number, destination=destination, key=place) for each in messages)
    return [each.number for each in messages]


def operate(meddles):
    """One that does not meddle only retries, so that the outbox can drain."""
    operator.record_operations()
    while True:
        time.sleep(0.25)
        if meddles:
            with _through_outages():
                operator.meddle()
        with _through_outages():
            operator.retry_failed_rows(leave_some=meddles)


@contextmanager
def _through_outages():
    try:
        yield
    except Error:
        connection.close()
        time.sleep(0.1)
