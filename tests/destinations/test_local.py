"""Handlers and their transactions, through the real dispatcher in this process."""

import contextvars
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
from asgiref.sync import sync_to_async
from django.core.management import call_command
from django.db import IntegrityError, connection, connections, transaction
from django.utils import timezone, translation

from dirthara_messaging import message_handler
from dirthara_messaging.schema import MAX_ERROR_LENGTH
from dirthara_messaging.testing.factories import OutboxMessageFactory
from tests.support.outbox import commit, effects, rows
from tests.testapp.messages import Job
from tests.testapp.models import Effect

pytestmark = pytest.mark.django_db(transaction=True)


@dataclass
class Task:
    number: int


def dispatch():
    call_command("outbox_dispatch", once=True, verbosity=0)


@pytest.fixture(autouse=True)
def _route_tasks(configure):
    configure(ROUTES={Job: "local", Task: "local"}, RETRY_SCHEDULE=[])


@pytest.fixture
def run_between_neighbours():
    """Deliver Task(2) to the function between two good jobs, and return its row."""

    def run(function):
        @message_handler
        def handle(task: Task):
            Effect.objects.create(pk=10**6, number=task.number)
            return function()

        commit([Job(0), Job(1), Task(2), Job(3)])
        dispatch()
        return rows.get(name__endswith="Task")

    return run


def break_unique():
    Effect.objects.create(pk=10**6, number=-1)


def swallow_orm_error():
    try:
        break_unique()
    except IntegrityError:
        return


def break_deferred_foreign_key():
    Effect.objects.create(number=-1, parent_id=10**7)


def ask_for_rollback():
    transaction.set_rollback(True)


def leave_the_interpreter():
    raise SystemExit(0)


def return_a_generator():
    yield


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def raising(error):
    def function():
        raise error

    return function


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (break_unique, "IntegrityError"),
        (swallow_orm_error, "broken transaction"),
        (break_deferred_foreign_key, "IntegrityError"),
        (ask_for_rollback, "broken transaction"),
        (leave_the_interpreter, "SystemExit"),
        (return_a_generator, "ran nothing"),
        (raising(ValueError("a\0b\ud800")), r"ValueError: a\x00b\ud800"),
        (raising(ValueError("x" * 5_000_000)), "[cut]"),
        (raising(Unprintable()), "Unprintable"),
    ],
)
def test_a_failed_handler_is_rolled_back_and_recorded_and_its_neighbours_are_not(
    run_between_neighbours, function, reason
):
    row = run_between_neighbours(function)
    assert (row.state, row.attempts, effects()) == ("failed", 1, [0, 1, 3])
    assert reason in row.last_error
    assert len(row.last_error) <= MAX_ERROR_LENGTH


@pytest.mark.only_on("postgresql")
def test_an_error_swallowed_in_raw_sql_is_a_failed_attempt(run_between_neighbours):
    def swallow():
        with connection.cursor() as cursor, pytest.raises(Exception, match="zero"):
            cursor.execute("SELECT 1 / 0")

    assert (run_between_neighbours(swallow).state, effects()) == ("failed", [0, 1, 3])


@pytest.mark.only_on("postgresql", "mysql")
@pytest.mark.parametrize("writes", [True, False])
def test_a_handler_whose_row_was_taken_over_commits_nothing(writes):
    hooks = []

    def take_over():
        rows.update(lease_token=1)
        connections.close_all()

    @message_handler
    def handle(task: Task):
        transaction.on_commit(lambda: hooks.append(task))
        if writes:
            Effect.objects.create(number=task.number)
        with ThreadPoolExecutor() as elsewhere:
            elsewhere.submit(take_over).result()

    commit([Task(1)])
    dispatch()
    row = rows.get()
    assert (row.state, row.attempts, row.delivered_at, effects(), hooks) == ("processing", 0, None, [], [])


def test_a_handler_without_queries_is_acknowledged_before_its_commit_hooks_run():
    seen = []

    @message_handler
    def handle(task: Task):
        transaction.on_commit(lambda: seen.append(rows.filter(delivered_at__isnull=False).count()))

    commit([Task(1), Task(2), Task(3)])
    dispatch()
    assert (seen, rows.delivered().count()) == ([1, 2, 3], 3)


@pytest.mark.only_on("postgresql")
def test_a_division_by_zero_at_the_commit_is_the_handlers_failure(run_between_neighbours):
    def defer_it():
        with connection.cursor() as cursor:
            cursor.execute(
                "CREATE TEMPORARY TABLE divisor (n int); CREATE FUNCTION pg_temp.divide() RETURNS trigger"
                " AS 'BEGIN PERFORM 1 / NEW.n; RETURN NULL; END' LANGUAGE plpgsql;"
                " CREATE CONSTRAINT TRIGGER late AFTER INSERT ON divisor INITIALLY DEFERRED"
                " FOR EACH ROW EXECUTE FUNCTION pg_temp.divide(); INSERT INTO divisor VALUES (0)"
            )

    row = run_between_neighbours(defer_it)
    assert (row.state, effects()) == ("failed", [0, 1, 3])
    assert row.last_error.startswith("django.db.utils.DataError: division by zero")


def test_a_commit_hook_that_raises_does_not_repeat_the_handler(run_between_neighbours, caplog):
    row = run_between_neighbours(lambda: transaction.on_commit(raising(RuntimeError("in a hook"))))
    assert (row.state, sorted(effects())) == ("delivered", [0, 1, 2, 3])
    assert "in a hook; the handler had committed, so the row is delivered" in caplog.text


