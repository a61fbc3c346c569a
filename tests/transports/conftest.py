from contextlib import ExitStack

import pytest

from .servers import Endpoint, KafkaMock
from .streams import KafkaTopic, RabbitQueue, RedisStream

BROKERS = [pytest.param(name, marks=pytest.mark.service(name)) for name in ("redis", "rabbitmq", "kafka")]


@pytest.fixture
def enter():
    """Enter a context manager until the test ends."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture(params=BROKERS)
def stream(request, enter):
    if request.param == "kafka":
        return enter(KafkaTopic(enter(KafkaMock()).address))
    return enter(RedisStream() if request.param == "redis" else RabbitQueue())


@pytest.fixture
def endpoint(enter):
    return enter(Endpoint())
