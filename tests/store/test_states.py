"""The three forms of each state agree, on every kind of row."""

from datetime import timedelta
from itertools import product

from dirthara_messaging.models import OutboxMessage
from dirthara_messaging.schema import MESSAGE_TABLE, Phase
from dirthara_messaging.store import Store
from dirthara_messaging.store.prune import clock
from dirthara_messaging.store.states import MAIN_STATES, State
from dirthara_messaging.testing.factories import OutboxMessageFactory


def test_the_orm_the_sql_and_python_put_each_row_in_the_same_states(db):
    store = Store.using("default")
    now = clock(store)
    times = [now + timedelta(microseconds=step) for step in (-1, 0, 1)]
    OutboxMessage.objects.bulk_create(
        OutboxMessageFactory.build(
            phase=phase, due_at=due_at, lease_until=lease, lease_token=lease and 1, attempts=attempts, key=key
        )
        for phase, due_at, lease, attempts, key in product(Phase, times, [None, *times], [0, 2], [None, "k"])
    )
    rows = list(OutboxMessage.objects.all())

    for state in State:
        in_python = {row.pk for row in rows if state.includes(row, now)}
        in_sql = store.column(f"SELECT id FROM {MESSAGE_TABLE} WHERE {state.sql(store.dialect.time_literal(now))}")
        assert in_python == set(in_sql) == {row.pk for row in OutboxMessage.objects.filter(state.condition(now))}
        assert in_python
    by_method = [(row.pk, state.value) for state in MAIN_STATES for row in getattr(OutboxMessage.objects, state)()]
    assert sorted(by_method) == sorted((row.pk, row.state) for row in rows)
