"""The command bus: one handler, at once, in a transaction."""

from typing import Any, NamedTuple, TypeVar, overload

from asgiref.sync import sync_to_async
from django.db import DEFAULT_DB_ALIAS

from ..conf import from_settings
from ..registry import Handler
from ..registry.catalog import unhandled
from ..registry.handlers import COMMAND, handlers_of
from ..store.databases import outbox_aliases
from .idempotency import Once, keyed_commands
from .typed import Command
from .unit_of_work import UnitOfWork

_Result = TypeVar("_Result")


class Plan(NamedTuple):
    """What is needed to dispatch one command class, worked out once."""

    handler: Handler
    using: str
    once: Once | None


@from_settings
def command_plans() -> dict[type, Plan]:
    aliases, keyed = outbox_aliases(), keyed_commands()
    default = DEFAULT_DB_ALIAS if DEFAULT_DB_ALIAS in aliases else aliases[0]
    return {
        cls: Plan(each.handler, each.using or default, keyed.get(cls)) for cls, each in handlers_of(COMMAND).items()
    }


class CommandBus:
    # Without the second overload, mypy takes the third when a result is assigned to the wrong kind of list.
    @overload
    def dispatch(self, command: Command[_Result]) -> _Result: ...
    @overload
    def dispatch(self, command: Command[object]) -> object: ...  # type: ignore[overload-cannot-match]
    @overload
    def dispatch(self, command: object) -> Any: ...
    def dispatch(self, command: object) -> Any:
        """Run the command's handler and return its result. Key, writes and events commit together or not at all."""
        plan = command_plans().get(type(command))
        if plan is None:
            raise unhandled(COMMAND, command)
        handler, using, once = plan
        if once and (claim := once.claim_for(command, using)):
            return once.run(command, claim)
        with UnitOfWork(using) as unit:
            return unit.run(handler, command)

    @overload
    async def adispatch(self, command: Command[_Result]) -> _Result: ...
    @overload
    async def adispatch(self, command: Command[object]) -> object: ...  # type: ignore[overload-cannot-match]
    @overload
    async def adispatch(self, command: object) -> Any: ...
    async def adispatch(self, command: object) -> Any:
        # Django's transactions belong to a thread.
        return await sync_to_async(lambda: self.dispatch(command))()


command_bus = CommandBus()
