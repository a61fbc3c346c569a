import json
from dataclasses import dataclass
from hashlib import sha256
from typing import Annotated
from uuid import UUID

import pytest
from django.db import transaction

from dirthara_messaging import message_handler, outbox
from dirthara_messaging.cqrs import IdempotencyKey, command_bus, command_handler, event_bus, projection_handler
from dirthara_messaging.exceptions import InvalidOption, PermanentFailure
from dirthara_messaging.models import IdempotencyRecord
from dirthara_messaging.schema import MAX_TENANT_LENGTH
from dirthara_messaging.store import Store
from dirthara_messaging.store.copy import copy_to
from dirthara_messaging.testing import drain_outbox
from dirthara_messaging.transports import Envelope, to_cloudevent
from tests.cqrs.support import redis_caches
from tests.support.outbox import commit, effects, rows
from tests.test_checks import findings
from tests.testapp.messages import Job, Parcel
from tests.testapp.models import Effect

pytestmark = pytest.mark.django_db

# What a collation might fold together.
ALIKE = [None, "acme", "ACME", "acme ", "acmé"]


@dataclass
class Forward:
    pass


@dataclass
class Order:
    request_id: Annotated[str, IdempotencyKey]


def tenants():
    return list(rows.order_by("id").values_list("tenant", flat=True))


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (None, None),
        ("", None),
        (0, "0"),
        (UUID(int=10), "00000000-0000-0000-0000-00000000000a"),
        ("😀" * MAX_TENANT_LENGTH, "😀" * MAX_TENANT_LENGTH),
        ("%s'\"\\\t\n", "%s'\"\\\t\n"),
    ],
    ids=["none", "empty", "zero", "uuid", "longest", "marks"],
)
def test_a_tenant_is_stored_as_text_and_reaches_the_envelope(as_tenant, value, stored):
    with as_tenant(value):
        commit([Parcel(1)])
        commit(map(Parcel, range(20)))
    assert [envelope.tenant for envelope in drain_outbox()] == [stored] * 21


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("x" * (MAX_TENANT_LENGTH + 1), "over the limit of 100 characters. Use an id or a hash"),
        ("x" * 5_000, "over the limit of 100 characters"),
        (10**MAX_TENANT_LENGTH, "over the limit of 100 characters"),
        ("a\0", "holds NUL"),
        ("\ud800", "lone surrogate"),
        (False, "is False. Return the tenant's id"),
        (1.5, "float. Use text"),
        (Effect(pk=1), "Effect. Use text"),
    ],
    ids=["long", "very long", "long number", "nul", "surrogate", "false", "float", "model"],
)
def test_a_bad_tenant_is_refused_before_any_sql(as_tenant, django_assert_num_queries, value, text):
    refused = pytest.raises(InvalidOption, match=f"The tenant that TENANT returned .*{text}")
    with as_tenant(value), transaction.atomic(), django_assert_num_queries(0), refused:
        outbox.publish(Job(1))


def test_a_handler_passes_its_tenant_on_and_never_has_the_tests(as_tenant, configure):
    @message_handler
    def forward(message: Forward) -> None:
        outbox.publish(Parcel(1))
        with as_tenant("chosen"):
            outbox.publish(Parcel(2))

    configure(ROUTES={Forward: "local", Parcel: "remote"})
    with as_tenant("acme"):
        commit([Forward()])
    commit([Forward()], headers={"tenant": "forged"})
    with as_tenant("the test's"):
        assert [envelope.tenant for envelope in drain_outbox()] == ["acme", "chosen", None, "chosen"]
        commit([Parcel(3)])
    assert tenants()[-1] == "the test's"


def test_an_event_has_its_tenant_at_each_receiver_and_when_it_is_copied_later(as_tenant):
    seen = []

    @projection_handler("first")
    def project(event: Forward, envelope: Envelope) -> None:
        seen.append((envelope.destination, envelope.tenant))

    with as_tenant("acme"), transaction.atomic():
        event_bus.dispatch(Forward())
    projection_handler("later")(project)
    with transaction.atomic():
        copy_to(Store.using("default"), "projection:later", [rows.get().id])
    drain_outbox()
    assert sorted(seen) == [("projection:first", "acme"), ("projection:later", "acme")]


def test_a_failed_row_holds_its_key_for_its_own_tenant_only(as_tenant):
    with as_tenant("acme"):
        commit([Job(-1, "permanent")], key="k")
    with pytest.raises(PermanentFailure):
        drain_outbox()
    for number, tenant in enumerate(ALIKE):
        with as_tenant(tenant):
            commit([Job(number)], key="k")
    drain_outbox()
    assert sorted(effects()) == [0, 2, 3, 4]


def test_a_dedup_key_is_separate_for_each_tenant(as_tenant):
    for tenant in ALIKE * 2:
        with as_tenant(tenant), transaction.atomic():
            outbox.publish(Job(1), dedup_key="once")
    assert tenants() == ALIKE
    assert rows.filter(tenant="ACME").count() == 1


@pytest.mark.parametrize("store", ["database", "memory", pytest.param("cache", marks=pytest.mark.service("redis"))])
@pytest.mark.django_db(transaction=True)
def test_an_idempotency_key_is_separate_for_each_tenant(as_tenant, configure, settings, store):
    @command_handler
    def order(command: Order) -> int:
        return Effect.objects.create(number=0).pk

    if store == "cache":
        settings.CACHES = redis_caches()
    configure(IDEMPOTENCY={"STORE": store, "TTL": 600})
    results = []
    for tenant in ALIKE * 2:
        with as_tenant(tenant):
            results.append(command_bus.dispatch(Order("1")))
    assert results == list(Effect.objects.order_by("id").values_list("id", flat=True)) * 2
    assert len(set(results)) == len(ALIKE)


def test_without_a_tenant_an_idempotency_key_is_what_version_0_1_stored(as_tenant):
    @command_handler
    def order(command: Order) -> None: ...

    command_bus.dispatch(Order("1"))
    assert IdempotencyRecord.objects.get().digest == sha256(b'tests.Order\n"1"').hexdigest()


@pytest.mark.parametrize(("tenant", "extension"), [("acme", "acme"), (None, None), ("a\nb", "a%0Ab")])
def test_a_header_cannot_forge_the_extension(as_tenant, tenant, extension):
    with as_tenant(tenant):
        commit([Parcel(1)], headers={"tenant": "forged", "tenantjson": '"forged"'})
    (envelope,) = drain_outbox()
    event = json.loads(to_cloudevent(envelope))
    assert event.get("tenant") == extension
    assert [name for name, value in event.items() if "forged" in str(value)] == ["extraheaders"]


async def async_tenant():
    pass


@pytest.mark.parametrize(
    ("reference", "text"),
    [
        ("tests.context.test_tenants.no_such", "cannot be imported"),
        ("tests.context.test_tenants.ALIKE", "must name a function"),
        (async_tenant, "is async. Make it a plain function"),
        (lambda request: None, "must take no arguments"),
        (object, "names a class"),
    ],
)
def test_a_check_finds_a_wrong_tenant_function(configure, reference, text):
    configure(TENANT=reference)
    ((check_id, message),) = findings()
    assert check_id == "E003"
    assert message.startswith('DIRTHARA_MESSAGING["TENANT"]')
    assert text in message
