"""Which rows a list's query string asks for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django import forms
from django.db.models import Q
from django.utils.translation import gettext as _

from ..exceptions import InvalidOption
from ..outbox.databases import outbox_aliases, require_outbox_alias
from ..outbox.operations import parse_time, with_correlation_id, with_key
from .errors import SUMMARY_LENGTH, with_error
from .states import ANY, SITUATIONS, Situation


@dataclass(frozen=True)
class Selection:
    """Each field is a parameter of the list."""

    database: str
    state: str = ""
    destination: str = ""
    name: str = ""
    key: str = ""
    error: str = ""
    q: str = ""
    # On `due_at`, which is when a row was delivered, failed or is due: from `since`, and before `until`.
    since: datetime | None = None
    until: datetime | None = None

    @classmethod
    def parse(cls, query: Mapping[str, Any]) -> "Selection":
        form = _Form(query)
        if not form.is_valid():
            raise InvalidOption(" ".join(f"{name}: {errors[0]}" for name, errors in form.errors.items()))
        selection = cls(**form.cleaned_data)
        if selection.since and selection.until and selection.since >= selection.until:
            raise InvalidOption(_("The time range ends before it begins. Swap its two times."))
        return selection

    @property
    def situation(self) -> Situation:
        return SITUATIONS.get(self.state, ANY)

    def end(self, now: datetime) -> datetime | None:
        """A range such as "the past hour" leaves out next week's scheduled rows."""
        return self.until or (now if self.since and self.since < now else None)

    def condition(self, now: datetime) -> Q:
        terms = [
            self.state and self.situation.condition(now),
            self.destination and Q(destination=self.destination),
            self.name and Q(name=self.name),
            self.key and with_key(self.key),
            self.error and with_error(self.error),
            self.q and matching(self.q),
            self.since and Q(due_at__gte=self.since),
            self.end(now) and Q(due_at__lt=self.end(now)),
        ]
        return Q(*filter(None, terms))


def matching(search: str) -> Q:
    """A message id, a correlation id or a key. Spaces around a key may be part of it or an accident."""
    return with_correlation_id(search) | with_key(search, search.strip())


class _Parsed(forms.CharField):
    def __init__(self, parse: Callable[[str], object], *, strip: bool = True) -> None:
        super().__init__(required=False, strip=strip)
        self.parse = parse

    def clean(self, value: Any) -> Any:
        try:
            return self.parse(super().clean(value))
        except InvalidOption as error:
            raise forms.ValidationError(str(error)) from None


def _state(text: str) -> str:
    if text and text.lower() not in SITUATIONS:
        raise InvalidOption(_("Choose one of %(states)s.") % {"states": ", ".join(SITUATIONS)})
    return text.lower()


class _Form(forms.Form):
    database = _Parsed(lambda text: require_outbox_alias(text) if text else outbox_aliases()[0])
    state = _Parsed(_state)
    destination = forms.CharField(required=False)
    name = forms.CharField(required=False)
    key = forms.CharField(required=False, strip=False)
    error = forms.CharField(required=False, strip=False, max_length=SUMMARY_LENGTH + 10)
    q = _Parsed(lambda text: text if text.strip() else "", strip=False)
    since = _Parsed(lambda text: parse_time(text) if text else None)
    until = _Parsed(lambda text: parse_time(text) if text else None)


PARAMETERS = tuple(_Form.base_fields)
