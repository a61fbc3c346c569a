"""The hooks of the classes in MIDDLEWARE."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from ..conf import Problems, from_settings, get_settings
from ..envelope import Envelope
from ..registry import resolve


class Middleware:
    """All of the project's middleware as one. The first in the list is outermost."""

    def __init__(self, instances: Sequence[object]) -> None:
        self._on_publish, self._around_handler, self._in_transaction = (
            [getattr(each, hook) for each in instances if hasattr(each, hook)]
            for hook in ("on_publish", "around_handler", "in_transaction")
        )
        self.adds_headers = bool(self._on_publish)

    def headers_for(self, message: object) -> dict[str, str]:
        headers: dict[str, str] = {}
        for hook in self._on_publish:
            hook(message, headers)
        return headers

    @contextmanager
    def around_handler(self, envelope: Envelope) -> Iterator[None]:
        with ExitStack() as stack:
            for hook in self._around_handler:
                stack.enter_context(hook(envelope))
            yield

    def in_transaction(self, envelope: Envelope) -> None:
        for hook in self._in_transaction:
            hook(envelope)


@from_settings
def get_middleware() -> Middleware:
    problems = Problems()
    classes = [resolve(reference, ("MIDDLEWARE",), problems) for reference in get_settings().middleware]
    problems.raise_any()
    return Middleware([cls() for cls in classes])
