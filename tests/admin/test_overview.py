import random
from datetime import timedelta

import pytest
from django.utils import timezone

from dirthara_messaging.models import OutboxDestination, OutboxMessage
from dirthara_messaging.operations.failures import failure_groups
from dirthara_messaging.operations.overview import read_overview
from dirthara_messaging.operations.reader import reading
from dirthara_messaging.operations.selection import Selection
from dirthara_messaging.schema import Phase
from dirthara_messaging.store.states import State
from dirthara_messaging.testing.factories import OutboxMessageFactory as Row
from tests.support.bulk import fill
from tests.support.commands import manage
from tests.testapp.messages import Job

from .pages import LIST, OVERVIEW, act, changelist, restrict_admin, row_url

pytestmark = pytest.mark.django_db


def overview(client):
    return client.get(OVERVIEW).context["databases"][0]


@pytest.mark.parametrize(
    ("fields", "status", "reason"),
    [
        ({"delivered": True}, "OK", ""),
        ({"failed": True}, "Failures", "RuntimeError: failed in a test"),
        ({"due_at": timezone.now() - timedelta(hours=2)}, "Overdue", "Is outbox_dispatch running?"),
        ({"due_at": timezone.now() + timedelta(days=9), "attempts": 1}, "Retrying", "Send all now"),
        ({"stale": True}, "Stale claims", "stopped answering"),
        ({"version": 2}, "No handler", "no handler here knows"),
        ({"destination": "gone"}, "Unknown", "do not know this destination"),
        ({"destination": "remote"}, "Down", "Unavailable: refused"),
        ({"destination": "remote", "delivered": True}, "Not tried since outage", "has not been tried since"),
        ({"phase": Phase.HELD, "key": "k"}, "Stranded rows", "behind a row that is gone"),
    ],
)
def test_the_destination_in_trouble_comes_first_and_says_why(admin_client, fields, status, reason):
    if fields.get("destination") == "remote":
        OutboxDestination.objects.create(name="remote", down_since=timezone.now(), last_error="Unavailable: refused")
    row = Row(message=Job(1), **fields)

    response = admin_client.get(OVERVIEW)

    lines = response.context["databases"][0]["destinations"]
    assert next(line.status for line in lines if line.name == row.destination) == lines[0].status == status
    assert reason in response.text
    assert "now over" not in response.text


def test_errors_that_differ_only_in_ids_are_one_group_and_a_few_variants_stay_apart(admin_client):
    for number in range(6):
        Row(failed=True, last_error=f"Http404: order {number * 97} of shop 3 is gone\n\nTraceback {number}")
    for status in (400, 400, 503):
        Row(failed=True, last_error=f"Refused: HTTP {status}")

    groups = overview(admin_client)["failures"]["groups"]

    assert [(group["error"], group["rows"].count.value) for group in groups] == [
        ("Http404: order … of shop 3 is gone", 6),
        ("Refused: HTTP 400", 2),
        ("Refused: HTTP 503", 1),
    ]


def test_whatever_the_errors_a_group_selects_exactly_its_own_rows():
    chance = random.Random(11)
    words = ["a", "A", "é", "(x", "[", "\\d", ".*", "%", "$", "'", "-", "{n}", "id-{n}", "{n}.5", "x" * 190]
    shapes = [" ".join(chance.choices(words, k=chance.randint(1, 4))) for _ in range(40)]
    errors = [f"E{i}: {shape}".replace("{n}", str(n)) for i, shape in enumerate(shapes) for n in (1, 22, 303, 4, 5)]
    errors += ["KeyError", "KeyError: 'a'", "keyerror", "KeyError\n\nTraceback"]
    OutboxMessage.objects.bulk_create(Row.build(failed=True, last_error=error) for error in errors)

    with reading("default") as reader:
        groups = failure_groups(reader, read_overview(reader), State.FAILED)

    assert sum(group.rows.value for group in groups) == len(errors)
    for group in groups:
        selected = Selection(error_groups=[group.text]).apply(OutboxMessage.objects.all())
        assert selected.count() == group.rows.value, group.text


def test_the_key_with_the_longest_queue_is_shown_first_with_the_row_that_blocks_it(admin_client):
    for number in range(20):
        Row(failed=True, key=f"quiet-{number}", destination="remote")
    head = Row(failed=True, key="key-0", destination="remote")
    fill(1_100, "held", keys=1)

    blocked = overview(admin_client)["blocked"]

    first = blocked["lines"][0]
    assert (first["head"].key, first["head"].url, str(first["behind"].count)) == ("key-0", row_url(head), "1,000+")
    assert blocked["total"].count.value == 21


def test_a_key_whose_queue_is_moving_is_not_blocked(admin_client):
    Row(processing=True, key="key-0", destination="remote")
    fill(3, "held", keys=1)

    assert overview(admin_client)["blocked"]["lines"] == []


