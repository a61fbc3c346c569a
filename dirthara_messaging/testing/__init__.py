"""Helpers for the tests of projects that use the outbox."""

from typing import TYPE_CHECKING

from ..lazy import lazy_exports
from .fakes import FakeMessagePublisher, PublishCall, fake_messages

__all__ = ["FakeMessagePublisher", "PublishCall", "drain_outbox", "fake_messages"]

if TYPE_CHECKING:
    from .drain import drain_outbox
else:
    __getattr__ = lazy_exports(globals(), drain_outbox=".drain")
