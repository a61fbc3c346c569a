"""What the real sentry-sdk, the log and the row get of a handler's error."""

import json
import logging
import traceback

import httpx
import pytest
import sentry_sdk
from django.db import transaction
from sentry_sdk.integrations.dedupe import DedupeIntegration
from sentry_sdk.integrations.logging import EventHandler
from sentry_sdk.transport import Transport

from dirthara_messaging import message_handler
from dirthara_messaging.exceptions import RetryLater
from dirthara_messaging.text.safe_errors import safe_error
from tests.support.commands import manage
from tests.support.outbox import commit, rows
from tests.transports.helpers import SIGNING_SECRET
from tests.transports.servers import Endpoint

pytestmark = pytest.mark.django_db(transaction=True)

# In two parts, because Sentry also gets the lines of source around each frame.
SECRET = "hunter" + str(2)
URL = f"https://api.example/a?id='7'&token={SECRET}"


class Call:
    pass


class InMemory(Transport):
    def __init__(self):
        super().__init__()
        self.events = []

    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            self.events.append(event)


@pytest.fixture(params=["alone", "with log events"])
def events(request):
    """Without the other integrations, which would patch Django and the standard library for the whole test run."""
    transport, handler, logger = InMemory(), EventHandler(logging.ERROR), logging.getLogger("dirthara_messaging")
    client = sentry_sdk.Client(transport=transport, default_integrations=False, integrations=[DedupeIntegration()])
    sentry_sdk.get_global_scope().set_client(client)
    if request.param == "with log events":
        logger.addHandler(handler)
    yield transport.events
    logger.removeHandler(handler)
    sentry_sdk.get_global_scope().set_client(None)
    client.close()


@pytest.fixture
def dispatch(configure):
    def dispatch(action, schedule=(3_600,)):
        @message_handler
        def handle(message: Call) -> None:
            action()

        configure(ROUTES={f"{__name__}.Call": "local"}, RETRY_SCHEDULE=list(schedule))
        commit([Call()])
        return manage("outbox_dispatch", "--once")

    return dispatch


def call_api():
    with httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(500))) as client:
        client.get(URL).raise_for_status()


def levels(caplog):
    return [record.levelname for record in caplog.records if hasattr(record, "attempt")]


def test_the_first_failure_arrives_with_its_type_and_frames_and_no_secret(events, dispatch, caplog):
    dispatch(call_api)

    (event,) = events
    (error,) = event["exception"]["values"]
    assert (error["module"], error["type"]) == ("httpx", "HTTPStatusError")
    assert "'https://api.example/***'" in error["value"]
    ours, theirs = error["stacktrace"]["frames"][-2:]
    assert (ours["module"], ours["function"], theirs["function"]) == (__name__, "call_api", "raise_for_status")
    assert ours["context_line"].strip() == "client.get(URL).raise_for_status()"
    row = rows.get()
    assert (row.state, str(row.message_id) in json.dumps(event)) == ("pending", True)
    assert "in call_api" in caplog.text
    assert SECRET not in json.dumps(event) + caplog.text + row.last_error


def test_causes_groups_and_notes_are_redacted_too(events, dispatch, caplog):
    def fail():
        try:
            call_api()
        except httpx.HTTPError as error:
            (other := KeyError("k")).add_note(json.dumps(URL).replace("/", "\\/"))
            raise ExceptionGroup(URL, [other]) from error

    dispatch(fail)

    (event,) = events
    types = {error["type"] for error in event["exception"]["values"]}
    assert types == {
        "ExceptionGroup",
        "KeyError",
        "HTTPStatusError",
    }
    formatted = "".join(traceback.format_exception(caplog.records[-1].exc_info[1]))
    assert "in call_api" in formatted
    assert SECRET not in json.dumps(event) + caplog.text + formatted + rows.get().last_error


def test_an_error_without_a_secret_keeps_its_variables(events, dispatch):
    def divide(by=0):
        return 1 / by

    dispatch(divide)
    assert events[0]["exception"]["values"][0]["stacktrace"]["frames"][-1]["vars"] == {"by": "0"}


def test_the_first_and_the_last_attempt_are_errors(events, dispatch, caplog):
    dispatch(call_api, schedule=[0, 0])
    assert (levels(caplog), len(events)) == (["ERROR", "WARNING", "ERROR"], 2)


def test_asking_for_a_later_try_is_no_error(events, dispatch, caplog):
    def later():
        raise RetryLater(60)

    dispatch(later)
    assert (levels(caplog), events) == (["WARNING"], [])


def test_a_hook_that_raises_after_the_commit_is_an_error(events, dispatch, caplog):
    dispatch(lambda: transaction.on_commit(call_api))
    assert (levels(caplog), len(events), rows.get().state) == (["ERROR"], 1, "delivered")


def test_a_webhooks_refusal_shows_none_of_its_options(events, configure):
    with Endpoint() as endpoint:
        endpoint.respond = lambda request: request.answer(500)
        options = {"secret_url": f"{endpoint.url}/{SECRET}", "secret": SIGNING_SECRET, "headers": {"X-Shop": SECRET}}
        configure(
            ROUTES={f"{__name__}.Call": "hook"}, DESTINATIONS={"hook": {"TRANSPORT": "webhook", "OPTIONS": options}}
        )
        commit([Call()])
        manage("outbox_dispatch", "--once")
    (event,) = events
    assert SECRET not in json.dumps(event)
    assert SIGNING_SECRET not in json.dumps(event)


def test_a_url_in_a_line_of_source_stays_out_of_the_log(dispatch, caplog):
    dispatch(lambda: int("https://api.example/in-the-source"))
    assert "in <lambda>" in caplog.text
    assert "in-the-source" not in caplog.text + rows.get().last_error


def test_errors_that_loop_or_cannot_be_printed_are_copied():
    class Broken(Exception):
        def __str__(self):
            raise SystemError

    first, second = ValueError(URL), Broken()
    first.__context__, second.__context__ = second, first
    copy = safe_error(first)
    assert (type(copy.__context__).__name__, copy.__context__.__context__) == ("Broken", None)
    assert SECRET not in str(copy)
