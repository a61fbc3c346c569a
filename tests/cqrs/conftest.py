import pytest

from dirthara_messaging import conf
from dirthara_messaging.cqrs import command_handler, handlers

from .app import commands


@pytest.fixture(autouse=True)
def _forget_command_handlers():
    before = dict(handlers.registrations)
    yield
    handlers.registrations.clear()
    handlers.registrations.update(before)
    commands.script.steps = ""
    conf.reset()


@pytest.fixture
def shop():
    """Registers the handler of PlaceOrder."""
    command_handler(commands.place_order)
