"""The query bus: one handler, at once, with no transaction."""

from inspect import iscoroutinefunction
from typing import Any, TypeVar, overload

from asgiref.sync import sync_to_async

from ..registry import Handler
from ..registry.catalog import unhandled
from ..registry.handlers import QUERY, handlers_of
from .typed import Query

_Result = TypeVar("_Result")


class QueryBus:
    # The overloads are those of CommandBus.
    @overload
    def ask(self, query: Query[_Result]) -> _Result: ...
    @overload
    def ask(self, query: Query[object]) -> object: ...  # type: ignore[overload-cannot-match]
    @overload
    def ask(self, query: object) -> Any: ...
    def ask(self, query: object) -> Any:
        """Return what the query's handler returns."""
        return _handler_of(query).call(query)

    @overload
    async def aask(self, query: Query[_Result]) -> _Result: ...
    @overload
    async def aask(self, query: Query[object]) -> object: ...  # type: ignore[overload-cannot-match]
    @overload
    async def aask(self, query: object) -> Any: ...
    async def aask(self, query: object) -> Any:
        handler = _handler_of(query)
        if iscoroutinefunction(handler.function):
            return await handler.start(query)
        return await sync_to_async(handler.call)(query)


def _handler_of(query: object) -> Handler:
    registration = handlers_of(QUERY).get(type(query))
    if registration is None:
        raise unhandled(QUERY, query)
    return registration.handler


query_bus = QueryBus()
