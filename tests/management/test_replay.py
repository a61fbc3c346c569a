import random
import threading
import time
from dataclasses import dataclass
from datetime import timedelta

import pytest
from django.db import connections, transaction
from django.utils import timezone

from dirthara_messaging.events import event_bus
from dirthara_messaging.operations import backfill, batches, history
from dirthara_messaging.registry import get_catalog
from dirthara_messaging.registry.handlers import projection_handler
from dirthara_messaging.testing import drain_outbox
from dirthara_messaging.testing.factories import OutboxMessageFactory
from dirthara_messaging.transports import Envelope, PermanentFailure
from tests.support.bulk import fill
from tests.support.commands import manage
from tests.support.outbox import commit, effects, rows
from tests.testapp.messages import Job, Parcel

pytestmark = pytest.mark.django_db


@dataclass
class Placed:
    number: int


@dataclass
class Shipped:
    number: int


PLACED = f"{__name__}.Placed"


def happen(*events, **options):
    with transaction.atomic():
        for event in events:
            event_bus.dispatch(Placed(event) if isinstance(event, int) else event, **options)


def deploy(name):
    """Add a projection of Placed, and return the list of the numbers that it sees."""
    seen = []

    @projection_handler(name)
    def project(event: Placed) -> None:
        seen.append(event.number)

    return seen


def give(to, *options):
    result = manage("outbox_replay", "--to", to, "--json", *options)
    assert result.code == 0, result.err
    return result.json["count"]


def test_replay_runs_handlers_and_sends_again_under_the_same_id():
    commit([Job(1), Parcel(2)])
    (first,) = drain_outbox()

    assert manage("outbox_replay", "--all").out.startswith("Replayed 2 rows.")

    assert drain_outbox() == [first]
    assert effects() == [1, 1]


def test_a_person_at_a_terminal_is_asked_before_anything_is_sent_again():
    OutboxMessageFactory(delivered=True)

    assert manage("outbox_replay", "--all", terminal=True, typed="no\n").code == 1
    assert not rows.pending().exists()


def test_rows_with_nowhere_to_go_stay_delivered():
    happen(1)
    OutboxMessageFactory(delivered=True, destination="removed")

    assert "use --to" in manage("outbox_replay", "--all").err
    assert not rows.pending().exists()


def test_a_new_projection_gets_each_kept_event_once_as_it_was_published():
    happen(1, key="a", headers={"correlation_id": "request-1"})
    deploy("first"), deploy("second")
    happen(2, Shipped(9))
    drain_outbox()
    happen(3, key="a")
    commit([Job(8)])
    got = []

    @projection_handler("new")
    def project(event: Placed, envelope: Envelope) -> None:
        got.append((event.number, envelope.id, envelope.key, envelope.headers, envelope.created_at))

    kept = rows.filter(name="tests.Placed").exclude(destination="projection:second").order_by("id")
    expected = [(n, str(row.message_id), row.key, row.headers, row.created_at) for n, row in enumerate(kept, 1)]

    assert give("projection:new", "--dry-run") == 3
    assert not rows.filter(destination="projection:new").exists()
    assert give("New") == 3
    drain_outbox()
    assert give("projection:new") == 0
    assert got == expected


def test_given_events_hold_their_key_behind_a_failure():
    happen(1, 2, key="a")
    happen(3, key="b")
    seen = []

    @projection_handler("new")
    def project(event: Placed) -> None:
        if event.number == 1:
            raise PermanentFailure
        seen.append(event.number)

    give("new")
    with pytest.raises(PermanentFailure):
        drain_outbox()
    drain_outbox()

    assert seen == [3]


def test_the_order_is_that_of_publishing_even_when_only_later_copies_are_left(monkeypatch):
    monkeypatch.setattr(batches, "BATCH_ROWS", 7)
    happen(*range(40), key="a")
    start = timezone.now() - timedelta(hours=1)
    originals = list(rows.order_by("id").values_list("id", flat=True))
    for second, row_id in enumerate(originals):
        rows.filter(id=row_id).update(created_at=start + timedelta(seconds=second))
    deploy("first"), give("first")
    rows.filter(id__in=random.Random(1).sample(originals, 20)).delete()
    seen = deploy("second")

    assert give("second") == 40
    drain_outbox()
    assert seen == list(range(40))


def test_a_rolling_deploy_gives_live_events_first_and_a_rebuild_repeats_that_order():
    happen(1, 2, key="a")
    seen = deploy("totals")
    happen(3, key="a")
    # A process that still runs the old code writes no row for the new projection.
    OutboxMessageFactory(message=Placed(4), key="a", destination="(no receiver)", delivered=True)
    happen(5, key="a")

    assert give("totals") == 3
    drain_outbox()
    assert seen == [3, 5, 1, 2, 4]

    seen.clear()
    assert manage("outbox_replay", "--destination", "projection:totals").code == 0
    drain_outbox()
    assert seen == [3, 5, 1, 2, 4]

    renamed = deploy("totals_2")
    give("totals_2")
    drain_outbox()
    assert renamed == [1, 2, 3, 4, 5]