@pytest.mark.parametrize(("fails", "expected"), [(False, [1]), (True, [])])
def test_an_async_handler_runs_inside_the_rows_transaction(fails, expected):
    @message_handler
    async def handle(task: Task):
        await Effect.objects.acreate(number=task.number)
        if fails:
            await sync_to_async(raising(RuntimeError()))()

    commit([Task(1)])
    dispatch()
    assert (effects(), rows.failed().exists()) == (expected, fails)


def test_what_one_handler_activates_the_next_does_not_see(settings):
    variable, seen = contextvars.ContextVar("variable", default=None), []

    @message_handler
    def handle(task: Task):
        seen.append((translation.get_language(), timezone.get_current_timezone_name(), variable.get()))
        translation.activate("fr")
        timezone.activate("Asia/Tokyo")
        variable.set("leaked")

    commit(map(Task, range(3)))
    dispatch()
    assert seen == [(settings.LANGUAGE_CODE, settings.TIME_ZONE, None)] * 3


def test_what_a_handler_publishes_is_delivered_too_and_names_its_cause():
    @message_handler
    def handle(task: Task):
        commit([Job(task.number)])

    commit([Task(5)])
    dispatch()
    cause, effect = rows.delivered().order_by("id")
    assert effect.headers == {"correlation_id": str(cause.message_id), "causation_id": str(cause.message_id)}
    assert (effect.correlation_id, effects()) == (str(cause.message_id), [5])


def test_a_secret_in_an_errors_url_reaches_no_row_or_log(run_between_neighbours, caplog):
    caplog.set_level(logging.DEBUG, "dirthara_messaging")
    secret = "".join(["hunt", "er2"])
    row = run_between_neighbours(raising(OSError(f"cannot reach https://u:{secret}@pay.test/{secret}?k={secret}")))
    assert "pay.test" in row.last_error
    assert "pay.test" in caplog.text
    assert secret not in row.last_error + caplog.text


def test_control_characters_in_an_error_do_not_reach_the_log(run_between_neighbours, caplog):
    run_between_neighbours(raising(ValueError(chr(27) + "[2J")))
    assert r"ValueError: \x1b[2J" in caplog.text
    assert chr(27) + "[2J" not in caplog.text


def rename_count(version, data):
    return {"number": data["count"] * version}


def test_an_old_name_and_version_reach_todays_class(configure):
    configure(ROUTES={Job: {"TO": "local", "VERSION": 3, "ALIASES": ["old.Job"], "UPCAST": rename_count}})
    OutboxMessageFactory(name="old.Job", version=2, payload='{"count": 21}')
    OutboxMessageFactory(name="testapp.Job", version=3, payload='{"number": 1, "added_later": true}')
    dispatch()
    assert effects() == [42, 1]


def test_an_upcast_that_returns_nothing_is_blamed(configure):
    configure(ROUTES={Job: {"TO": "local", "VERSION": 2, "UPCAST": lambda version, data: None}})
    OutboxMessageFactory(name="testapp.Job")
    dispatch()
    assert "UPCAST of testapp.Job returned None" in rows.failed().get().last_error


def test_a_class_that_moves_within_its_app_keeps_its_name(configure):
    moved = dataclass(type("Job", (), {"__annotations__": {"number": int}, "__module__": "tests.testapp.old_place"}))
    with pytest.MonkeyPatch.context() as old_code:
        old_code.setattr("dirthara_messaging.registry.handlers.registrations", [])
        configure(ROUTES={moved: "local"})
        commit([moved(3)])
    configure(ROUTES={Job: "local"})
    dispatch()
    assert effects() == [3]


@pytest.mark.parametrize(("payload", "reason"), [("{}", "missing required field `number`"), ('{"num', "truncated")])
def test_an_unreadable_row_is_kept_with_its_reason_and_rows_behind_it_flow(payload, reason):
    OutboxMessageFactory(name="testapp.Job", payload=payload)
    commit([Job(1)])
    with connection.cursor() as cursor:
        cursor.execute("UPDATE dirthara_outbox_message SET headers = 'not json'")
    dispatch()
    assert reason in rows.failed().get(payload=payload).last_error
    assert effects() == [1]


@pytest.mark.parametrize("unknown", [{"name": "testapp.Newer"}, {"version": 2}, {"destination": "newer"}])
def test_a_row_that_only_newer_code_knows_waits_for_it(configure, caplog, unknown):
    waiting = OutboxMessageFactory(message=Job(1), key="k", **unknown)
    commit([Job(2)], key="k")
    commit([Job(3)])

    dispatch()
    waiting.refresh_from_db()
    assert (waiting.state, waiting.attempts, waiting.claims) == ("pending", 0, 0)
    assert (f"does not know {waiting.name} (version {waiting.version})" in caplog.text) is (
        "destination" not in unknown
    )
    assert effects() == ([2, 3] if "destination" in unknown else [3])

    configure(
        ROUTES={Job: {"TO": "local", "VERSION": 2, "ALIASES": ["testapp.Newer"]}},
        DESTINATIONS={"newer": {"TRANSPORT": "local"}},
    )
    dispatch()
    assert effects() == ([2, 3, 1] if "destination" in unknown else [3, 1, 2])


def test_a_count_of_attempts_at_its_limit_does_not_overflow():
    OutboxMessageFactory(message=Job(1), attempts=2**31 - 1)
    dispatch()
    assert rows.delivered().get().attempts == 2**31 - 1
