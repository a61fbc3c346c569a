"""Batch handlers, through the real dispatcher in this process."""

import logging
import random
import threading
from types import SimpleNamespace

import pytest
from django.core.management import CommandError
from django.db import connection, transaction

from dirthara_messaging import Snooze, message_handler, outbox
from dirthara_messaging.conf import Policy
from dirthara_messaging.cqrs import event_bus, projection_handler
from dirthara_messaging.destinations.batch import Batch
from dirthara_messaging.destinations.handling import Handling
from dirthara_messaging.destinations.lists import arrange
from dirthara_messaging.dispatcher.batch_size import BatchSize, ListSize
from dirthara_messaging.exceptions import PermanentFailure, RetryLater
from dirthara_messaging.testing.factories import OutboxMessageFactory
from dirthara_messaging.transports import Envelope
from tests.support.databases import default_database, isolation
from tests.support.outbox import commit, effects, rows
from tests.testapp.messages import Job
from tests.testapp.models import Effect

from .samples import Note, Task, elsewhere, end_own_session, numbers, outcomes, write

DELIVERED = ("delivered", 1)


@pytest.fixture
def handle_lists():
    """Register a handler that writes its list and then calls the function. Returns the lists that it gets."""

    def register(then=lambda numbers: None, **options):
        lists = []

        @message_handler(**options)
        def index(tasks: list[Task]):
            lists.append(numbers(tasks))
            write(*tasks)
            then(numbers(tasks))

        return lists

    return register


@pytest.fixture
def batches(monkeypatch):
    """The batch of each call so far."""
    seen, begin = [], Batch.begin
    monkeypatch.setattr(Batch, "begin", lambda batch, rows: seen.append(batch) or begin(batch, rows))
    return seen


def failing_on(number, error=None):
    def then(numbers):
        if number in numbers:
            raise error or ValueError("bad")

    return then


@pytest.mark.parametrize(
    ("batch_size", "setting", "sizes"), [(10, 500, [10, 10, 5]), (None, 20, [20, 5]), (20, 5, [20, 5])]
)
def test_lists_are_full_from_the_first_call(dispatch, configure, handle_lists, batch_size, setting, sizes):
    configure(BATCH_SIZE=setting)
    lists = handle_lists(batch_size=batch_size)
    commit(map(Task, range(25)))
    dispatch()
    assert (list(map(len, lists)), effects(), outcomes()) == (sizes, list(range(25)), [DELIVERED] * 25)


@pytest.mark.only_on("sqlite")
def test_a_slow_call_does_not_shorten_the_lists_and_a_quick_one_gets_several():
    batch_size = BatchSize(Policy(), pipelined=False, lists=ListSize(150))
    batch_size.observe(150, 60)
    assert batch_size.limit == 150
    batch_size.observe(150, 0.001)
    assert batch_size.limit == 450


def test_claims_without_a_list_go_back_to_their_own_pace(dispatch, handle_lists, batches, monkeypatch):
    monkeypatch.setattr(BatchSize, "observe", lambda *_: None)
    handle_lists(batch_size=3)
    commit([*map(Task, range(6)), *map(Job, range(5))])
    dispatch()
    assert [len(batch.claim.ids) for batch in dict.fromkeys(batches)] == [3, 3, 3, 1, 1, 1, 1]


@pytest.mark.only_on("postgresql", "mysql")
def test_a_claim_for_lists_leaves_slow_messages_to_the_other_workers(dispatch, configure, handle_lists):
    meeting, lists = threading.Barrier(4), handle_lists()

    @message_handler
    def slow(note: Note):
        meeting.wait(30)

    configure(CONCURRENCY=4)
    commit([each(number) for number in range(4) for each in (Note, Task)])
    dispatch()
    assert (outcomes(), lists) == ([DELIVERED] * 8, [[0, 1, 2, 3]])


def test_an_async_handler_gets_the_envelopes_and_runs_in_the_transaction(dispatch):
    seen = []

    @message_handler
    async def index(messages: list[Task | Note], envelopes: list[Envelope]):
        seen.append([(type(message), envelope.name) for message, envelope in zip(messages, envelopes, strict=True)])
        await Effect.objects.acreate(number=len(messages))
        if len(seen) == 1:
            messages.clear()
            raise ValueError

    commit([Task(1), Note(2)])
    dispatch()
    assert (seen[0], effects()) == ([(Task, "tests.Task"), (Note, "tests.Note")], [1, 1])


