from django.contrib import admin
from django.urls import include, path

from .shop import views

urlpatterns = [
    path("", views.new_order, name="new-order"),
    path("checkout/<uuid:request_id>/", views.order_form, name="order-form"),
    path("orders/<uuid:reference>/", views.order_detail, name="order-detail"),
    path("orders/<uuid:reference>/pay/", views.pay, name="order-pay"),
    path("admin/", admin.site.urls),
    path("outbox/", include("dirthara_messaging.urls")),
]
