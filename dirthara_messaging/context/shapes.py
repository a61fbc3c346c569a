"""Find a project's function that would do nothing, or fail, each time it is called."""

import inspect
from collections.abc import Callable, Sequence


def fault_in_function(
    function: Callable[..., object], parameters: Sequence[str], *, is_context_manager: bool = False
) -> str | None:
    """The end of a sentence about the function, with its remedy. None if nothing is wrong."""
    inner = inspect.unwrap(function)
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(inner):
        return "is async. Make it a plain function, which also serves async code."
    if is_context_manager and inspect.isgeneratorfunction(function):
        return "is a generator. Decorate it with @contextlib.contextmanager."
    if not is_context_manager and inspect.isgeneratorfunction(inner):
        return "has a yield, so its code would never run. Remove the yield."
    try:
        inspect.signature(function, follow_wrapped=is_context_manager).bind(*parameters)
    except TypeError:
        return f"must take {'the arguments (' + ', '.join(parameters) + ')' if parameters else 'no arguments'}."
    except ValueError:
        # Some built-in functions do not tell what they take.
        pass
    return None
