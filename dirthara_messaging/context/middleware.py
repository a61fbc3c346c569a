"""The hooks of the classes in MIDDLEWARE."""

import difflib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from django.utils.functional import Promise

from ..conf import Problems, Settings, from_settings, get_settings
from ..conf.parse import label
from ..conf.problems import Mistake
from ..envelope import Envelope
from ..exceptions import ConfigurationError, InvalidOption, dotted
from ..registry import resolve
from .schemas import get_schemas
from .shapes import fault_in_function

# Each hook's parameters.
HOOKS = {"on_publish": ("message", "headers"), "around_handler": ("envelope",), "in_transaction": ("envelope",)}
_NOTHING_TO_DO = nullcontext()


class Middleware:
    """All of the project's middleware as one. The first in the list is outermost."""

    def __init__(self, instances: Sequence[Any]) -> None:
        self._publishing, self._surrounding, inside = (
            [each for each in instances if hasattr(each, hook)] for hook in HOOKS
        )
        self._in_transaction = [each.in_transaction for each in inside]
        if schemas := get_schemas():
            self._in_transaction.insert(0, schemas.keep_schema)
        self.adds_headers = bool(self._publishing)

    def headers_for(self, message: object) -> dict[str, str]:
        headers: dict[str, str] = {}
        for each in self._publishing:
            if isinstance(result := each.on_publish(message, headers), dict) and result != headers:
                raise ConfigurationError(
                    f"{dotted(type(each))}.on_publish() returned headers, which would be lost."
                    " Set them in the dict that it is given."
                )
            headers = _as_text(headers, each)
        return headers

    def around_handler(self, envelope: Envelope) -> AbstractContextManager[None]:
        """No hook can swallow the error that passes through it."""
        return self._around_handler(envelope) if self._surrounding else _NOTHING_TO_DO

    @contextmanager
    def _around_handler(self, envelope: Envelope) -> Iterator[None]:
        with ExitStack() as stack:
            for each in self._surrounding:
                manager = each.around_handler(envelope)
                if not isinstance(manager, AbstractContextManager):
                    raise ConfigurationError(
                        f"{dotted(type(each))}.around_handler() returned no context manager."
                        " Give it a yield, and decorate it with @contextlib.contextmanager."
                    )
                manager.__enter__()
                stack.push(partial(_exit_without_swallowing, manager))
            yield

    def in_transaction(self, envelope: Envelope) -> None:
        for hook in self._in_transaction:
            hook(envelope)


def _exit_without_swallowing(manager: AbstractContextManager[object], *error: Any) -> None:
    """The handler's writes were rolled back, so its row must not count as delivered."""
    manager.__exit__(*error)


def _as_text(headers: dict[str, Any], middleware: object) -> dict[str, str]:
    """None is no header, as when no language is active."""
    for name, value in headers.items():
        if not isinstance(name, str) or not name or not (value is None or isinstance(value, str | Promise)):
            raise InvalidOption(
                f"{dotted(type(middleware))}.on_publish() set the header {name!r}, which must have text as its name"
                " and as its value. Use str()."
            )
    return {str.__str__(name): str.__str__(str(value)) for name, value in headers.items() if value is not None}


def build_middleware(settings: Settings, problems: Problems) -> list[object]:
    """An instance of each class. What is wrong with one is added to `problems`."""
    instances = []
    for reference in settings.middleware:
        if (cls := resolve(reference, ("MIDDLEWARE",), problems)) is None:
            continue
        report = partial(problems.add, Mistake.BAD_MIDDLEWARE, ("MIDDLEWARE", label(reference)))
        if not isinstance(cls, type):
            report(f"must be a class with one or more of the methods {', '.join(HOOKS)}.")
            continue
        try:
            instances.append(instance := cls())
        except Exception as error:
            report(
                f"raised {type(error).__name__} when it was built. It must take no arguments."
                " Middleware for requests belongs in Django's own MIDDLEWARE."
            )
            continue
        for fault in _faults_in(instance):
            report(fault)
    return instances


def _faults_in(instance: object) -> list[str]:
    faults = []
    methods = [name for name in dir(type(instance)) if name[0] != "_" and callable(getattr(type(instance), name, None))]
    for hook, parameters in HOOKS.items():
        if not hasattr(instance, hook):
            near = [name for name in methods if difflib.get_close_matches(name.lower(), [hook], cutoff=0.85)]
            faults += [f'has the method {name}(), which is never called. Did you mean "{hook}"?' for name in near]
        elif not callable(method := getattr(instance, hook)):
            faults.append(f"has an attribute {hook}, which must be a method.")
        elif fault := fault_in_function(method, parameters, is_context_manager=hook == "around_handler"):
            faults.append(f"has a method {hook}() that {fault}")
    if not faults and not any(hasattr(instance, hook) for hook in HOOKS):
        faults.append(f"has no hook. Give it one or more of the methods {', '.join(HOOKS)}.")
    return faults


@from_settings
def get_middleware() -> Middleware:
    problems = Problems()
    instances = build_middleware(get_settings(), problems)
    problems.raise_any()
    return Middleware(instances)
