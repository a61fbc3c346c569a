"""Read the list's query string, whose parameters are the fields of a Selection."""

from collections.abc import Callable, Mapping
from typing import Any

from django import forms
from django.utils.translation import gettext as _

from ..exceptions import InvalidOption
from ..operations import parse_time
from ..operations.browse import SITUATIONS, Selection
from ..operations.browse.errors import SUMMARY_LENGTH
from ..store.databases import outbox_aliases, require_outbox_alias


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


def read_selection(query: Mapping[str, Any]) -> Selection:
    form = _Form(query)
    if not form.is_valid():
        raise InvalidOption(" ".join(f"{name}: {errors[0]}" for name, errors in form.errors.items()))
    selection = Selection(**form.cleaned_data)
    if selection.since and selection.until and selection.since >= selection.until:
        raise InvalidOption(_("The time range ends before it begins. Swap its two times."))
    return selection
