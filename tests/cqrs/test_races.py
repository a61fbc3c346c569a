"""One key from several processes and connections, with the store "database"."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.db import connection, transaction
from django.utils import timezone

from dirthara_messaging.cqrs import command_bus
from dirthara_messaging.models import IdempotencyRecord
from dirthara_messaging.testing.stores import at_once
from tests.support.waiting import wait_until

from .app.commands import PlaceOrder, script
from .app.models import Order
from .rivals import as_rival, wait_for_rivals
from .support import stored

SENDER = """
from contextlib import nullcontext
from django.db import connection, transaction
from dirthara_messaging.cqrs import command_bus, command_handler
from tests.cqrs.app.commands import PlaceOrder, follow, place_order, script
from tests.cqrs.rivals import as_rival

command_handler(place_order)
script.steps = {steps!r}
connection.ensure_connection()
print("ready")
follow("wait {go}", None)
with as_rival("{folder}"), transaction.atomic() if {nested} else nullcontext():
    order = command_bus.dispatch(PlaceOrder("key"))
print(f"got order {{order.id}}.")
"""


@pytest.fixture
def sender(spawn, tmp_path):
    def sender(steps, nested, go=tmp_path):
        return spawn("shell", "-c", SENDER.format(steps=steps, nested=nested, go=go, folder=tmp_path))

    return sender


@pytest.fixture
def race(tmp_path):
    """Eight threads send one command. Its handler ends only when the other seven wait for its key."""

    def race(prepare=lambda: None):
        def send(_):
            prepare()
            with as_rival(tmp_path):
                return command_bus.dispatch(PlaceOrder("key"))

        script.steps = f"wait {tmp_path / 'end'}"
        with ThreadPoolExecutor(1) as pool:
            results = pool.submit(at_once, 8, send)
            try:
                wait_for_rivals(tmp_path, 7)
            finally:
                (tmp_path / "end").touch()
        return results.result()

    return race


@pytest.mark.slow
@pytest.mark.parametrize("nested", [False, True], ids=["alone", "in atomic"])
@pytest.mark.parametrize("first", ["none", "raises", "is killed"])
def test_eight_processes_make_one_order_and_all_get_it(sender, tmp_path, nested, first):
    go, running, end = tmp_path / "go", tmp_path / "running", tmp_path / "end"
    senders = [sender(f"wait {end}", nested, go) for _ in range(8)]
    if first != "none":
        winner = sender(f"touch {running}, wait {end}, fail", nested)
        wait_until(running.exists, 90)
    for process in senders:
        process.wait_for_output("ready", 90)

    go.touch()
    wait_for_rivals(tmp_path, 7 if first == "none" else 8)
    if first == "is killed":
        winner.kill()
    end.touch()

    assert first == "none" or winner.wait(30) != 0
    assert [process.wait(60) for process in senders] == [0] * 8
    assert all(f"got order {Order.objects.get().id}." in process.output for process in senders)
    assert stored() == ["Placed"]


@pytest.mark.only_on("postgresql", "mysql")
@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
def test_rivals_get_the_result_at_stricter_isolation(transactional_db, shop, race, level):
    scope = "SESSION CHARACTERISTICS AS" if connection.vendor == "postgresql" else "SESSION"

    def set_level():
        with connection.cursor() as cursor:
            cursor.execute(f"SET {scope} TRANSACTION ISOLATION LEVEL {level}")

    assert race(set_level) == [Order.objects.get()] * 8


def test_rivals_for_an_expired_key_make_one_new_order(transactional_db, shop, race):
    old = command_bus.dispatch(PlaceOrder("key"))
    IdempotencyRecord.objects.update(expires_at=timezone.now() - timedelta(minutes=1))

    assert race() == [Order.objects.exclude(pk=old.pk).get()] * 8


@pytest.mark.only_on("mysql")
def test_a_connection_that_stays_open_keeps_no_named_lock(transactional_db, shop):
    def held():
        with connection.cursor() as cursor:
            cursor.execute("SELECT RELEASE_ALL_LOCKS()")
            return cursor.fetchone()[0]

    script.steps = "fail"
    with pytest.raises(RuntimeError):
        command_bus.dispatch(PlaceOrder("key"))
    assert held() == 0
    script.steps = ""
    for _ in ("first", "duplicate"):
        command_bus.dispatch(PlaceOrder("key"))
        assert held() == 0


@pytest.mark.only_on("postgresql", "mysql")
def test_another_key_does_not_wait(transactional_db, shop):
    taken, done = threading.Event(), threading.Event()

    def send(number):
        if number:
            taken.wait()
            command_bus.dispatch(PlaceOrder("second"))
            return done.set()
        with transaction.atomic():
            command_bus.dispatch(PlaceOrder("first"))
            taken.set()
            return done.wait(20)

    assert at_once(2, send) == [True, None]
