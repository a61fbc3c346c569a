"""Read the arguments of @message_handler and @projection_handler, as the settings of the same names are read."""

from typing import Any, TypeVar

from ..conf import values
from ..conf.parse import POLICY
from ..exceptions import InvalidHandler
from .callables import OnFailed, Options

_T = TypeVar("_T")


def read_options(place: str, atomic: object, retry_schedule: object, on_failed: Any, batch_size: object) -> Options:
    """`place` names the handler."""

    def read(name: str, value: object, reader: values.Reader[_T]) -> _T:
        try:
            return reader(value)
        except values.Expected as expected:
            raise InvalidHandler(f"The {name} of {place} must be {expected}.") from None

    if on_failed is not None and not callable(on_failed):
        raise InvalidHandler(f"The on_failed of {place} must be the function itself. Define it above the handler.")
    return Options(
        read("option atomic", atomic, values.boolean),
        None if retry_schedule is None else read("retry_schedule", retry_schedule, POLICY["RETRY_SCHEDULE"]),
        None if on_failed is None else OnFailed(on_failed),
        None if batch_size is None else read("batch_size", batch_size, POLICY["BATCH_SIZE"]),
    )
