"""On random tables, the pages, the commands, the probe and Python agree about which rows are meant."""

import random
import re
from collections import Counter, defaultdict
from dataclasses import replace
from datetime import timedelta
from html import unescape
from urllib.parse import parse_qsl, urlsplit
from uuid import UUID

import pytest
from django.utils import timezone

from dirthara_messaging import operations
from dirthara_messaging.admin import OutboxMessageAdmin
from dirthara_messaging.models import OutboxMessage
from dirthara_messaging.operations.readiness import check_readiness
from dirthara_messaging.operations.selection import Selection
from dirthara_messaging.schema import Phase
from dirthara_messaging.testing.factories import OutboxMessageFactory as Row
from tests.support.commands import manage

from .pages import OVERVIEW, changelist, listed, restrict_admin, row_url, staff_client

pytestmark = pytest.mark.django_db

CHAIN = "019a3b5c7d9e7f018abcdef012345678"
ERRORS = [
    "",
    "KeyError: 'vat'",
    "KeyError: 'vat'\n\nTraceback: Timeout",
    "Timeout: order {n} of a…b",
    "Refused: HTTP 400",
    'Refused: {"order":{n},"errors":[' + '{"field":"name"},' * 20,
    "Refused: " + "x" * 300,
]
# What each state means, written out again.
STATES = {
    "pending": lambda row, now: row.phase <= Phase.HELD and not row.lease_token,
    "due": lambda row, now: row.phase == Phase.READY and not row.lease_token and row.due_at <= now,
    "scheduled": lambda row, now: row.phase == Phase.READY and row.due_at > now,
    "held": lambda row, now: row.phase == Phase.HELD,
    "unhandled": lambda row, now: STATES["due"](row, now) and row.destination == "local" and row.name != "testapp.Job",
    "processing": lambda row, now: bool(row.lease_token),
    "stale": lambda row, now: bool(row.lease_token) and row.lease_until <= now,
    "delivered": lambda row, now: row.phase == Phase.DELIVERED,
    "failed": lambda row, now: row.phase == Phase.FAILED,
    "retrying": lambda row, now: row.phase == Phase.READY and row.attempts > 0,
    "blocking": lambda row, now: row.in_order and (row.phase == Phase.FAILED or STATES["retrying"](row, now)),
}


def random_table(chance, size):
    """No time lies within five minutes of the present, so no row changes its state during a test."""
    now = timezone.now()

    def row():
        shapes = [{"delivered": True}, {"failed": True}, {"failed": True}, {"phase": Phase.HELD}, {}, {}, {}]
        fields = chance.choice([*shapes, {"processing": True}, {"stale": True}])
        minutes = chance.choice([-200, -100, -30, -10] + ([] if fields else [10, 100, 200]))
        return Row.build(
            **fields,
            destination=chance.choice(["local", "remote", "remote", "gone"]),
            name=chance.choice(["testapp.Job", "testapp.job", "shop.Other"]),
            key=chance.choice(["k", "k", "K", "k ", None]),
            tenant=chance.choice([None, None, "acme", "acme", "acme ", "Acme"]),
            replace_key=chance.choice([None] * 6 + ["r", "r "]),
            compensations=chance.choice([None, None, None, 1]),
            correlation_id=chance.choice([CHAIN, CHAIN.upper(), str(UUID(CHAIN)), "k", None]),
            attempts=chance.choice([0, 1, 7]),
            last_error=chance.choice(ERRORS).replace("{n}", str(chance.randrange(10 ** chance.randint(1, 12)))),
            due_at=now + timedelta(minutes=minutes),
            created_at=now - timedelta(minutes=chance.choice([210, 400])),
        )

    OutboxMessage.objects.bulk_create(row() for _ in range(size))
    return list(OutboxMessage.objects.order_by("id"))


def queue_of(row):
    """The rows that share an order, written out again."""
    return row.destination, row.tenant, (row.name, row.replace_key) if row.replace_key else row.key


def figures_on(page):
    figures = re.findall(r'<a class="outbox-(?:some|none)" href="([^"]+)">([^<]+)</a>', page.text)
    bars = re.findall(r'<a href="([^"]+)"><title>[^<]*: ([^<]+)</title>', page.text)
    return {(unescape(url), int(count)) for url, count in figures + bars}


@pytest.mark.parametrize(("seed", "viewer"), [(1, "superuser"), (2, "without errors"), (3, "restricted")])
def test_every_figure_on_every_page_opens_exactly_the_rows_that_it_counts(admin_client, monkeypatch, seed, viewer):
    chance = random.Random(seed)
    rows = random_table(chance, 350)
    client = staff_client("view_outboxmessage") if viewer == "without errors" else admin_client
    if viewer == "restricted":
        restrict_admin(monkeypatch, name="shop.Other")
        rows = [row for row in rows if row.name != "shop.Other"]
    queues = defaultdict(list)
    for row in rows:
        if row.in_order:
            queues[queue_of(row)].append(row)
    firsts = [queues["remote", tenant, "k"][0] for tenant in (None, "acme")]
    longest = max(queues.values(), key=len)
    pages = [client.get(url) for url in (OVERVIEW, *map(row_url, [*firsts, *longest[-2:]]))]

    figures = set().union(*map(figures_on, pages))

    monkeypatch.setattr(OutboxMessageAdmin, "list_per_page", 1)
    parameters = set()
    for url, count in figures:
        opened, query = changelist(client, url), dict(parse_qsl(urlsplit(url).query))
        assert (opened.problem, opened.total, opened.queryset.count()) == ("", (count, False), count), url
        parameters.update(query)
        if row_id := int(query.get("behind", 0)):
            queue = queues[queue_of(OutboxMessage.objects.get(pk=row_id))]
            assert set(opened.queryset) == {row for row in queue if row.pk > row_id}
    by_failure = "name" if viewer == "without errors" else "error_group"
    assert parameters >= {"behind", "ahead_of", "since", "tenant", by_failure}
    assert viewer != "restricted" or not any("shop.Other" in page.text for page in pages)


