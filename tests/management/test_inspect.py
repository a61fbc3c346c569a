import json
from uuid import uuid4

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from dirthara_messaging.models import OutboxDestination
from dirthara_messaging.testing.factories import OutboxMessageFactory as Row
from tests.support.bulk import fill
from tests.support.commands import manage
from tests.testapp.messages import Job

pytestmark = pytest.mark.django_db


def test_all_50_lists_the_newest_fifty_without_reading_payloads():
    fill(60)
    newest = Row(message=Job(1), failed=True, key="order-7")

    with CaptureQueriesContext(connection) as queries:
        heading, *lines, last = manage("outbox_inspect", "all", 50).out.splitlines()

    assert (heading.split()[:3], len(lines)) == (["ID", "STATE", "DESTINATION"], 50)
    assert lines[0].split()[:6] == [str(newest.message_id), "failed", "local", "testapp.Job", "order-7", "1"]
    assert lines[0].endswith("RuntimeError: failed in a test")
    assert "raise LIMIT" in last
    assert "payload" not in str(queries.captured_queries)
    assert (len(manage("outbox_inspect", "--json").json), len(manage("outbox_inspect", 5, "--json").json)) == (20, 5)


@pytest.mark.parametrize("state", ["pending", "processing", "delivered", "failed"])
def test_a_state_lists_its_own_rows(state):
    assert manage("outbox_inspect", state).out == "No rows.\n"
    Row(), Row(processing=True), Row(delivered=True), Row(failed=True)

    assert [row["state"] for row in manage("outbox_inspect", f" {state.upper()}", "--json").json] == [state]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [(["faild"], 'Did you mean "failed"?'), (["all", "0"], "LIMIT must be"), (["all", "many"], "LIMIT must be")],
)
def test_a_bad_argument_is_named(arguments, complaint):
    result = manage("outbox_inspect", *arguments)

    assert (result.code, result.out) == (1, "")
    assert complaint in result.err


def test_an_id_shows_each_of_its_rows_in_full():
    head = Row(key="k", failed=True)
    row = Row(key="k", payload='{"total":1.10}', headers={"tenant": "a"}, last_error="KeyError: 1\n\nTraceback")
    Row(message_id=row.message_id, destination="remote")

    text = manage("outbox_inspect", "--id", row.message_id.hex.upper()).out
    remote, local = manage("outbox_inspect", "--id", row.message_id, "--json").json

    assert all(part in text for part in ('"total": 1.10', '"tenant": "a"', "\n  Traceback", str(head.message_id)))
    assert (local["payload"], local["headers"]) == ('{"total":1.10}', {"tenant": "a"})
    assert (local["waits_for"], remote["waits_for"]) == (str(head.message_id), None)


def test_an_unknown_id_says_where_it_may_have_gone():
    result = manage("outbox_inspect", "--id", uuid4(), "--json")

    assert (result.code, result.json) == (3, [])
    assert "pruned, discarded or erased" in result.err


@pytest.mark.django_db(databases=["default", "other"])
def test_several_databases_are_listed_together_or_apart(configure):
    configure(DATABASES=["default", "other"])
    Row(created_at="2026-01-01T00:00Z"), Row.build().save(using="other")

    assert [row["database"] for row in manage("outbox_inspect", "--json").json] == ["other", "default"]
    assert "DATABASE" in manage("outbox_inspect").out
    assert len(manage("outbox_inspect", "--database", "other", "--json").json) == 1


@pytest.mark.parametrize("as_json", [[], ["--json"]])
def test_no_control_character_in_stored_text_reaches_the_terminal(as_json):
    odd = "x\x1b[2J\x07\r\x7f\x9b\u202e\u2028y"
    texts = dict.fromkeys(["destination", "name", "key", "correlation_id", "worker", "last_error"], odd)
    row = Row(failed=True, headers={odd: odd}, payload=json.dumps(odd, ensure_ascii=False), **texts)
    Row(payload=odd, **texts), Row(delivered=True, **texts)
    OutboxDestination.objects.create(name=odd, down_since=row.created_at, last_error=odd)

    for command in (
        ["outbox_inspect"],
        ["outbox_inspect", "--id", row.message_id],
        ["outbox_ready"],
        ["outbox_prune"],
        ["outbox_replay", row.message_id],
        ["outbox_retry", "--all", "--dry-run"],
        ["outbox_discard", "--all"],
    ):
        result = manage(*command, *as_json)
        assert "[2J" in result.out + result.err
        assert (result.out + result.err).replace("\n", "").isprintable(), command
