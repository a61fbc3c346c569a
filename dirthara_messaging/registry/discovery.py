"""Import each installed app's `messaging` module, so that its decorators run."""

import pkgutil
from importlib import import_module

from django.apps import apps
from django.utils.module_loading import module_has_submodule


def discover() -> None:
    for app in apps.get_app_configs():
        if module_has_submodule(app.module, "messaging"):
            _import_tree(f"{app.name}.messaging")


def _import_tree(name: str) -> None:
    try:
        module = import_module(name)
    except Exception as error:
        error.add_note(f"Raised while dirthara_messaging looked for handlers in {name}.")
        raise
    # pkgutil.walk_packages would swallow an ImportError, and with it a handler.
    for child in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if child.name not in ("tests", "conftest", "__main__") and not child.name.startswith("test_"):
            _import_tree(f"{name}.{child.name}")
