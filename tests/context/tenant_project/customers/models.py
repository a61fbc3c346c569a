from django.db import models
from django_tenants.models import TenantMixin


class Customer(TenantMixin):
    name = models.TextField()
