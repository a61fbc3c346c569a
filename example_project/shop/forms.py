from django import forms

from .models import PRICES, Product


class OrderForm(forms.Form):
    email = forms.EmailField(max_length=254)
    product = forms.ChoiceField(choices=[(each.value, f"{each.label}, {PRICES[each]}") for each in Product])
    quantity = forms.IntegerField(min_value=1, max_value=99, initial=1)
    pay_later = forms.BooleanField(required=False, label_suffix="")
