import logging
import threading
import time

import pytest
from django.core.cache import cache
from django.core.checks import run_checks
from django.db import transaction
from django.test import TransactionTestCase, override_settings

from dirthara_messaging.cqrs import command_bus
from dirthara_messaging.cqrs.stores import get_store
from dirthara_messaging.cqrs.stores.database import DatabaseStore
from dirthara_messaging.exceptions import ConfigurationError, OutboxNotMigrated
from dirthara_messaging.models import IdempotencyRecord
from dirthara_messaging.store import Store
from dirthara_messaging.store.prune import EXPIRED_KEYS, prune_records_batch
from dirthara_messaging.testing.stores import IdempotencyStoreConformance, at_once
from tests.support.waiting import wait_until

from .app.commands import PlaceOrder
from .app.models import Order
from .support import redis_caches, rolled_back


class CountingStore(DatabaseStore):
    def __init__(self, claims):
        self.claims = claims

    def claim(self, claim):
        self.claims.append(claim)
        return super().claim(claim)


class TestDatabaseStore(IdempotencyStoreConformance, TransactionTestCase):
    store = "database"


class TestMemoryStore(IdempotencyStoreConformance, TransactionTestCase):
    store = "memory"


@pytest.mark.slow
class TestCustomStore(IdempotencyStoreConformance, TransactionTestCase):
    store = f"{__name__}.CountingStore"

    def setUp(self):
        self.options = {"claims": []}
        super().setUp()

    def tearDown(self):
        assert self.options["claims"]


@pytest.mark.service("redis")
class TestCacheStore(IdempotencyStoreConformance, TransactionTestCase):
    store = "cache"

    def setUp(self):
        self.enterContext(override_settings(CACHES=redis_caches()))
        super().setUp()


@pytest.fixture
def on_redis(settings, configure, shop, transactional_db):
    settings.CACHES = redis_caches()
    configure(IDEMPOTENCY={"STORE": "cache", "OPTIONS": {"claim_seconds": "1"}, "TTL": 60})


def from_another_connection():
    return at_once(1, lambda _: command_bus.dispatch(PlaceOrder("a")))[0]


@pytest.mark.service("redis")
def test_the_cache_repeats_a_command_whose_mark_was_lost(on_redis, monkeypatch, caplog):
    def lose(*arguments):
        raise ConnectionError

    with monkeypatch.context() as patch, caplog.at_level(logging.ERROR):
        patch.setattr(cache, "set", lose)
        first = command_bus.dispatch(PlaceOrder("a"))

    assert "could not mark a committed command" in caplog.text
    assert from_another_connection() not in (first, None)
    assert Order.objects.count() == 2


@pytest.mark.service("redis")
def test_the_cache_holds_a_key_after_an_outer_rollback_until_the_claim_ends(on_redis):
    started = time.monotonic()
    with rolled_back():
        command_bus.dispatch(PlaceOrder("a"))

    assert from_another_connection() == Order.objects.get()
    assert time.monotonic() - started > 0.99


@pytest.mark.service("redis")
@pytest.mark.only_on("postgresql", "mysql")
def test_the_cache_repeats_a_command_whose_transaction_outlasts_the_claim(on_redis):
    with transaction.atomic():
        command_bus.dispatch(PlaceOrder("a"))
        from_another_connection()
    assert Order.objects.count() == 2


@pytest.mark.parametrize("rebuilt", [False, True])
def test_the_memory_store_forgets_what_a_test_rolled_back_without_waiting(db, shop, configure, rebuilt):
    section = {"STORE": "memory", "OPTIONS": {"claim_seconds": 60}}
    configure(IDEMPOTENCY=section)
    started = time.monotonic()
    with rolled_back():
        command_bus.dispatch(PlaceOrder("a", "in one test"))
    if rebuilt:
        configure(IDEMPOTENCY=section)

    assert command_bus.dispatch(PlaceOrder("a", "in the next")) == Order.objects.get()
    assert time.monotonic() - started < 30


def test_the_memory_store_can_be_cleared(transactional_db, shop, configure):
    configure(IDEMPOTENCY={"STORE": "memory"})
    first = command_bus.dispatch(PlaceOrder("cleared"))
    get_store().clear()
    assert command_bus.dispatch(PlaceOrder("cleared")) != first


def test_only_expired_keys_are_pruned(transactional_db, shop, configure):
    kept = command_bus.dispatch(PlaceOrder("kept"))
    configure(IDEMPOTENCY={"TTL": 0.001})
    command_bus.dispatch(PlaceOrder("expired"))

    assert wait_until(lambda: prune_records_batch(Store.using("default"), EXPIRED_KEYS)) == 1
    assert IdempotencyRecord.objects.count() == 1
    assert command_bus.dispatch(PlaceOrder("kept")) == kept


def test_a_transaction_repeats_its_own_key_while_a_rival_waits_for_it(transactional_db, shop):
    claimed = threading.Event()

    def send(number):
        if number:
            claimed.wait()
            return command_bus.dispatch(PlaceOrder("a"))
        with transaction.atomic():
            command_bus.dispatch(PlaceOrder("a"))
            claimed.set()
            time.sleep(0.2)
            return command_bus.dispatch(PlaceOrder("a"))

    started = time.monotonic()
    assert at_once(2, send) == [Order.objects.get()] * 2
    assert time.monotonic() - started < 30


def test_a_missing_table_is_named_and_leaves_the_transaction_usable(without_tables, shop):
    with transaction.atomic():
        with pytest.raises(OutboxNotMigrated, match="migrate"):
            command_bus.dispatch(PlaceOrder("a"))
        assert not Order.objects.exists()


def problems(deploy=False):
    found = run_checks(tags=["dirthara_messaging"], include_deployment_checks=deploy)
    return [(problem.id.rpartition(".")[2], problem.msg) for problem in found]


@pytest.mark.parametrize(
    ("section", "text"),
    [
        ({"STORE": "databse"}, 'Did you mean "database"?'),
        ({"STORE": "builtins.dict"}, "must name a subclass"),
        ({"STORE": "database", "OPTIONS": {"alias": "x"}}, "cannot build"),
        ({"STORE": "cache", "OPTIONS": {"alias": "defalt"}}, 'Did you mean "default"?'),
        ({"STORE": "cache", "OPTIONS": {"claim_seconds": 0}}, "claim_seconds must be"),
    ],
)
def test_a_store_that_cannot_work_is_refused_by_a_check_and_by_the_bus(db, shop, configure, section, text):
    configure(IDEMPOTENCY=section)

    [(code, message)] = problems()
    assert code == "E013"
    assert text in message
    with pytest.raises(ConfigurationError):
        command_bus.dispatch(PlaceOrder("a"))


@pytest.mark.parametrize(
    "backend", ["locmem.LocMemCache", "dummy.DummyCache", "filebased.FileBasedCache", "db.DatabaseCache"]
)
def test_a_cache_that_cannot_claim_atomically_is_refused(settings, configure, tmp_path, backend):
    settings.CACHES = {"default": {"BACKEND": f"django.core.cache.backends.{backend}", "LOCATION": str(tmp_path)}}
    configure(IDEMPOTENCY={"STORE": "Cache"})

    [(code, message)] = problems()
    assert code == "E013"
    assert "cannot claim a key atomically" in message


def test_the_memory_store_is_refused_only_for_deployment(configure):
    assert problems(deploy=True) == []
    configure(IDEMPOTENCY={"STORE": "memory"})
    assert problems() == []
    assert [code for code, _ in problems(deploy=True)] == ["E014"]
