"""Import what the settings name. A name from a row or a broker is never imported."""

from typing import Any

from django.utils.module_loading import import_string

from ..conf.problems import Mistake, Problems


def resolve_function(reference: Any, place: tuple[str, ...], problems: Problems) -> Any:
    found = resolve(reference, place, problems)
    if found is None or callable(found):
        return found
    problems.add(Mistake.BAD_PATH, place, "must name a function.")
    return None


def resolve(reference: Any, place: tuple[str, ...], problems: Problems) -> Any:
    """The object behind a dotted path, or None with the reason added to `problems`."""
    if not isinstance(reference, str):
        return reference
    try:
        return import_string(reference.strip())
    except (ImportError, ValueError, TypeError) as error:
        problems.add(Mistake.BAD_PATH, place, f'names "{reference}", which cannot be imported: {error}.')
        return None
