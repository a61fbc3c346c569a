"""How a local destination handles the rows of one name: with which handlers, and with which of their options."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..conf import Policy
from ..correlation import Cause, current_cause
from ..envelope import Envelope
from ..exceptions import InvalidHandler
from ..registry import Catalog, Handler
from ..schema import ON_FAILED_SUFFIX


@dataclass(frozen=True, slots=True)
class Handling:
    retry_schedule: tuple[float, ...]
    # The newest version that it knows, and how to read a payload of that or an older one.
    version: int = 1
    decode: Callable[[int, bytes], Any] = lambda version, payload: payload
    handlers: tuple[Handler, ...] = ()
    atomic: bool = True
    # The most rows in one call. Zero unless one of the handlers takes a list.
    list_size: int = 0
    has_on_failed: bool = False
    # Whether the rows are copies of failed ones, and the one handler is their on_failed.
    is_on_failed: bool = False


def handlings_at(catalog: Catalog, destination: str, policy: Policy) -> dict[str, Handling]:
    """By the name of the rows."""
    handlings: dict[str, Handling] = {}
    for cls, handlers in catalog.handlers_at(destination).items():
        if (kind := catalog.types.get(cls)) is None:
            # The checks report why.
            continue
        options = [each.options for each in handlers]
        schedules = [each.retry_schedule for each in options if each.retry_schedule is not None]
        on_failed = tuple(each.on_failed for each in options if each.on_failed)
        sizes = [each.options.batch_size or policy.batch_size for each in handlers if each.takes_list]
        handling = Handling(
            schedules[0] if schedules else policy.retry_schedule,
            kind.version,
            kind.decode,
            tuple(handlers),
            atomic=options[0].atomic,
            list_size=min(sizes, default=0),
            has_on_failed=bool(on_failed),
        )
        for name in kind.names:
            handlings[name] = handling
            if on_failed:
                handlings[name + ON_FAILED_SUFFIX] = Handling(
                    policy.retry_schedule, kind.version, kind.decode, on_failed, is_on_failed=True
                )
    return handlings


def call_with_one(handlers: Sequence[Handler], message: object, envelope: Envelope) -> None:
    for handler in handlers:
        result = handler.call(message, envelope) if handler.takes_envelope else handler.call(message)
        if result is not None:
            refuse_generator(handler, result)


def call_with_list(handlers: Sequence[Handler], messages: Sequence[object], envelopes: Sequence[Envelope]) -> None:
    """A projection may have handlers of one event beside those of a list."""
    for handler in handlers:
        if handler.takes_list:
            current_cause.set(Cause.of(envelopes[0]))
            # Lists of its own, which it may sort or empty.
            lists = (list(messages), list(envelopes)) if handler.takes_envelope else (list(messages),)
            refuse_generator(handler, handler.call(*lists))
            continue
        for message, envelope in zip(messages, envelopes, strict=True):
            current_cause.set(Cause.of(envelope))
            call_with_one([handler], message, envelope)


def refuse_generator(handler: Handler, result: object) -> None:
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise InvalidHandler(f"{handler.place} returned a generator, which ran nothing. Remove the yield.")
