import pytest

from dirthara_messaging import conf
from dirthara_messaging.cqrs import command_handler
from dirthara_messaging.registry import buses

from .app import commands


@pytest.fixture(autouse=True)
def _forget_command_handlers():
    before = dict(buses.registrations)
    yield
    buses.registrations.clear()
    buses.registrations.update(before)
    commands.script.steps = ""
    conf.reset()


@pytest.fixture
def shop():
    """Registers the handler of PlaceOrder."""
    command_handler(commands.place_order)
