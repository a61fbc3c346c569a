"""Copy an exception for logs and error trackers. The copy has the same type name and frames, and no secret."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from traceback import walk_tb
from types import FrameType, FunctionType, TracebackType

from . import full_traceback, redact, storable

_MOST_LINKED_ERRORS = 50
_LONGEST_TRACEBACK = 100_000


def safe_error(error: BaseException, secrets: Sequence[str] = ()) -> BaseException:
    """The error itself, or a redacted copy if printing it would show a secret, a control character or a huge text."""
    trace = full_traceback(error)
    is_plain = len(trace) < _LONGEST_TRACEBACK and trace.replace("\n", "").replace("\t", "").isprintable()
    return error if is_plain and redact(trace, secrets) == trace else _copy(error, secrets, set())


def _copy(error: BaseException, secrets: Sequence[str], seen: set[int]) -> Exception:
    seen.add(id(error))

    def copies(*linked: BaseException | None) -> list[Exception]:
        return [
            _copy(each, secrets, seen)
            for each in linked
            if each is not None and id(each) not in seen and len(seen) < _MOST_LINKED_ERRORS
        ]

    cls, text = type(error), storable(redact(_text_of(error), secrets))
    if isinstance(error, BaseExceptionGroup) and (members := copies(*error.exceptions)):
        copy = _class_named(cls.__module__, cls.__qualname__, ExceptionGroup)(text, members)
    else:
        copy = _class_named(cls.__module__, cls.__qualname__, Exception)(text)
    for cause in copies(error.__cause__):
        copy.__cause__ = cause
    for context in copies(None if error.__suppress_context__ else error.__context__):
        copy.__context__ = context
    trace = None
    for frame, line in reversed(list(walk_tb(error.__traceback__))):
        trace = TracebackType(trace, _without_variables(frame), -1, line or 0)
    return copy.with_traceback(trace)


def _text_of(error: BaseException) -> str:
    with suppress(Exception):
        text = error.message if isinstance(error, BaseExceptionGroup) else str(error)
        return "\n".join([text, *map(str, getattr(error, "__notes__", ()))])
    return "<exception str() failed>"


@lru_cache(maxsize=256)
def _class_named(module: str, qualname: str, base: type[Exception]) -> type[Exception]:
    """A new class of this name. The real class, or a subclass, could build its text from a response or a request."""
    return type(qualname.rpartition(".")[2], (base,), {"__module__": module, "__qualname__": qualname})


def _never_started() -> Iterator[None]:
    yield


def _without_variables(frame: FrameType) -> FrameType:
    """Error trackers record a frame's variables, and those hold the text that was just redacted.

    Python has no constructor for frames, so this takes the frame of a generator that never starts.
    """
    source = frame.f_code
    code = _never_started.__code__.replace(co_filename=source.co_filename, co_name=source.co_name)
    empty: FrameType = FunctionType(code, {"__name__": frame.f_globals.get("__name__")})().gi_frame
    return empty
