"""outbox_retry, outbox_discard and outbox_recover_stale, and what they share with outbox_replay."""

import time
from datetime import timedelta
from io import StringIO
from uuid import uuid4

import pytest
from django.core.management import call_command
from django.db import connections
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from dirthara_messaging.operations import batches
from dirthara_messaging.schema import Phase
from dirthara_messaging.testing import drain_outbox
from dirthara_messaging.testing.factories import OutboxMessageFactory as Row
from tests.operations.test_readiness import ReadsElsewhere
from tests.support.commands import manage
from tests.support.outbox import effects, rows
from tests.testapp.messages import Job, Parcel

pytestmark = pytest.mark.django_db

COMMANDS = [
    ["outbox_retry", "--all"],
    ["outbox_discard", "--all", "--noinput"],
    ["outbox_replay", "--all"],
    ["outbox_recover_stale"],
    ["outbox_prune"],
    ["outbox_inspect"],
]


def test_retry_makes_named_rows_due_and_they_are_delivered():
    first, second, _ = (Row(message=Job(number), failed=True) for number in (1, 2, 3))

    result = manage("outbox_retry", first.message_id.hex.upper(), f" {second.message_id},")

    assert (result.code, result.out.splitlines()[0]) == (0, "Retried 2 rows.")
    drain_outbox()
    assert effects() == [1, 2]


@pytest.mark.parametrize(
    "options",
    [
        ["--destination", " Remote "],
        ["--name", "testapp.parcel"],
        ["--name", "tests.testapp.messages.Parcel"],
        ["--key", "k"],
        ["--correlation-id", "request-1"],
        ["--error", "timeouterror"],
        ["--error-group", "TimeoutError: slow"],
        ["--since", "1h"],
        ["--published-since", "1h"],
    ],
)
def test_each_filter_chooses_its_rows(options):
    yesterday = timezone.now() - timedelta(days=1)
    Row(message=Job(1), failed=True, created_at=yesterday, due_at=yesterday)
    wanted = Row(message=Parcel(1), failed=True, key="k", correlation_id="request-1", last_error="TimeoutError: slow")

    assert manage("outbox_retry", *options).code == 0
    assert list(rows.pending()) == [wanted]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "Say what to"),
        (["12"], '"12" is no message id'),
        (["", "--all"], '"id" is empty'),
        (["--key", "", "--all"], '"key" is empty'),
        (["--since", "", "--all"], '"since" is empty'),
        (["--destination", "remot"], 'Did you mean "remote"?'),
        (["--since", "03/01/2026"], "Put the year first"),
        (["--since", "1h", "--until", "2h"], "Swap them"),
        (["--all", "--database", "other"], "has no outbox"),
        (["\x1b[2J"], "\\x1b[2J"),
        ([",".join(f"{number:032x}" for number in range(10_001))], "over the limit of 10,000"),
    ],
    ids=lambda value: str(value)[:30],
)
@pytest.mark.parametrize("command", ["outbox_retry", "outbox_discard", "outbox_replay"])
def test_bad_input_gets_one_line_and_changes_nothing(command, arguments, complaint):
    Row(failed=True), Row(delivered=True)
    before = list(rows.values())

    result = manage(command, *arguments, "--noinput")

    assert (result.code, result.out, len(result.err.splitlines())) == (1, "", 1)
    assert complaint in result.err
    assert list(rows.values()) == before


def test_ids_that_do_not_fit_are_explained_while_the_others_are_done():
    failed, delivered, absent = Row(failed=True), Row(delivered=True), uuid4()

    result = manage("outbox_retry", failed.message_id, delivered.message_id, absent, "--json")

    assert result.code == 3
    assert result.json == {
        "action": "retry",
        "dry_run": False,
        "count": 1,
        "groups": [{"database": "default", "destination": "local", "name": "tests.Message", "count": 1}],
        "left": {str(delivered.message_id): 'delivered at "local"', str(absent): "no such message"},
    }
    assert "2 ids could not be retried" in result.err


@pytest.mark.parametrize("command", COMMANDS[:-1], ids=lambda command: command[0])
def test_a_dry_run_foretells_the_real_run_and_changes_nothing(command):
    Row(failed=True), Row(stale=True), Row(delivered=True, due_at=timezone.now() - timedelta(days=8))
    before = list(rows.values())

    foretold = manage(*command, "--dry-run", "--json").json
    assert manage(*command, "--dry-run").out.startswith("Would ")
    assert list(rows.values()) == before

    assert manage(*command, "--json").json == foretold | {"dry_run": False, "count": 1}
    again = manage(*command, "--json")
    assert (again.code, again.json["count"]) == (0, 0)


def test_send_now_brings_a_scheduled_row_forward():
    row = Row(message=Job(1), due_at=timezone.now() + timedelta(days=1))

    assert "add --send-now" in manage("outbox_retry", row.message_id).err
    assert manage("outbox_retry", row.message_id, "--send-now").code == 0
    drain_outbox()
    assert effects() == [1]


@pytest.mark.parametrize(
    ("typed", "code", "said"),
    [(" YES\n", 0, ""), ("no\n", 1, "Cancelled"), ("\n", 1, "Cancelled"), ("", 1, "--noinput")],
)
def test_discard_deletes_only_after_a_yes(typed, code, said):
    Row(failed=True)

    result = manage("outbox_discard", "--all", typed=typed)

    assert (result.code, rows.exists()) == (code, code != 0)
    assert "This deletes 1 row" in result.err
    assert said in result.err