@pytest.mark.parametrize(("rows", "spread", "bar"), [(90, 3_000, "2\xa0minutes"), (13_000, 1_000, "20 seconds")])
def test_the_chart_counts_truly_and_covers_less_time_when_deliveries_are_many(admin_client, rows, spread, bar):
    fill(rows, spread=spread)

    chart = overview(admin_client)["chart"]

    assert chart.bar_length == bar
    for each in chart.bars[-8:-5]:
        assert int(each.rows) == changelist(admin_client, each.url).total.value > 0


def test_a_burst_too_large_to_count_is_marked_as_such(admin_client):
    fill(10_050, spread=0)

    assert overview(admin_client)["chart"].highest == "10,000+"


def test_the_index_has_an_entry_for_the_overview(admin_client):
    entry = "/admin/dirthara_messaging/outboxdestination/"

    assert entry in admin_client.get("/admin/").text
    assert admin_client.get(entry).url == OVERVIEW


def test_one_destination_with_many_failures_does_not_hide_the_older_few_of_another(admin_client):
    Row(failed=True, due_at=timezone.now() - timedelta(days=1))
    fill(1_001, "failed")

    groups = overview(admin_client)["failures"]["groups"]

    assert [(each["destination"], str(each["rows"].count)) for each in groups] == [("remote", "1,000+"), ("local", "1")]


def test_a_long_error_without_spaces_shows_its_cause_and_its_group_changes_only_its_rows(admin_client):
    long = Row(failed=True, last_error='Refused: {"errors":[' + '{"field":"name"},' * 20)
    Row.create_batch(4, failed=True, last_error="Refused: too many requests")

    group = overview(admin_client)["failures"]["groups"][1]

    assert group["error"].startswith('Refused: {"errors":[{"field":"name"},')
    assert manage("outbox_retry", "--error", group["error"], "--dry-run", "--json").json["count"] == 1
    act(admin_client, "retry", query=group["rows"].url.partition("?")[2])
    assert list(OutboxMessage.objects.pending()) == [long]


@pytest.mark.parametrize("obstacle", ["has come due", "delayed rows", "due rows", "larger groups"])
def test_a_retry_shows_with_its_cause(admin_client, configure, obstacle):
    configure(READINESS={"MAX_DUE_SECONDS": None})
    due_at = timezone.now() + timedelta(days=-1 if obstacle == "has come due" else 40)
    Row(destination="remote", attempts=1, due_at=due_at, last_error="Timeout: partner")
    if obstacle.endswith("rows"):
        fill(*(1_001, "scheduled") if obstacle == "delayed rows" else (12_100, "due"))
    if obstacle == "larger groups":
        for letter in "abcdefghijk":
            Row.create_batch(2, message=Job(1), attempts=1, due_at=due_at, last_error=letter)

    page = overview(admin_client)

    assert next(line.status for line in page["destinations"] if line.name == "remote") == "Retrying"
    assert "Timeout: partner" in [group["error"] for group in page["failures"]["groups"]]
    assert "Timeout: partner" in manage("outbox_ready").out


def test_the_overview_says_when_retries_may_lie_beyond_what_it_read(admin_client):
    fill(12_100, "scheduled")

    assert "too many waiting rows to check them all" in admin_client.get(OVERVIEW).text


def test_a_long_queue_comes_first_behind_older_and_shorter_ones(admin_client):
    for number in range(5):
        Row(failed=True, key=f"key-{number}", destination="remote")
    fill(1_000, "held", keys=5, age=7_200)
    Row(failed=True, key="long", destination="remote")
    OutboxMessage.objects.bulk_create(Row.build_batch(900, phase=Phase.HELD, key="long", destination="remote"))

    lines = overview(admin_client)["blocked"]["lines"]

    assert [line["behind"].count.value for line in lines] == [900, 200, 200, 200, 200]


def test_no_page_shows_what_a_subclass_leaves_out(admin_client, monkeypatch):
    restrict_admin(monkeypatch, name="payroll.Secret")
    hidden = {"name": "payroll.Secret", "last_error": "Secret: salary", "key": "k"}
    cause = Row(failed=True, **hidden)
    Row(attempts=1, destination="secrets", **hidden)
    OutboxDestination.objects.create(name="secrets", down_since=timezone.now(), last_error="Secret: outage")
    row = Row(phase=Phase.HELD, key="k", headers={"causation_id": str(cause.message_id)})
    Row(failed=True, message_id=row.message_id, destination="remote", **hidden)

    for url in (OVERVIEW, LIST, f"{LIST}?q=k", row_url(row)):
        assert "secret" not in admin_client.get(url).text.lower(), url
    (line,) = overview(admin_client)["destinations"]
    assert {state: str(figure.count) for state, figure in line.figures.items() if figure} == {"held": "1"}