@pytest.mark.parametrize("error", [ValueError("bad"), PermanentFailure("bad"), RetryLater(1), SystemExit("bad")])
def test_a_bad_message_fails_alone(dispatch, handle_lists, caplog, error):
    lists = handle_lists(failing_on(5, error))
    commit(map(Task, range(16)))
    dispatch()
    assert outcomes() == [*[DELIVERED] * 5, ("failed", 1), *[DELIVERED] * 10]
    assert effects() == [number for number in range(16) if number != 5]
    assert (len(lists), rows.exclude(last_error="").count()) == (9, 1)
    assert [each.levelname for each in caplog.records if each.levelno > logging.INFO] == ["ERROR"]


def test_a_message_that_cannot_be_decoded_fails_alone(dispatch, handle_lists):
    handle_lists()
    commit([Task(1)])
    OutboxMessageFactory(name="tests.Task", payload="{}")
    commit([Task(3)])
    dispatch()
    assert (outcomes(), effects()) == ([DELIVERED, ("failed", 1), DELIVERED], [1, 3])


def test_nothing_passes_a_bad_message_of_its_key_and_tenant(dispatch, handle_lists):
    handle_lists(failing_on(2))
    for number in range(8):
        commit([Task(number)], key="ab"[number % 2])
    OutboxMessageFactory(message=Task(8), key="a", tenant="acme")
    dispatch()
    assert (sorted(effects()), rows.pending().filter(attempts=0).count()) == ([0, 1, 3, 5, 7, 8], 2)


def test_a_search_goes_on_past_the_time_of_its_batch(dispatch, handle_lists, batches):
    def use_up_the_time(numbers):
        batches[-1].deadline = 1e-9
        if len(lists) < 20:
            failing_on(0)(numbers)

    lists = handle_lists(use_up_the_time)
    commit(map(Task, range(4)))
    dispatch()
    assert lists == [[0, 1, 2, 3], [0, 1], [0], [1], [2, 3]]


def test_a_search_that_outlasts_the_lease_is_not_started_again(dispatch, handle_lists, batches, monkeypatch):
    def use_up_the_lease(numbers):
        batches[-1].valid_until = 0
        if len(lists) < 20:
            failing_on(0)(numbers)

    monkeypatch.setattr("dirthara_messaging.dispatcher.leases._renew_leases", lambda *_: None)
    lists = handle_lists(use_up_the_lease)
    commit(map(Task, range(3)))
    dispatch()
    assert (lists, outcomes()) == ([[0, 1, 2], [0], [1], [2]], [("failed", 1), DELIVERED, DELIVERED])


def test_a_list_that_fails_only_as_a_whole_costs_nothing_but_is_logged(dispatch, handle_lists, caplog):
    handle_lists(lambda numbers: 1 / (len(numbers) < 2))
    commit(map(Task, range(4)))
    dispatch()
    assert (outcomes(), effects()) == ([DELIVERED] * 4, [0, 1, 2, 3])
    (warning,) = (each.getMessage() for each in caplog.records if each.levelno > logging.INFO)
    assert warning.startswith("A list of 4 messages to local raised ZeroDivisionError")


def test_a_snooze_puts_off_the_whole_list(dispatch, handle_lists):
    lists = handle_lists(failing_on(1, Snooze(3600)))
    commit(map(Task, range(3)))
    dispatch()
    assert (lists, outcomes(), effects()) == ([[0, 1, 2]], [("pending", 0)] * 3, [])


def test_a_commit_hook_that_raises_repeats_nothing(dispatch, handle_lists, caplog):
    lists = handle_lists(lambda numbers: transaction.on_commit(lambda: 1 / 0))
    commit(map(Task, range(3)))
    dispatch()
    assert (lists, outcomes(), caplog.text.count("the handler had committed")) == ([[0, 1, 2]], [DELIVERED] * 3, 1)


def test_a_handler_that_commits_by_itself_is_not_called_again(dispatch, handle_lists):
    handle_lists(lambda numbers: connection.cursor().execute("COMMIT"))
    commit(map(Task, range(3)))
    dispatch()
    assert (outcomes(), effects()) == ([("failed", 1)] * 3, [0, 1, 2])


def test_a_handler_that_deletes_one_of_its_rows_fails_that_row(dispatch, handle_lists):
    handle_lists(lambda numbers: 1 in numbers and rows.filter(payload__contains="1").delete())
    commit(map(Task, range(3)))
    dispatch()
    assert (outcomes(), effects()) == ([DELIVERED, ("failed", 1), DELIVERED], [0, 2])


@pytest.mark.only_on("postgresql", "mysql")
def test_a_list_of_which_one_row_was_taken_over_commits_nothing(dispatch, handle_lists):
    def lose_one(numbers):
        if 1 in numbers:
            elsewhere(lambda: rows.filter(pk=second).update(lease_token=1))

    lists = handle_lists(lose_one)
    commit(map(Task, range(3)))
    second = rows.order_by("id")[1].pk
    dispatch()
    assert (lists, effects()) == ([[0, 1, 2], [0, 2]], [0, 2])


