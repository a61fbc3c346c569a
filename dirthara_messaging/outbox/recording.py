"""What takes the place of the database while testing.fake_messages() is active."""

from typing import Any, Protocol


class Recorder(Protocol):
    def record(self, message: object, **details: Any) -> None: ...

    def cancel(self, **wanted: object) -> bool: ...


# The last one is in use.
recorders: list[Recorder] = []
