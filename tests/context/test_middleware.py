from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass

import pytest
from django.db import transaction
from django.utils.translation import gettext_lazy

from dirthara_messaging import message_handler, outbox, publish
from dirthara_messaging.cqrs import event_bus
from dirthara_messaging.exceptions import ConfigurationError, InvalidOption, MessageTooLarge
from dirthara_messaging.testing import drain_outbox
from tests.cqrs.app.commands import Placed
from tests.cqrs.app.models import Order
from tests.support.outbox import commit, effects, rows
from tests.test_checks import findings
from tests.testapp.messages import Job

pytestmark = pytest.mark.django_db


@dataclass
class Ping:
    pass


def middleware(**hooks):
    return type("Hooks", (), hooks)


def adding(added):
    return middleware(on_publish=lambda self, message, headers: headers.update(added))


def stored_headers():
    return [row.headers for row in rows.order_by("id")]


def test_every_way_of_writing_a_row_asks_for_each_messages_headers(configure):
    configure(MIDDLEWARE=[middleware(on_publish=lambda self, message, headers: headers.update(of=repr(message)))])
    with transaction.atomic():
        publish(Job(1))
        outbox.publish(Job(2), dedup_key="k")
        outbox.publish_many([Job(3), Job(4)])
        event_bus.dispatch(Ping())
        order = Order(sku="tea")
        order.record_event(Placed())
        order.save()
    assert stored_headers() == [{"of": repr(each)} for each in (*map(Job, range(1, 5)), Ping(), Placed())]


def test_the_callers_header_wins_and_none_is_no_header(configure):
    first = adding({"a": "first", "b": "first", "c": "first", "lazy": gettext_lazy("text"), "unset": None})
    configure(MIDDLEWARE=[first, adding({"b": "second", "c": "second"})])
    commit([Job(1)], headers={"c": "caller"})
    assert stored_headers() == [{"a": "first", "b": "second", "c": "caller", "lazy": "text"}]


@pytest.mark.parametrize(
    ("added", "error", "text"),
    [
        ({"user": 7}, InvalidOption, r"Hooks.on_publish\(\) set the header 'user', .* Use str\(\)"),
        ({7: "x"}, InvalidOption, "set the header 7"),
        ({"big": "x" * 20_000}, MessageTooLarge, "The headers take"),
        (None, TypeError, "not iterable"),
    ],
)
def test_an_error_in_on_publish_is_the_publishers_and_comes_before_any_sql(
    configure, django_assert_num_queries, added, error, text
):
    configure(MIDDLEWARE=[adding(added)])
    with transaction.atomic(), django_assert_num_queries(0), pytest.raises(error, match=text):
        outbox.publish(Job(1))


@pytest.mark.parametrize("_", ["test case", pytest.param("commits", marks=pytest.mark.django_db(transaction=True))])
def test_the_first_is_outermost_and_encloses_the_commit_hooks(configure, _):
    steps = []

    def named(name):
        @contextmanager
        def around_handler(self, envelope):
            steps.append(f"enter {name}")
            yield
            steps.append(f"exit {name}")

        return middleware(around_handler=around_handler, in_transaction=lambda *_: steps.append(f"inside {name}"))

    @message_handler
    def handle(message: Ping) -> None:
        steps.append("handler")
        transaction.on_commit(lambda: steps.append("hook"))

    configure(MIDDLEWARE=[named("a"), named("b")], ROUTES={Ping: "local"})
    commit([Ping()])
    drain_outbox()
    assert steps == ["enter a", "enter b", "inside a", "inside b", "handler", "hook", "exit b", "exit a"]


@pytest.mark.parametrize("hook", ["around_handler", "in_transaction"])
def test_an_error_before_the_handler_is_a_failed_attempt(configure, hook):
    configure(MIDDLEWARE=[middleware(**{hook: lambda self, envelope: 1 / 0})])
    commit([Job(1)])
    with pytest.raises(ZeroDivisionError):
        drain_outbox()
    assert (effects(), rows.get().attempts, rows.delivered().count()) == ([], 1, 0)

    configure(MIDDLEWARE=[])
    drain_outbox(advance=1)
    assert effects() == [1]


@pytest.mark.django_db(transaction=True)
def test_an_error_after_the_commit_does_not_repeat_the_handler(configure):
    @contextmanager
    def around_handler(self, envelope):
        yield
        raise KeyError("late")

    configure(MIDDLEWARE=[middleware(around_handler=around_handler)])
    commit([Job(1)])
    with pytest.raises(KeyError, match="late"):
        drain_outbox()
    drain_outbox(advance=100)
    assert (effects(), rows.delivered().count()) == ([1], 1)


def test_a_hook_cannot_swallow_the_handlers_error(configure):
    configure(MIDDLEWARE=[middleware(around_handler=lambda self, envelope: suppress(BaseException))])
    commit([Job(1, "fail 1")])
    with pytest.raises(RuntimeError, match="scripted"):
        drain_outbox()
    assert (effects(), rows.delivered().count()) == ([], 0)
    drain_outbox(advance=1)
    assert effects() == [1]


def test_around_handler_without_a_context_manager_names_the_remedy(configure):
    configure(MIDDLEWARE=[middleware(around_handler=lambda self, envelope: None)])
    commit([Job(1)])
    with pytest.raises(ConfigurationError, match=r"returned no context manager\. Give it a yield"):
        drain_outbox()


def generator(self, envelope):
    yield


async def coroutine(self, envelope):
    pass


async def async_generator(self, envelope):
    yield


@pytest.mark.parametrize(
    ("entry", "check_id", "text"),
    [
        ("tests.context.test_middleware.Missing", "E003", "cannot be imported"),
        (7, "E002", "a dotted path"),
        (generator, "E016", "must be a class"),
        ("django.middleware.locale.LocaleMiddleware", "E016", "belongs in Django's own MIDDLEWARE"),
        (middleware(), "E016", "has no hook"),
        (middleware(on_published=generator), "E016", 'Did you mean "on_publish"?'),
        (middleware(in_transaction=print, aroundHandler=generator), "E016", 'Did you mean "around_handler"?'),
        (middleware(on_publish=None), "E016", "must be a method"),
        (middleware(on_publish=lambda self, message: None), "E016", "must take the arguments (message, headers)"),
        (middleware(around_handler=generator), "E016", "Decorate it with @contextlib.contextmanager"),
        (middleware(around_handler=contextmanager(lambda self: (yield))), "E016", "the arguments (envelope)"),
        (middleware(around_handler=asynccontextmanager(async_generator)), "E016", "is async"),
        (middleware(in_transaction=coroutine), "E016", "is async"),
        (middleware(in_transaction=contextmanager(generator)), "E016", "Remove the yield"),
    ],
)
def test_a_check_finds_wrong_middleware_and_publishing_refuses_it(configure, entry, check_id, text):
    configure(MIDDLEWARE=[entry])
    assert [found for found, message in findings() if text in message] == [check_id]
    with pytest.raises(ConfigurationError):
        commit([Job(1)])


def test_headers_that_on_publish_returns_are_not_lost_in_silence(configure):
    configure(MIDDLEWARE=[middleware(on_publish=lambda self, message, headers: headers | {"user": "7"})])
    with pytest.raises(ConfigurationError, match="Set them in the dict that it is given"):
        commit([Job(1)])
