"""Import each installed app's `messaging` module, so that its decorators run."""

import logging
import pkgutil
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from django.apps import AppConfig, apps

from ..compat import module_has_submodule
from ..exceptions import MessagingError
from . import handlers

logger = logging.getLogger("dirthara_messaging")

# This package's name, or one of its decorators, which a project may import through a module of its own.
# A chat bot's `@bot.message_handler(...)` is not one: it has other arguments than ours.
_SIGN_OF_USE = re.compile(
    rb"dirthara_messaging|@(\w+\.)*((message|command|query)_handler\s|command_handler\(using|projection_handler\("
    rb"|message_handler\(\s*(atomic|retry_schedule|on_failed|batch_size)\b)"
)


def discover() -> None:
    for app in apps.get_app_configs():
        if module_has_submodule(app.module, "messaging"):
            _discover_in(app)


def _discover_in(app: AppConfig) -> None:
    """An unrelated app may have a `messaging` module too, which may fail to import. That must not stop start-up."""
    before = len(handlers.registrations)
    for name, error in _import_tree(f"{app.name}.messaging"):
        if isinstance(error, MessagingError) or len(handlers.registrations) > before or _shows_use(app):
            error.add_note(f"Raised while dirthara_messaging looked for handlers in {name}.")
            raise error
        logger.warning(
            "%s cannot be imported (%s). It is skipped, since its app does not mention dirthara_messaging.",
            name,
            type(error).__name__,
        )


def _shows_use(app: AppConfig) -> bool:
    return any(path.is_file() and _SIGN_OF_USE.search(path.read_bytes()) for path in Path(app.path).rglob("*.py"))


def _import_tree(name: str) -> Iterator[tuple[str, BaseException]]:
    """Yield each module that cannot be imported, with its error."""
    try:
        module = import_module(name)
    except (Exception, SystemExit) as error:
        yield name, error
        return
    for child in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if child.name not in ("tests", "conftest", "__main__") and not child.name.startswith("test_"):
            yield from _import_tree(f"{name}.{child.name}")
