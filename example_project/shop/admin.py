from django.contrib import admin

from .models import Order, OrderSummary

admin.site.register(Order, list_display=["id", "email", "product", "quantity", "total", "status", "receipt_sent_at"])
admin.site.register(OrderSummary, list_display=["description", "total"])
