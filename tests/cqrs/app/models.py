import uuid

from django.db import models

from dirthara_messaging.cqrs import AggregateRoot


class Order(AggregateRoot, models.Model):
    sku = models.CharField(max_length=50)

    def __str__(self):
        return self.sku


class RushOrder(Order):
    pass


class Ticket(AggregateRoot, models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    order = models.ForeignKey(Order, null=True, on_delete=models.PROTECT)

    def __str__(self):
        return str(self.id)
