"""The recipes of context.md and tenants.md, run from the pages' own text under a real dispatcher."""

import json
import logging
import os
from dataclasses import dataclass
from io import StringIO
from types import ModuleType, SimpleNamespace

import pytest
import sentry_sdk
import structlog
from django.contrib.auth.models import AnonymousUser, User
from django.db import connection, transaction
from django.utils import translation

from dirthara_messaging import message_handler, outbox
from dirthara_messaging.store import Store
from tests.docs.following import BLOCK
from tests.inbox.test_inbox import ListReader, take_in
from tests.observability.test_sentry import InMemory
from tests.support.commands import manage
from tests.support.outbox import commit, rows
from tests.support.processes import ROOT
from tests.transports.helpers import event

pytestmark = pytest.mark.django_db(transaction=True)


@dataclass
class Step:
    number: int
    hops: int = 0


@dataclass
class LooseStep:
    number: int


def blocks(page, language):
    return [text for kind, text in BLOCK.findall((ROOT / "docs" / page).read_text()) if kind == language]


def module_of(page):
    module = ModuleType("shop")
    exec("".join(text for text in blocks(page, "python") if text.startswith("# shop/")), vars(module))
    return module


@pytest.fixture
def context():
    return module_of("context.md")


@pytest.fixture
def tenancy(configure):
    module = module_of("tenants.md")
    configure(TENANT=module.current_tenant)
    return module


@pytest.fixture
def handle(configure):
    """Call this function of the message's number in each handler."""

    def handle(look, middleware, source_tenant=None):
        @message_handler
        def step(message: Step) -> None:
            look(message.number)
            if message.hops:
                outbox.publish(Step(message.number + 1, message.hops - 1))

        source = {"TRANSPORT": ListReader, "TYPES": {"job": Step}, "TENANT": source_tenant}
        configure(ROUTES={Step: "local"}, MIDDLEWARE=middleware, SOURCES={"till": source}, RETRY_SCHEDULE=[])

    return handle


def dispatch():
    assert manage("outbox_dispatch", "--once").code == 0


def commit_as(tenancy, tenant, *messages):
    token = tenancy.tenant.set(tenant)
    commit(messages)
    tenancy.tenant.reset(token)


def test_language_and_user_survive_each_hop_and_no_sender_chooses_them(context, handle):
    seen = {}
    handle(
        lambda number: seen.update({number: (translation.gettext("Yes"), context.user_id.get())}),
        [context.Language, context.User],
    )
    with translation.override("nl"):
        context.remember_user(lambda request: commit([Step(1, hops=2)]))(SimpleNamespace(user=User(pk=7)))
    with translation.override(None):
        context.remember_user(lambda request: commit([Step(4)]))(SimpleNamespace(user=AnonymousUser()))
    take_in(event(5, user="1", language="de"))
    dispatch()
    assert seen == {1: ("Ja", "7"), 2: ("Ja", "7"), 3: ("Ja", "7"), 4: ("Yes", None), 5: ("Yes", None)}


def test_structlog_gets_the_request_id_in_the_handlers_lines_and_in_its_failure(context, handle):
    output, merge, as_json = StringIO(), structlog.contextvars.merge_contextvars, structlog.processors.JSONRenderer()
    stream, logger = logging.StreamHandler(output), logging.getLogger("dirthara_messaging")
    stream.setLevel(logging.ERROR)
    stream.setFormatter(structlog.stdlib.ProcessorFormatter(processor=as_json, foreign_pre_chain=[merge]))

    def log_and_fail(number):
        structlog.wrap_logger(structlog.PrintLogger(output), processors=[merge, as_json]).info("working")
        raise RuntimeError

    handle(log_and_fail, [context.Structlog])
    with structlog.contextvars.bound_contextvars(request_id="r1"):
        commit([Step(1)])
    logger.addHandler(stream)
    try:
        dispatch()
    finally:
        logger.removeHandler(stream)
    own, failure = map(json.loads, output.getvalue().splitlines())
    bound = {"request_id": "r1", "message_id": str(rows.get().message_id)}
    assert own == {"event": "working"} | bound
    assert "raised RuntimeError" in failure["event"]
    assert bound.items() <= failure.items()


def test_sentry_gets_each_failure_with_its_own_tags(context, tenancy, handle):
    def fail(number):
        sentry_sdk.set_tag(f"step {number}", "reached")
        raise RuntimeError(number)

    handle(fail, [context.SentryTags])
    commit_as(tenancy, "acme", Step(1))
    commit_as(tenancy, None, Step(2))
    client = sentry_sdk.Client(transport=(transport := InMemory()), default_integrations=False)
    sentry_sdk.get_global_scope().set_client(client)
    try:
        dispatch()
    finally:
        sentry_sdk.get_global_scope().set_client(None)
        client.close()
    assert [each.get("tags") for each in transport.events] == [
        {"message": "tests.Step", "tenant": "acme", "step 1": "reached"},
        {"message": "tests.Step", "tenant": "none", "step 2": "reached"},
    ]


def test_the_projects_own_code_gets_the_tenant_at_each_hop(tenancy, handle):
    seen = {}
    handle(lambda number: seen.update({number: tenancy.current_tenant()}), [tenancy.Tenant], tenancy.senders_tenant)
    commit_as(tenancy, "acme", Step(1, hops=1))
    commit_as(tenancy, None, Step(3))
    take_in(event(4, tenant="beta"))
    dispatch()
    assert seen == {1: "acme", 2: "acme", 3: None, 4: "beta"}


@pytest.fixture
def invoices(monkeypatch):
    """A table under the page's policy. Connections that open from now on have a role that it binds."""
    role, run = f"recipe_{os.getpid()}", Store.using("default").run
    run(
        "CREATE TABLE shop_invoice AS SELECT unnest(ARRAY['acme', 'o''neil', '']) AS tenant;"
        f" CREATE ROLE {role}; GRANT ALL ON ALL TABLES IN SCHEMA public TO {role};"
        f" ALTER TABLE shop_invoice OWNER TO {role}; {''.join(blocks('tenants.md', 'sql'))}"
    )
    with monkeypatch.context() as patch:
        patch.setitem(connection.settings_dict["OPTIONS"], "assume_role", role)
        yield lambda: Store.using("default").column("SELECT tenant FROM shop_invoice")
    run(f"RESET ROLE; DROP OWNED BY {role}; DROP ROLE {role}")


@pytest.mark.only_on("postgresql")
@pytest.mark.parametrize("recipe", ["RowSecurity", "SessionRowSecurity"])
def test_row_level_security_shows_a_handler_only_its_tenants_rows(tenancy, handle, configure, invoices, recipe):
    inside, in_hook, loose = {}, {}, {}

    def look(number):
        inside[number] = invoices()
        transaction.on_commit(lambda: in_hook.update({number: invoices()}))

    @message_handler(atomic=False)
    def loose_step(message: LooseStep) -> None:
        loose[message.number] = invoices()

    handle(look, [getattr(tenancy, recipe)])
    configure(ROUTES={Step: "local", LooseStep: "local"})
    for number, tenant in enumerate(["acme", None, "o'neil"]):
        commit_as(tenancy, tenant, Step(number), LooseStep(number))
    dispatch()
    assert inside == {0: ["acme"], 1: [], 2: ["o'neil"]}
    assert in_hook == loose == (inside if recipe == "SessionRowSecurity" else {0: [], 1: [], 2: []})