def test_each_error_group_of_outbox_ready_is_selected_by_its_text():
    random_table(random.Random(4), 150)

    groups = manage("outbox_ready", "--json").json["databases"][0]["errors"]

    assert any(group["error"].endswith("[cut]") for group in groups)
    for group in groups:
        where = ["--state", group["state"], "--destination", group["destination"], "--json"]
        exact = manage("outbox_inspect", "all", 999, *where, "--error-group", group["error"]).json
        assert len(exact) == group["rows"], group
        if group["error"] != "(no error text)":
            containing = manage("outbox_inspect", "all", 999, *where, "--error", group["error"]).json
            assert all(row in containing for row in exact), group


@pytest.mark.parametrize("seed", [5, 6])
def test_a_filter_selects_the_same_rows_in_the_admin_in_each_command_and_in_python(admin_client, seed):
    chance, now = random.Random(seed), timezone.now()
    rows, hour = random_table(chance, 80), timedelta(hours=1)
    filters = [
        *(("state", state, lambda row, fits=fits: fits(row, now)) for state, fits in STATES.items()),
        ("id", rows[0].message_id.hex.upper(), lambda row: row == rows[0]),
        ("destination", "Remote", lambda row: row.destination == "remote"),
        ("destination", "gone", lambda row: row.destination == "gone"),
        ("name", "Job", lambda row: row.name == "testapp.Job"),
        ("name", "shop.Other", lambda row: row.name == "shop.Other"),
        ("key", "k", lambda row: row.key == "k"),
        ("key", "k ", lambda row: row.key == "k "),
        ("tenant", "acme", lambda row: row.tenant == "acme"),
        ("tenant", "acme ", lambda row: row.tenant == "acme "),
        ("replace_key", "r", lambda row: row.replace_key == "r"),
        ("correlation_id", CHAIN.upper(), lambda row: row.correlation_id not in ("k", None)),
        ("error", "TIMEOUT", lambda row: "Timeout" in row.last_error),
        ("error_group", "KeyError: 'vat'", lambda row: row.last_error.startswith("KeyError")),
        ("since", "1h", lambda row: now - hour <= row.due_at <= now),
        ("until", "20m", lambda row: row.due_at < now - hour / 3),
        ("published_since", "5h", lambda row: row.created_at >= now - 5 * hour),
    ]
    replay_to_gone = replace(operations.replay, also_at=("gone",))
    commands = {
        ("outbox_retry",): operations.retry,
        ("outbox_retry", "--send-now"): operations.send_now,
        ("outbox_recover_stale",): operations.recover,
        ("outbox_discard",): operations.discard,
    }
    key_of_a_tenant = [each for each in filters if each[:2] in (("key", "k"), ("tenant", "acme"))]
    # Between them the two seeds try each filter alone.
    alone = ([each] for each in filters[seed % 2 :: 2])
    for chosen in [*alone, key_of_a_tenant, *(chance.sample(filters, 3) for _ in range(8))]:
        typed = {name: [value for other, value, _ in chosen if other == name] for name, _, _ in chosen}
        typed.setdefault("state", ["all"])
        options = [part for name in typed for value in typed[name] for part in (f"--{name.replace('_', '-')}", value)]
        expected = rows
        for name in {name for name, _, _ in chosen}:
            expected = [row for row in expected if any(fits(row) for other, _, fits in chosen if other == name)]

        in_python = Selection.parse(typed, ["default"]).apply(OutboxMessage.objects.order_by("id"))
        assert list(in_python) == expected, typed
        assert sorted(listed(admin_client, **typed)) == [row.pk for row in expected], typed
        inspected = manage("outbox_inspect", "all", 999, *options, "--json").json
        assert [row["message_id"] for row in reversed(inspected)] == [str(row.message_id) for row in expected], typed
        # The command replays to a removed destination only when that is named.
        commands["outbox_replay",] = replay_to_gone if "gone" in options else operations.replay
        for command, action in commands.items():
            groups = manage(*command, *options, "--dry-run", "--json").json["groups"]
            action = action.forced() if "id" in typed else action
            fitting = action.fitting(OutboxMessage.objects.filter(pk__in=[row.pk for row in expected]))
            assert {(each["destination"], each["name"]): each["count"] for each in groups} == Counter(
                fitting.values_list("destination", "name")
            ), (command, typed)
        erased = manage("outbox_erase", *options, "--dry-run", "--json").json
        leased = [row for row in expected if STATES["processing"](row, now) and not STATES["stale"](row, now)]
        assert (erased["count"], len(erased["skipped"])) == (len(expected) - len(leased), len(leased)), typed


def test_the_overview_marks_just_the_destinations_that_fail_the_probe(admin_client):
    chance, codes = random.Random(7), set()
    for _ in range(16):
        OutboxMessage.objects.all().delete()
        random_table(chance, 3)

        findings = check_readiness().findings
        lines = admin_client.get(OVERVIEW).context["databases"][0]["destinations"]

        assert {line.name for line in lines if line.tone == "failed"} == {each.destination for each in findings}
        codes.update(each.check.code for each in findings)
    assert len(codes) == 6
