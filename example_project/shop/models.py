import uuid
from decimal import Decimal

from django.db import models

from dirthara_messaging.cqrs import AggregateRoot


class Product(models.TextChoices):
    TEA = "tea", "Jasmine tea"
    MUG = "mug", "Stoneware mug"
    POT = "pot", "Cast-iron teapot"


PRICES: dict[str, Decimal] = {
    Product.TEA: Decimal("7.50"),
    Product.MUG: Decimal("12.00"),
    Product.POT: Decimal("48.00"),
}


class Status(models.TextChoices):
    UNPAID = "unpaid"
    PAID = "paid"
    SHIPPED = "shipped"
    REFUNDED = "refunded"


class Order(AggregateRoot, models.Model):
    reference = models.UUIDField(default=uuid.uuid4, unique=True, editable=False)
    email = models.EmailField()
    product = models.CharField(max_length=20, choices=Product)
    quantity = models.PositiveSmallIntegerField()
    total = models.DecimalField(max_digits=10, decimal_places=2)
    status = models.CharField(max_length=10, choices=Status, default=Status.UNPAID)
    reminded_at = models.DateTimeField(null=True, blank=True)
    receipt_sent_at = models.DateTimeField(null=True, blank=True)

    def __str__(self) -> str:
        return f"order {self.pk}"


class OrderSummary(models.Model):
    """Written by the projection alone."""

    reference = models.UUIDField(unique=True)
    description = models.CharField(max_length=100)
    total = models.DecimalField(max_digits=10, decimal_places=2)

    class Meta:
        verbose_name_plural = "order summaries"

    def __str__(self) -> str:
        return self.description
