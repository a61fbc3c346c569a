from django.contrib import admin
from django.urls import include, path

from dirthara_messaging.admin import register

operations = admin.AdminSite(name="operations")
register(operations)

urlpatterns = [
    path("admin/", admin.site.urls),
    path("operations/", operations.urls),
    path("outbox/", include("dirthara_messaging.urls")),
]