def test_filters_and_ids_narrow_what_is_given():
    happen(1, key="a"), happen(2, key="b"), happen(3, key="c")
    seen, third = deploy("new"), rows.get(key="c").message_id

    assert (give("new", "--key", "b"), give("new", third)) == (1, 1)
    assert manage("outbox_replay", third, "--to", "new").code == 3
    drain_outbox()
    assert seen == [2, 3]


def test_events_that_the_receiver_may_have_had_and_pruned_need_a_decision():
    deploy("totals")
    OutboxMessageFactory(message=Placed(1), destination="remote", created_at=timezone.now() - timedelta(days=8))
    OutboxMessageFactory(message=Placed(2), destination="remote")

    refused = manage("outbox_replay", "--to", "totals")

    assert (refused.code, rows.count()) == (1, 2)
    assert "may have had 1 event already" in refused.err
    assert give("totals", "--published-since", "6d") == 1
    assert give("totals", "--past-retention") == 1


def test_so_do_events_whose_rows_were_pruned_early():
    deploy("totals")
    OutboxMessageFactory(message=Placed(1), destination="remote")
    assert give("totals") == 1
    drain_outbox()
    manage("outbox_prune", "--older-than", "0s", "--destination", "totals", "--noinput")

    refused = manage("outbox_replay", "--to", "totals")

    assert (refused.code, rows.count()) == (1, 1)
    assert "may have had 1 event already" in refused.err


@pytest.mark.parametrize("listed", [PLACED, "*"])
def test_a_remote_destination_gets_events_but_no_message_and_nothing_inbound(configure, listed):
    happen(1, Shipped(2))
    commit([Job(3)])
    OutboxMessageFactory(message=Placed(4), destination="projection:x", deduplicated=True, delivered=True)
    OutboxMessageFactory(message=Placed(5), destination="source:x", delivered=True)
    OutboxMessageFactory(name="shop.RemovedMessage", destination="billing", delivered=True)
    configure(EVENTS={listed: ["remote"]})

    give("remote")

    expected = [b'{"number":1}', b'{"number":2}'] if listed == "*" else [b'{"number":1}']
    assert [envelope.payload for envelope in drain_outbox()] == expected


def test_a_projection_gets_inbound_events_and_those_stored_under_an_alias(configure):
    source = {"TRANSPORT": "redis", "OPTIONS": {"url": "redis://127.0.0.1", "stream": "s", "group": "g"}}
    OutboxMessageFactory(message=Placed(1), delivered=True, destination="projection:x")
    configure(
        EVENTS={PLACED: {"NAME": "placed", "ALIASES": ["tests.Placed"]}},
        SOURCES={"x": source | {"TYPES": {"their.placed": PLACED}}},
    )
    OutboxMessageFactory(message=Placed(2), delivered=True, destination="projection:x", deduplicated=True)
    seen = deploy("new")

    give("new")
    drain_outbox()

    assert seen == [1, 2]
    assert rows.get(destination="projection:new", name="placed").deduplicated


@pytest.mark.parametrize(
    ("to", "complaint"), [("remote", "takes no events"), ("local", "takes no events"), ("totls", "projection:totals")]
)
def test_a_receiver_that_takes_no_events_is_refused(to, complaint):
    deploy("totals"), happen(1)

    result = manage("outbox_replay", "--to", to)

    assert (result.code, rows.count()) == (1, 1)
    assert complaint in result.err


@pytest.mark.django_db(transaction=True)
def test_runs_at_the_same_time_give_each_event_once_and_in_order(monkeypatch):
    monkeypatch.setattr(batches, "BATCH_ROWS", 10)
    happen(*range(100), key="a")
    seen, counts = deploy("new"), []
    receiver = get_catalog().destinations["projection:new"]

    def run():
        job = backfill.Backfill(rows.all(), receiver)
        counts.append(sum(map(len, job.run(job.choose(), history.Actor("ann", "command")))))
        connections.close_all()

    threads = [threading.Thread(target=run) for _ in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    drain_outbox()

    assert (len(counts), sum(counts)) == (3, 100)
    assert seen == list(range(100))
    recorded = sorted(row.id for entry in history.read("default", 99) for row in entry.rows)
    assert recorded == sorted(rows.filter(destination="projection:new").values_list("id", flat=True))


def test_an_event_that_comes_while_the_question_is_open_is_not_given(monkeypatch):
    happen(1, 2)
    deploy("new")

    def publish_as_old_code_and_agree():
        happen(3)
        rows.filter(destination="projection:new").update(destination="projection:old")
        return "yes"

    monkeypatch.setattr("builtins.input", publish_as_old_code_and_agree)
    result = manage("outbox_replay", "--to", "new", terminal=True)

    assert "This sends 2 rows" in result.err
    assert rows.filter(destination="projection:new").count() == 2


@pytest.mark.slow
@pytest.mark.django_db(transaction=True)
def test_a_hundred_thousand_events_are_given_in_seconds_and_in_order():
    deploy("new")
    fill(100_000, destination="projection:old", name="tests.Placed", keys=50)
    started = time.monotonic()

    assert (give("new"), give("new")) == (100_000, 0)

    assert time.monotonic() - started < 60
    old, new = (rows.filter(destination=f"projection:{name}").order_by("id") for name in ("old", "new"))
    assert list(new.values_list("message_id")) == list(old.values_list("message_id"))
