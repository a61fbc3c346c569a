from uuid import UUID, uuid4

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render

from dirthara_messaging.cqrs import command_bus, query_bus
from dirthara_messaging.exceptions import IdempotencyConflict

from .forms import OrderForm
from .messages import PlaceOrder, RecentOrders
from .models import Order
from .services import CardDeclined


def order_form(request: HttpRequest) -> HttpResponse:
    form = OrderForm(request.POST if request.method == "POST" else None)
    if form.is_valid():
        try:
            order = command_bus.dispatch(PlaceOrder(**form.cleaned_data))
        except CardDeclined as error:
            form.add_error(None, str(error))
        except IdempotencyConflict:
            # The customer went back and changed a form that had been sent.
            form = OrderForm(request.POST.dict() | {"request_id": uuid4()})
            form.add_error(None, "This form already placed an order. Send it again to place another.")
        else:
            return redirect("order-detail", order.reference)
    return render(request, "shop/order_form.html", {"form": form, "summaries": query_bus.ask(RecentOrders())})


def order_detail(request: HttpRequest, reference: UUID) -> HttpResponse:
    order = get_object_or_404(Order, reference=reference)
    return render(request, "shop/order_detail.html", {"order": order, "summaries": query_bus.ask(RecentOrders())})
