import uuid

from django import forms

from .models import PRICES, Product


class OrderForm(forms.Form):
    # Made when the form is shown, so that every submission of that one page carries the same id.
    request_id = forms.UUIDField(initial=uuid.uuid4, widget=forms.HiddenInput)
    email = forms.EmailField(max_length=254)
    product = forms.ChoiceField(choices=[(each.value, f"{each.label}, {PRICES[each]}") for each in Product])
    quantity = forms.IntegerField(min_value=1, max_value=99, initial=1)
