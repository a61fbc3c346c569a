"""A replay beside running dispatchers leaves each key on its latest message."""

import pytest
from django.core.management import call_command

from dirthara_messaging import operations
from dirthara_messaging.operations import batches, history
from dirthara_messaging.operations.history import Actor
from dirthara_messaging.testing import drain_outbox
from tests.support.commands import manage
from tests.support.outbox import commit, effects, rows, wait_for_deliveries
from tests.support.waiting import wait_until
from tests.testapp.messages import Job, Parcel

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.mark.parametrize("kind", [Parcel, pytest.param(Job, marks=pytest.mark.only_on("postgresql", "mysql"))])
def test_a_batch_that_is_under_way_goes_again_behind_the_replayed_rows(broker, spawn, tmp_path, kind):
    entered, gate = tmp_path / "entered", tmp_path / "gate"
    commit([kind(number, f"touch {entered}, wait {gate}" if number == 7 else "") for number in range(10)], key="k")
    spawn("outbox_dispatch")
    wait_until(entered.exists)

    assert manage("outbox_replay", "--all").code == 0
    gate.touch()

    wait_for_deliveries(10)
    arrived = broker.numbers + effects()
    assert arrived[-10:] == list(range(10))
    # The handler that was running is rolled back, so its writes happen once.
    assert effects() in ([], [*range(7), *range(10)])


def test_a_row_that_overtakes_a_long_replay_goes_again_and_no_other_does(monkeypatch):
    monkeypatch.setattr(batches, "BATCH_ROWS", 2)
    commit([Job(100), Job(101)], key="other")
    commit(map(Job, range(4)), key="k")
    drain_outbox()
    live = [(102, "other"), (4, "k")]

    def deliver_live_traffic(batch):
        if live:
            number, key = live.pop(0)
            commit([Job(number)], key=key)
            drain_outbox()

    assert operations.replay.run(rows.all(), Actor("ann", "python"), on_batch=deliver_live_traffic) == 7
    drain_outbox()

    assert effects()[6:] == [100, 101, 102, 0, 1, 4, 2, 3, 4]


def test_a_row_that_is_delivered_while_the_question_is_open_goes_again(monkeypatch):
    def deliver_live_traffic(*_):
        commit([Job(2)], key="k")
        commit([Job(3)], key="other")
        drain_outbox()

    commit([Job(0), Job(1)], key="k")
    drain_outbox()
    monkeypatch.setattr("dirthara_messaging.management.commands.outbox_replay.Command.ask", deliver_live_traffic)

    call_command("outbox_replay", all=True, verbosity=0)
    drain_outbox()

    assert effects()[4:] == [0, 1, 2]
    assert [len(entry.rows) for entry in history.read("default", 9)] == [1, 2]


def test_rows_that_were_not_chosen_stay_delivered():
    commit(map(Job, range(3)), key="k")
    drain_outbox()
    assert operations.replay(rows.filter(pk=rows.earliest("id").pk)) == 1
    assert operations.replay(rows.delivered().order_by("id")[:1]) == 1
    assert rows.delivered().count() == 1
