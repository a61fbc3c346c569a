"""Build a class that the settings name, such as a transport, from its "OPTIONS"."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from django.utils.module_loading import import_string

from ..conf.problems import Mistake, Problems, suggest
from ..conf.settings import secrets_in
from ..exceptions import dotted
from ..text import redact
from .imports import resolve


@dataclass(frozen=True)
class PluginKind:
    base: type
    # The setting that names the class.
    key: str
    # Name -> dotted path, imported only when used, as it may need an extra.
    builtins: Mapping[str, str]
    unknown_name: Mistake
    unfit: Mistake

    def build(self, reference: Any, options: Mapping[str, Any], place: tuple[str, ...], problems: Problems) -> Any:
        """An instance, or None with the reason added to `problems`."""
        if (cls := self._find(reference, (*place, self.key), problems)) is None:
            return None
        if not (isinstance(cls, type) and issubclass(cls, self.base)):
            problems.add(self.unfit, (*place, self.key), f"must name a subclass of {dotted(self.base)}.")
            return None
        if self._has_unknown_options(cls, options, place, problems):
            return None
        try:
            return cls(**options)
        except Exception as error:
            reason = redact(str(error), secrets_in(options)).rstrip(".")
            problems.add(self.unfit, (*place, "OPTIONS"), f"cannot build {cls.__name__}: {reason}.")
            return None

    def _find(self, reference: Any, place: tuple[str, ...], problems: Problems) -> Any:
        if not isinstance(reference, str) or "." in reference:
            return resolve(reference, place, problems)
        if reference not in self.builtins:
            complaint = f"is neither built in nor a dotted path. {suggest(reference, self.builtins)}"
            problems.add(self.unknown_name, place, complaint)
            return None
        try:
            return import_string(self.builtins[reference])
        except ImportError as error:
            complaint = f'needs the package {error.name}. Install dirthara-messaging with its extra "{reference}".'
            problems.add(Mistake.MISSING_EXTRA, place, complaint)
            return None

    def _has_unknown_options(
        self, cls: type, options: Mapping[str, Any], place: tuple[str, ...], problems: Problems
    ) -> bool:
        parameters = inspect.signature(cls).parameters
        if not parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return False
        unknown = [name for name in options if name not in parameters]
        for name in unknown:
            complaint = f"is no option of {cls.__name__}. {suggest(name, parameters)}"
            problems.add(self.unfit, (*place, "OPTIONS", name), complaint)
        return bool(unknown)
