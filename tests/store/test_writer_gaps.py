from types import SimpleNamespace

import pytest

from dirthara_messaging.store import writer_gaps
from dirthara_messaging.store.writer_gaps import GAP_SECONDS, TURN_SECONDS, WriterGaps


def pauses(monkeypatch, start, *, writing, resting=0.0):
    """When a dispatcher pauses in ten turns, if each of its transactions and rests takes that long."""
    clock, began = SimpleNamespace(now=start), []

    def wait(seconds):
        clock.now += seconds

    def sleep(seconds):
        began.append(clock.now)
        assert not driver.in_transaction
        wait(seconds)

    monkeypatch.setattr(writer_gaps, "time", SimpleNamespace(time=lambda: clock.now, sleep=sleep))
    driver, gaps = SimpleNamespace(in_transaction=False), WriterGaps()
    context = {"connection": SimpleNamespace(connection=driver)}
    while clock.now < 1500 + 10.5 * TURN_SECONDS:
        gaps(lambda *_: None, "BEGIN", (), False, context)
        driver.in_transaction = True
        for _ in range(2):
            gaps(lambda *_: wait(writing / 2), "UPDATE", (), False, context)
        driver.in_transaction = False
        wait(resting)
    return began


@pytest.mark.parametrize("start", [1500.1, 1500.8, 1501.4])
def test_busy_dispatchers_pause_at_the_same_times_whenever_they_started(monkeypatch, start):
    turns = [1500 + number * TURN_SECONDS for number in range(1, 11)]

    assert pauses(monkeypatch, start, writing=0.01) == pytest.approx(turns, abs=0.011)


def test_a_dispatcher_that_leaves_gaps_by_itself_does_not_pause(monkeypatch):
    assert pauses(monkeypatch, 1500.1, writing=0.01, resting=GAP_SECONDS * 1.1) == []
