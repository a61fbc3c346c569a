from uuid import UUID, uuid4

from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from dirthara_messaging.cqrs import command_bus, query_bus
from dirthara_messaging.exceptions import IdempotencyConflict, ResultUnavailable

from .forms import OrderForm
from .messages import PayOrder, PlaceOrder, RecentOrders
from .models import Order, OrderSummary, Status
from .services import CardDeclined


def new_order(request: HttpRequest) -> HttpResponse:
    # The request id goes in the form's address. A hidden field would get a new id when Back fetches the form again.
    return redirect("order-form", uuid4())


def order_form(request: HttpRequest, request_id: UUID) -> HttpResponse:
    form = OrderForm(request.POST if request.method == "POST" else None)
    if form.is_valid():
        try:
            order = command_bus.dispatch(PlaceOrder(request_id, **form.cleaned_data))
        except CardDeclined as error:
            form.add_error(None, str(error))
        except IdempotencyConflict:
            # The customer went back and changed a form that had been sent.
            form.add_error(None, "This form already placed an order. Send it again to place another.")
            request_id = uuid4()
        except ResultUnavailable:
            form.add_error(None, "The order that this form placed was deleted. Send it again to place a new one.")
            request_id = uuid4()
        else:
            return redirect("order-detail", order.reference)
    context = {"form": form, "request_id": request_id, "summaries": query_bus.ask(RecentOrders())}
    return render(request, "shop/order_form.html", context)


def order_detail(request: HttpRequest, reference: UUID, error: str = "") -> HttpResponse:
    order = get_object_or_404(Order, reference=reference)
    if order.status == Status.UNPAID:
        is_waiting = not order.reminded_at
    else:
        is_waiting = order.status == Status.PAID or not order.receipt_sent_at
    is_waiting = is_waiting or not OrderSummary.objects.filter(reference=reference).exists()
    context = {"order": order, "is_waiting": is_waiting, "error": error, "summaries": query_bus.ask(RecentOrders())}
    return render(request, "shop/order_detail.html", context)


@require_POST
def pay(request: HttpRequest, reference: UUID) -> HttpResponse:
    try:
        command_bus.dispatch(PayOrder(reference))
    except Order.DoesNotExist:
        raise Http404 from None
    except CardDeclined as error:
        return order_detail(request, reference, str(error))
    return redirect("order-detail", reference)