@pytest.mark.only_on("postgresql")
@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_above_read_committed_all_rows_are_locked_first(dispatch, handle_lists, level):
    free = []

    def look():
        with transaction.atomic():
            free.extend(rows.select_for_update(skip_locked=True))

    handle_lists(lambda numbers: elsewhere(look))
    commit(map(Task, range(3)))
    with default_database(OPTIONS=isolation(level)):
        dispatch()
    assert (free, outcomes()) == ([], [DELIVERED] * 3)


@pytest.mark.only_on("postgresql", "mysql")
@pytest.mark.parametrize("atomic", [True, False])
def test_a_message_that_ends_the_connection_costs_the_others_nothing(dispatch, handle_lists, atomic):
    handle_lists(lambda numbers: 1 in numbers and end_own_session(), atomic=atomic)
    commit(map(Task, range(3)))
    dispatch()
    assert outcomes() == [DELIVERED, ("failed", 1), DELIVERED]
    assert "ConnectionLost" in rows.failed().get().last_error


def test_after_a_timeout_each_row_runs_alone_with_no_attempt_spent(dispatch, handle_lists, batches):
    gate, threads = threading.Event(), []

    def hang(numbers):
        if len(numbers) > 1:
            threads.append(threading.current_thread())
            started, indexes = batches[-1].in_flight
            batches[-1].in_flight = (started - 3600, indexes)
            gate.wait(60)

    lists = handle_lists(hang)
    commit(map(Task, range(3)))
    try:
        with pytest.raises(CommandError, match="smaller batch_size"):
            dispatch()
    finally:
        gate.set()
        threads[0].join()
    assert (outcomes(), effects()) == ([("pending", 0)] * 3, [])
    dispatch()
    assert (lists, outcomes(), effects()) == ([[0, 1, 2], [0], [1], [2]], [DELIVERED] * 3, [0, 1, 2])


def test_a_list_has_one_tenant_and_passes_no_row_of_its_key(dispatch, handle_lists):
    lists = handle_lists()
    commit([Task(0), Job(1), Task(2)], key="k")
    OutboxMessageFactory(message=Task(3), tenant="acme")
    commit([Task(4)])
    dispatch()
    assert (lists, effects()) == ([[0, 4], [3], [2]], [0, 4, 3, 1, 2])


def test_what_a_list_publishes_names_its_first_message(dispatch, handle_lists):
    handle_lists(lambda numbers: outbox.publish(Job(9)))
    commit(map(Task, range(2)))
    dispatch()
    first, _, published = rows.order_by("id")
    assert published.headers["causation_id"] == str(first.message_id)


def test_a_projections_handlers_each_get_an_event_before_any_gets_the_next_of_its_key(dispatch, configure):
    configure(ROUTES={})
    calls = []

    @projection_handler("totals", priority=1)
    def add_up(events: list[Task]):
        calls.append(numbers(events))

    @projection_handler("totals")
    def note(event: Task):
        calls.append(event.number)

    with transaction.atomic():
        for number, key in enumerate("aba"):
            event_bus.dispatch(Task(number), key=key)
    dispatch()
    assert calls == [[0, 1], 0, 1, [2], 2]


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize("seed", range(5))
def test_any_claim_is_arranged_with_each_key_in_order(seed):
    chance = random.Random(seed)
    kinds = [
        Handling((), handlers=("single",)),
        Handling((), handlers=("list",), list_size=7),
        Handling((), handlers=("one", "other"), list_size=5),
    ]
    handlings = chance.choices(kinds, k=300)
    tenants = chance.choices([None, "acme"], k=300)
    lanes = {index: chance.choice([None, *((tenant, key) for key in range(9))]) for index, tenant in enumerate(tenants)}
    claim = SimpleNamespace(ids=range(300), lanes=lanes, envelopes=[SimpleNamespace(tenant=each) for each in tenants])

    calls = list(arrange(claim, handlings))

    steps = [index for handling, indexes in calls for _ in handling.handlers for index in indexes]
    assert sorted(index for _, indexes in calls for index in indexes) == list(range(300))
    for lane in set(lanes.values()) - {None}:
        of_lane = [index for index in steps if lanes[index] == lane]
        assert of_lane == sorted(of_lane)
    for handling, indexes in calls:
        assert len(indexes) <= (handling.list_size or 1)
        assert {(handlings[index], tenants[index]) for index in indexes} == {(handling, tenants[indexes[0]])}
    assert len(calls) < 220
