import subprocess
import sys
from abc import ABC, abstractmethod
from typing import Protocol

import pytest

from dirthara_messaging import MessagePublisher, MessageRouter, RoutingMessagePublisher, exceptions
from dirthara_messaging.exceptions import DuplicateRoute, InvalidMessageType, RouteNotFound
from dirthara_messaging.testing import FakeMessagePublisher
from tests.support.processes import ROOT


class Invoice:
    pass


class CreditNote(Invoice):
    pass


class Abstract(ABC):
    @abstractmethod
    def total(self): ...


class Shaped(Protocol):
    def total(self): ...


@pytest.fixture
def router():
    return RoutingMessagePublisher()


def test_the_router_implements_both_contracts(router):
    assert isinstance(router, MessagePublisher)
    assert isinstance(router, MessageRouter)


def test_the_same_object_is_passed_on_once(router):
    target, other, message = FakeMessagePublisher(), FakeMessagePublisher(), Invoice()
    router.route(Invoice, target)
    router.route(CreditNote, other)

    assert router.publish(message) is None
    assert target.published == [message]
    assert other.published == []


def test_a_subclass_is_unrouted(router):
    router.route(Invoice, FakeMessagePublisher())
    with pytest.raises(RouteNotFound, match="CreditNote has no route"):
        router.publish(CreditNote())


def test_a_second_route_is_refused_and_the_first_stays(router):
    first = FakeMessagePublisher()
    router.route(Invoice, first)
    with pytest.raises(DuplicateRoute, match="Invoice"):
        router.route(Invoice, FakeMessagePublisher())
    router.publish(Invoice())
    assert first.has_published(Invoice)


@pytest.mark.parametrize("candidate", [Invoice(), "shop.Invoice", None, list[int], Abstract, Shaped])
def test_only_a_concrete_class_can_be_routed(router, candidate):
    with pytest.raises(InvalidMessageType):
        router.route(candidate, FakeMessagePublisher())


def test_the_targets_error_passes_through(router):
    class Broken:
        def publish(self, message):
            raise KeyError("its own")

    router.route(Invoice, Broken())
    with pytest.raises(KeyError, match="its own"):
        router.publish(Invoice())


def test_every_error_is_a_messaging_error():
    errors = [value for value in vars(exceptions).values() if isinstance(value, type) and issubclass(value, Exception)]
    assert RouteNotFound in errors
    assert all(issubclass(error, exceptions.MessagingError) for error in errors)


def run_python(code):
    return subprocess.run([sys.executable, "-I", "-c", code], cwd=ROOT, capture_output=True, text=True, env={})


def test_the_core_and_the_fake_work_without_django():
    result = run_python(
        "import sys; sys.path.insert(0, '.'); sys.modules['django'] = None\n"
        "from dirthara_messaging import RoutingMessagePublisher, exceptions\n"
        "from dirthara_messaging.testing import FakeMessagePublisher\n"
        "router, fake = RoutingMessagePublisher(), FakeMessagePublisher()\n"
        "router.route(int, fake); router.publish(7); print(fake.published)"
    )
    assert (result.stdout, result.stderr) == ("[7]\n", "")


def test_public_names_import_before_django_is_configured_and_load_no_optional_package():
    result = run_python(
        "import sys; sys.path.insert(0, '.')\n"
        "from dirthara_messaging import *\n"
        "from dirthara_messaging import outbox, signals\n"
        "from dirthara_messaging.cqrs import *\n"
        "from dirthara_messaging.transports import *\n"
        "from dirthara_messaging.testing import *\n"
        "optional = 'redis pika confluent_kafka urllib3 prometheus_client opentelemetry factory pydantic pytest'\n"
        "print(set(optional.split()) & set(sys.modules))"
    )
    assert (result.stdout, result.stderr) == ("set()\n", "")
