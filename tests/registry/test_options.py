"""The options of a handler, and lists, as start-up reads them."""

from collections.abc import Sequence
from datetime import timedelta

import pytest

from dirthara_messaging import Snooze, message_handler
from dirthara_messaging.cqrs import command_handler, projection_handler
from dirthara_messaging.exceptions import ConfigurationError, InvalidHandler, InvalidOption
from dirthara_messaging.registry import get_catalog
from dirthara_messaging.registry.handlers import COMMAND, handlers_by_destination, handlers_of
from dirthara_messaging.transports import Envelope
from tests.destinations.samples import Note, Task


def one(task: Task): ...
def another(task: Task): ...
def many(tasks: list[Task]): ...
def quoted(messages: "Sequence[Task | Note]", envelopes: "list[Envelope]"): ...
def bare(tasks: list): ...
def many_with_one_envelope(tasks: list[Task], envelope: Envelope): ...
def one_with_many_envelopes(task: Task, envelopes: list[Envelope]): ...
def refund(task, envelope, error): ...
def refund_many(tasks: list[Task], envelopes, error): ...


def test_options_are_read_as_settings_are_and_the_function_is_returned():
    decorate = message_handler(atomic="False", retry_schedule=["1", timedelta(minutes=1)], batch_size=" 50 ")
    assert decorate(quoted) is quoted
    (handler,) = get_catalog().handlers["local"][Note]
    assert (handler.takes_list, handler.takes_envelope, handler.classes) == (True, True, (Task, Note))
    assert (handler.options.atomic, handler.options.retry_schedule, handler.options.batch_size) == (False, (1, 60), 50)


@pytest.mark.parametrize(
    ("target", "options", "remedy"),
    [
        (one, {"batch_size": 10}, r"one has a batch_size, but takes one message. Annotate 'task' as list\[Task\]"),
        (many, {"batch_size": 0}, "batch_size of .*many must be a whole number from 1"),
        (many, {"batch_size": True}, "batch_size of .*many must be a whole number"),
        (one, {"atomic": "never"}, "atomic of .*one must be True or False"),
        (one, {"retry_schedule": 60}, "retry_schedule of .*one must be a list"),
        (one, {"retry_schedule": [1, -1]}, "retry_schedule of .*one must be a list in which each item is"),
        (one, {"on_failed": "refund"}, "on_failed of .*one must be the function itself"),
        (one, {"on_failed": another}, "another must take the message, the Envelope and the error's text"),
        (many, {"on_failed": refund_many}, "refund_many is an on_failed, which gets one message at a time"),
        (bare, {}, r"bare must annotate .* as in list\["),
        (many_with_one_envelope, {}, r"annotate 'envelope' as list\[Envelope\]"),
        (one_with_many_envelopes, {}, "annotate 'envelopes' as Envelope"),
    ],
)
@pytest.mark.parametrize("decorator", [message_handler, lambda **options: projection_handler("totals", **options)])
def test_what_makes_no_sense_stops_start_up_and_names_the_remedy(decorator, target, options, remedy):
    with pytest.raises(InvalidHandler, match=remedy):  # noqa: PT012
        decorator(**options)(target)
        handlers_by_destination()


def test_a_projection_is_always_atomic():
    with pytest.raises(InvalidHandler, match="Remove atomic=False"):
        projection_handler("totals", atomic=False)(one)


@pytest.mark.parametrize("options", [{"retry_schedule": []}, {"on_failed": refund}])
def test_of_a_projections_handlers_for_one_event_only_one_decides_about_its_failures(options):
    for target in (one, another):
        projection_handler("totals", **options)(target)
    with pytest.raises(InvalidHandler, match="Keep it on one of them"):
        handlers_by_destination()


def test_a_command_handler_takes_no_list():
    command_handler(many)
    with pytest.raises(InvalidHandler, match="cannot handle"):
        handlers_of(COMMAND)


def test_a_name_must_leave_room_for_its_on_failed_rows(configure):
    message_handler(one, on_failed=refund)
    configure(ROUTES={Task: {"TO": "local", "NAME": "n" * 189}})
    with pytest.raises(ConfigurationError, match="at most 188 characters"):
        get_catalog()


@pytest.mark.parametrize("nonsense", [-1, float("nan"), float("inf"), 10**400, "soon", None, True, timedelta(-1)])
def test_a_snooze_refuses_nonsense(nonsense):
    with pytest.raises(InvalidOption, match=r"as in Snooze\(30\)"):
        Snooze(nonsense)


def test_a_snooze_takes_a_number_as_text():
    assert Snooze(" 30 ").seconds == 30
