"""The pytest plugin. Installing the package registers it."""

from collections.abc import Callable, Iterator
from typing import Any

import pytest

from .. import testing


@pytest.fixture
def fake_messages() -> Iterator[testing.FakeMessagePublisher]:
    """Records every message and event of the test, in place of the outbox."""
    with testing.fake_messages() as fake:
        yield fake


@pytest.fixture
def fake_publisher() -> testing.FakeMessagePublisher:
    """A FakeMessagePublisher to inject. It needs no Django."""
    return testing.FakeMessagePublisher()


@pytest.fixture
def drain_outbox(db: None) -> Callable[..., list[Any]]:
    """The function drain_outbox, with access to the database."""
    return testing.drain_outbox
