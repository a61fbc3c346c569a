"""Only a source's own TENANT gives an inbound row a tenant."""

from collections import deque
from itertools import count

import pytest
from django.db import connection

from dirthara_messaging.inbox.consumer import Consumer
from dirthara_messaging.registry import get_catalog
from dirthara_messaging.store import Store
from dirthara_messaging.testing import drain_outbox
from dirthara_messaging.testing.conformance import make_envelope
from dirthara_messaging.transports import Received, to_cloudevent
from tests.inbox.test_inbox import ListReader, PlainReader, take_in
from tests.support.outbox import effects, rows
from tests.test_checks import findings
from tests.testapp.models import Effect
from tests.transports.helpers import JOBS, event, run

pytestmark = pytest.mark.django_db
committed = pytest.mark.django_db(transaction=True)


@pytest.fixture
def source(configure, monkeypatch):
    monkeypatch.setattr(ListReader, "waiting", deque())

    def source(tenant, types=JOBS, reader=ListReader):
        configure(SOURCES={"till": {"TRANSPORT": reader, "TYPES": types, "TENANT": tenant}})

    return source


def senders_tenant(event):
    return event.tenant


def tenants():
    return list(rows.filter(destination="local").order_by("id").values_list("tenant", flat=True))


def test_neither_the_sender_nor_the_projects_tenant_function_chooses(source, as_tenant):
    source(None)
    binary = {"ce_specversion": "1.0", "ce_id": "b", "ce_source": "s", "ce_type": "job", "ce_tenant": "acme"}
    with as_tenant("the consumer's"):
        take_in(
            event(1, tenant="acme"),
            event(2, extraheaders='{"tenant": "acme"}'),
            Received(b'{"number": 3}', binary | {"tenant": "acme"}),
        )
    assert tenants() == [None] * 3


@pytest.mark.parametrize("function", [senders_tenant, lambda event: event.headers.get("tenant")])
@pytest.mark.parametrize("tenant", ["acme", "a\nb", None])
def test_the_function_sees_the_senders_tenant_and_never_a_publishers_header(source, function, tenant):
    source(function)
    take_in(to_cloudevent(make_envelope(name="job", tenant=tenant, headers={"tenant": "forged"})))
    assert tenants() == [tenant]


def test_a_repeat_is_a_repeat_only_within_its_tenant(source):
    source(senders_tenant)
    counts = take_in(*[event(1, tenant=tenant) for tenant in ("acme", "ACME", "acme ", None, 7, "7", "acme", "")])
    assert tenants() == ["acme", "ACME", "acme ", None, "7"]
    assert counts["repeated"] == 3


@pytest.mark.parametrize(("function", "expected"), [(None, [None]), (senders_tenant, ["acme", "beta"])])
def test_an_ignored_message_gets_the_same_tenant_when_it_is_read_again(source, function, expected):
    source(function, types={})
    take_in(event(1, tenant="acme"), event(1, tenant="beta"))
    source(function)
    run("outbox_replay", *rows.values_list("message_id", flat=True), "--no-input")
    drain_outbox()
    assert tenants() == expected
    assert take_in(event(1, tenant="acme"))["repeated"] == 1


@pytest.mark.parametrize(
    ("function", "error"), [(lambda event: {}[event.tenant], "KeyError"), (lambda event: "x" * 101, "limit of 100")]
)
def test_a_message_whose_tenant_cannot_be_named_is_kept_until_it_can(source, function, error):
    source(function)
    assert take_in(event(1, tenant="acme"), event(2, type="unlisted")) == {"malformed": 1, "ignored": 1}
    assert error in rows.failed().get().last_error

    source(senders_tenant)
    run("outbox_retry", rows.failed().get().message_id, "--no-input")
    drain_outbox()
    assert (tenants(), effects()) == (["acme"], [1])


@committed
@pytest.mark.only_on("postgresql", "mysql")
def test_a_message_waits_in_the_broker_while_the_function_has_no_database(source):
    calls = count(1)
    end_own_session = {"postgresql": "SELECT pg_terminate_backend(pg_backend_pid())", "mysql": "KILL CONNECTION_ID()"}

    def look_up(event):
        if next(calls) == 1:
            Store.using("default").run(end_own_session[connection.vendor])
        return "acme" if Effect.objects.count() == 0 else None

    source(look_up)
    ListReader.waiting.append(event(1))
    consumer = Consumer(get_catalog(), "till")
    consumer.run(on_tick=lambda: ListReader.waiting or consumer.request_stop())
    assert list(rows.values_list("destination", "tenant")) == [("local", "acme")]


@committed
def test_every_inbound_row_says_that_it_comes_from_outside(source):
    source(None, reader=PlainReader)
    ListReader.waiting.append(b'{"number": 1}')
    Consumer(get_catalog(), "till", once=True).run()
    assert rows.get().headers == {"ce_source": "till"}


def test_a_check_finds_a_wrong_function(source):
    source(lambda: None)
    place = 'DIRTHARA_MESSAGING["SOURCES"]["till"]["TENANT"]'
    assert findings() == [("E003", f"{place} names a function that must take the arguments (event).")]
