import pytest

from dirthara_messaging import conf
from dirthara_messaging.cqrs import command_handler

from .app import commands


@pytest.fixture(autouse=True)
def _reset_script():
    yield
    commands.script.steps = ""
    conf.reset()


@pytest.fixture
def shop():
    """Registers the handler of PlaceOrder."""
    command_handler(commands.place_order)
