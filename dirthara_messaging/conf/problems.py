"""Mistakes in the settings, collected so that one run of the checks names them all."""

import difflib
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from django.core.checks import CheckMessage, Error

from ..exceptions import ConfigurationError
from ..schema import APP_LABEL

SETTING = "DIRTHARA_MESSAGING"


class Mistake(StrEnum):
    """The stable ids of the system checks."""

    UNKNOWN_KEY = "E001"
    BAD_VALUE = "E002"
    BAD_PATH = "E003"
    UNKNOWN_DESTINATION = "E004"
    NAME_CLASH = "E005"
    KEY_IS_NO_FIELD = "E006"
    UNSTORABLE_TYPE = "E007"
    MISSING_EXTRA = "E008"
    NO_HANDLER = "E009"
    EXPOSED_SECRET = "E010"
    BAD_TRANSPORT = "E011"
    BAD_DATABASE = "E012"
    BAD_IDEMPOTENCY_STORE = "E013"
    MEMORY_STORE_DEPLOYED = "E014"
    BAD_TABLE = "E015"
    BAD_MIDDLEWARE = "E016"
    TABLES_IN_TENANT_SCHEMAS = "E017"


class Problem(NamedTuple):
    mistake: Mistake
    text: str


class Problems(list[Problem]):
    def add(self, mistake: Mistake, place: tuple[str, ...], complaint: str) -> None:
        steps = "".join(f'["{step}"]' for step in place)
        self.append(Problem(mistake, f"{SETTING}{steps} {complaint}"))

    def as_errors(self) -> list[CheckMessage]:
        return [Error(problem.text, id=f"{APP_LABEL}.{problem.mistake}") for problem in self]

    def raise_any(self) -> None:
        if self:
            raise ConfigurationError("\n".join(problem.text for problem in self))


def suggest(wrong: object, choices: Iterable[str]) -> str:
    """A sentence that suggests the closest valid name, or lists all valid names."""
    folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(wrong).strip().casefold(), folded, n=1)
    if nearest:
        return f'Did you mean "{folded[nearest[0]]}"?'
    return f"Use one of: {', '.join(folded.values())}."
