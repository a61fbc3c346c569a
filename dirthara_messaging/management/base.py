"""What every command shares: one-line errors, and arguments as people type them."""

from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import Any, TypeVar

from django.core.management.base import BaseCommand, CommandError
from django.db import Error

from ..conf.values import Expected, Reader
from ..context.schemas import active_schema
from ..exceptions import MessagingError
from ..text import describe, printable

_T = TypeVar("_T")


class MessagingCommand(BaseCommand):
    # Under django-tenants. Only for a command that reads no rows but `filters.visible_rows`.
    runs_in_tenant_schema = False

    def execute(self, *args: Any, **options: Any) -> str | None:
        try:
            if not self.runs_in_tenant_schema and (schema := active_schema()):
                raise CommandError(
                    f"This command covers all tenants, so it cannot run in the schema {schema!r}."
                    " Run it once in the public schema, without tenant_command."
                )
            return super().execute(*args, **options)
        except MessagingError as error:
            raise CommandError("\n".join(map(printable, str(error).splitlines()))) from error
        except Error as error:
            summary = describe(error).partition("\n")[0]
            raise CommandError(f"The database failed: {summary}") from error


def argument(read: Reader[_T]) -> Callable[[str], _T]:
    """An argparse type from one of the settings' readers."""

    def parse(text: str) -> _T:
        try:
            return read(text)
        except Expected as expected:
            raise ArgumentTypeError(f"{text!r} is not {expected}") from None

    return parse
