"""What stops start-up, and the system checks of the idempotency store."""

from typing import Any

from django.core.checks import CheckMessage, register

from ..conf import Problems, read_settings
from ..conf.problems import Mistake
from ..exceptions import ConfigurationError, InvalidHandler
from ..registry.handlers import COMMAND, QUERY, handlers_of
from ..schema import APP_LABEL
from .idempotency import keyed_commands
from .stores.loading import try_store
from .stores.memory import MemoryStore
from .typed import check_declared_results


def validate_handlers() -> None:
    handlers_of(COMMAND)
    handlers_of(QUERY)
    check_declared_results()
    try:
        keyed_commands()
    except InvalidHandler:
        raise
    except ConfigurationError:
        # Keys and results need CODECS. The system checks name what is wrong with the settings, all at once.
        return


@register(APP_LABEL)
def check_store(**kwargs: Any) -> list[CheckMessage]:
    problems = Problems()
    try_store(read_settings(Problems()).idempotency, problems)
    return problems.as_errors()


@register(APP_LABEL, deploy=True)
def check_deployed_store(**kwargs: Any) -> list[CheckMessage]:
    problems = Problems()
    if isinstance(try_store(read_settings(Problems()).idempotency, Problems()), MemoryStore):
        complaint = 'is "memory", which other processes cannot see and a restart forgets. Use "database".'
        problems.add(Mistake.MEMORY_STORE_DEPLOYED, ("IDEMPOTENCY", "STORE"), complaint)
    return problems.as_errors()
