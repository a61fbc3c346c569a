"""In a test, time-machine or freezegun may set the time. That time then replaces the database's clock."""

import sys
from copy import copy
from datetime import UTC, datetime, timedelta

from ..schema import DUE_INDEX, Phase
from .store import Store


def mocked_now() -> datetime | None:
    """None unless one of those libraries is setting the time now."""
    freezegun, time_machine = sys.modules.get("freezegun.api"), sys.modules.get("time_machine")
    if (freezegun and freezegun.freeze_factories) or (time_machine and time_machine.escape_hatch.is_travelling()):
        return _to_milliseconds(datetime.now(UTC))
    return None


def mocked_due_time(due: float | datetime) -> datetime | None:
    """When a message with that delay or time is due, if the clock is mocked."""
    if (now := mocked_now()) is None:
        return None
    return _to_milliseconds(max(now, due) if isinstance(due, datetime) else now + timedelta(seconds=due))


def _to_milliseconds(moment: datetime) -> datetime:
    # SQLite rounds its sums to these, which could leave a row just short of its time.
    return moment.replace(microsecond=moment.microsecond // 1000 * 1000)


def on_test_clock(store: Store) -> Store:
    """A store whose SQL reads the mocked time, if there is one."""
    if (now := mocked_now()) is None:
        return store
    real, mocked = store.dialect, copy(store)
    mocked.dialect = copy(real)
    mocked.dialect.now = real.time_literal(now)
    # A row without a delay got its time from the database. It is due, even if the test has gone back to the past.
    store.run(
        f"UPDATE {real.table(DUE_INDEX)} SET due_at = {mocked.dialect.now} WHERE phase <= {Phase.HELD:d}"
        f" AND due_at > {mocked.dialect.now} AND due_at BETWEEN created_at AND {real.now}"
    )
    return mocked