def test_rows_published_while_the_question_is_open_are_kept(monkeypatch):
    Row(name="seen")
    monkeypatch.setattr("builtins.input", lambda: Row(name="late") and "yes")

    assert manage("outbox_discard", "--state", "pending").code == 0
    assert [row.name for row in rows.all()] == ["late"]


@pytest.mark.parametrize("options", [["--all"], ["--until", "15m"], ["--state", "all"]], ids=" ".join)
def test_a_row_that_begins_to_match_while_the_question_is_open_is_kept(monkeypatch, options):
    long_ago = timezone.now() - timedelta(hours=1)
    old = {"created_at": long_ago, "due_at": long_ago}
    Row(failed=True, **old)
    busy = Row(processing=True)
    Row(failed=True, **old)

    def fail_and_agree():
        rows.filter(pk=busy.pk).update(phase=Phase.FAILED, lease_token=None, lease_until=None, **old)
        return "yes"

    monkeypatch.setattr("builtins.input", fail_and_agree)
    result = manage("outbox_discard", *options)

    assert "This deletes 2 rows" in result.err
    assert list(rows.all()) == [busy]


def test_discard_by_filter_takes_failed_rows_only_and_frees_their_keys():
    Row(message=Job(1), key="k", failed=True), Row(message=Job(2), key="k")
    drain_outbox()
    assert effects() == []

    assert "--state pending" in manage("outbox_discard", "--key", "k", "--noinput").err

    drain_outbox()
    assert effects() == [2]


def test_discard_never_takes_a_delivered_row_or_a_live_claim():
    for trait in ("failed", "stale", "processing", "delivered"):
        Row(name=trait, **{trait: True})
    Row(name="pending")

    assert manage("outbox_discard", "--state", "ALL", "--noinput").code == 0
    assert {row.name for row in rows.all()} == {"processing", "delivered"}


def test_discard_by_id_spares_an_events_healthy_receivers_and_cancels_a_scheduled_message():
    failed = Row(failed=True)
    healthy = Row(message_id=failed.message_id, destination="remote")
    scheduled = Row(due_at=timezone.now() + timedelta(days=1))

    assert manage("outbox_discard", failed.message_id, scheduled.message_id, "--noinput").code == 0
    assert list(rows.all()) == [healthy]


@pytest.mark.django_db(databases=["default", "other"])
def test_recover_stale_takes_a_limit_across_databases_and_leaves_live_claims(configure):
    configure(DATABASES=["default", "other"])
    live = Row(processing=True)
    for alias in ("default", "default", "other", "other"):
        Row.build(stale=True).save(using=alias)

    assert manage("outbox_recover_stale", 1).out.startswith("Recovered 1 row.")
    assert manage("outbox_recover_stale", 2).out.startswith("Recovered 2 rows.")
    assert manage("outbox_recover_stale", 100).out.startswith("Recovered 1 row.")
    assert [*rows.processing(), *rows.using("other").processing()] == [live]
    assert "is not a whole number" in manage("outbox_recover_stale", "ten").err


@pytest.mark.django_db(databases=["default", "other"])
@pytest.mark.parametrize("command", [*COMMANDS, ["outbox_ready"]], ids=lambda command: command[0])
def test_no_query_goes_to_a_replica(settings, command):
    Row(failed=True, key="k"), Row(key="k"), Row(stale=True), Row(delivered=True)
    settings.DATABASE_ROUTERS = [ReadsElsewhere()]

    with CaptureQueriesContext(connections["other"]) as replica:
        assert manage(*command).out

    assert not replica.captured_queries


@pytest.mark.django_db(transaction=True)
def test_a_database_that_is_not_migrated_is_named_with_the_remedy(without_tables):
    for command in COMMANDS:
        result = manage(*command)
        assert (result.code, result.err.count("\n")) == (1, 1)
        assert "Run: manage.py migrate" in result.err


def test_call_command_takes_lone_values():
    row = Row(failed=True)

    call_command("outbox_retry", id=row.message_id, destination="local", stdout=StringIO())

    assert rows.pending().count() == 1


@pytest.fixture
def between_batches(monkeypatch):
    def install(hook):
        real = batches.commit
        monkeypatch.setattr(batches, "BATCH_ROWS", 1)
        monkeypatch.setattr(batches, "commit", lambda *arguments: hook() or real(*arguments))

    return install


@pytest.mark.parametrize("terminal", [True, False])
def test_long_work_shows_a_progress_bar_on_a_terminal_only(between_batches, terminal):
    Row.create_batch(2, failed=True)
    between_batches(lambda: time.sleep(0.3))

    assert ("2/2" in manage("outbox_retry", "--all", terminal=terminal).err) == terminal


def test_ctrl_c_says_how_far_the_work_came(between_batches):
    Row.create_batch(3, failed=True)

    def interrupt():
        if rows.pending().count() == 2:
            raise KeyboardInterrupt

    between_batches(interrupt)
    result = manage("outbox_retry", "--all")

    assert (result.code, rows.failed().count()) == (130, 1)
    assert "Interrupted after 2 rows" in result.err


def test_retry_points_to_send_now_for_rows_that_are_still_retrying():
    Row(attempts=1, due_at=timezone.now() + timedelta(hours=1))
    assert "add --send-now" in manage("outbox_retry", "--all").err
