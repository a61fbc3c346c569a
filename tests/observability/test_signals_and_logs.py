import logging
from contextlib import suppress

import pytest
from django.db import connection, transaction

from dirthara_messaging import outbox, signals
from dirthara_messaging.testing import drain_outbox
from dirthara_messaging.transports import PermanentFailure
from tests.support.commands import manage
from tests.support.outbox import commit, rows
from tests.testapp.messages import Job, Parcel

pytestmark = pytest.mark.django_db(transaction=True)

NAMES = ("published", "delivered", "retried", "failed")


@pytest.fixture
def listen():
    connected = []

    def listen(name, receiver):
        signal = getattr(signals, f"message_{name}")
        signal.connect(receiver, weak=False)
        connected.append((signal, receiver))

    yield listen
    for signal, receiver in connected:
        signal.disconnect(receiver)


def test_a_dispatcher_signals_each_change_after_its_commit(configure, listen):
    configure(RETRY_SCHEDULE=[0])
    heard = {}

    def hear(name):
        def receiver(envelope, using, error=None, **kwargs):
            state = rows.get(message_id=envelope.id).state
            heard.setdefault(envelope.id, []).append((name, state, using, error and type(error).__name__))

        return receiver

    for name in NAMES:
        listen(name, hear(name))
    commit([Job(1, "fail 1"), Parcel(2, "permanent")])

    assert manage("outbox_dispatch", "--once").code == 0

    published = ("published", "pending", "default", None)
    assert list(heard.values()) == [
        [published, ("retried", "pending", "default", "RuntimeError"), ("delivered", "delivered", "default", None)],
        [published, ("failed", "failed", "default", "PermanentFailure")],
    ]


def test_what_is_rolled_back_or_repeated_is_not_signalled_as_published(listen):
    heard = []
    listen("published", lambda envelope, **kwargs: heard.append(envelope.payload))

    with transaction.atomic():
        with suppress(ZeroDivisionError), transaction.atomic():
            outbox.publish(Job(1))
            raise ZeroDivisionError
        outbox.publish(Job(2), dedup_key="once")
        outbox.publish(Job(3), dedup_key="once")
        assert heard == []

    assert heard == [b'{"number":2,"script":""}']


def test_a_receiver_that_raises_harms_no_message(listen):
    def broken(**kwargs):
        raise ZeroDivisionError

    for name in NAMES:
        listen(name, broken)
    commit([Job(1), Job(2)])
    drain_outbox()

    assert rows.delivered().count() == 2


def test_nothing_is_kept_or_sent_for_a_signal_that_nobody_hears(monkeypatch):
    for name in ("published", "delivered"):
        monkeypatch.setattr(getattr(signals, f"message_{name}"), "send_robust", lambda *a, **k: pytest.fail("sent"))

    with transaction.atomic():
        # A delay leaves out the wake-up, which is the other use of on_commit.
        outbox.publish(Job(1), delay=1)
        assert connection.run_on_commit == []
    drain_outbox(advance=2)

    assert rows.delivered().count() == 1


@pytest.mark.parametrize(
    ("script", "level", "error"), [("fail", "ERROR", RuntimeError), ("permanent", "ERROR", PermanentFailure)]
)
def test_a_failure_is_logged_with_its_ids_and_exception_and_no_payload(caplog, script, level, error):
    caplog.set_level(logging.DEBUG, "dirthara_messaging")
    commit([Job(987_654_321, script)], headers={"card": "header-secret"}, key="key-secret")

    with pytest.raises(error):
        drain_outbox()

    (record,) = caplog.records
    assert (record.name, record.levelname, record.exc_info[0]) == ("dirthara_messaging", level, error)
    assert (record.message_id, record.message_name) == (str(rows.get().message_id), "testapp.Job")
    assert (record.destination, record.database, record.attempt) == ("local", "default", 1)
    assert not any(text in caplog.text + repr(vars(record)) for text in ("987654321", "-secret"))
