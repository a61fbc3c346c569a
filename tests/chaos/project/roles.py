"""What each process does. `random` is seeded before any of these starts."""

import sys
import time
from contextlib import contextmanager
from itertools import count

from django.core.management import execute_from_command_line
from django.db import Error, connection

from dirthara_messaging.dispatcher.settler import Settler
from dirthara_messaging.store.bookmarks import LaneBookmarks

from . import journal, mischief, operator, publisher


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
            kept, undone = publisher.transact(numbers)
            journal.append(folder / "transactions", {"committed": kept, "rolled_back": undone})
            tallies[slot] += len(kept)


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
