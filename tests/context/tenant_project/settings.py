import json
import os

from tests.settings import DATABASES as _DATABASES
from tests.settings import MIDDLEWARE as _MIDDLEWARE
from tests.settings import TEMPLATES as _TEMPLATES

_HERE = "tests.context.tenant_project"

SECRET_KEY = "tests"
USE_TZ = True
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

# The notes are in the public schema too, as users often are. A handler in the wrong schema then raises no error.
SHARED_APPS = [
    "django_tenants",
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "dirthara_messaging",
    f"{_HERE}.customers",
    f"{_HERE}.notes",
]
TENANT_APPS = [f"{_HERE}.notes"]
INSTALLED_APPS = SHARED_APPS
TENANT_MODEL = "customers.Customer"
TENANT_DOMAIN_MODEL = "customers.Domain"
DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]

MIDDLEWARE = ["django_tenants.middleware.main.TenantMainMiddleware", *_MIDDLEWARE]
TEMPLATES = _TEMPLATES
ROOT_URLCONF = "tests.admin.urls"
STATIC_URL = "/static/"
ALLOWED_HOSTS = [".test"]

_default = _DATABASES["default"] | {"ENGINE": "django_tenants.postgresql_backend"}
DATABASES = {"default": _default, "replica": _default | {"TEST": {"MIRROR": "default"}}}

DIRTHARA_MESSAGING = {
    "ROUTES": {f"{_HERE}.notes.messaging.Write{kind}": "local" for kind in ("", "Async", "Loosely", "Many")},
    "RETRY_SCHEDULE": [],
}

globals().update(json.loads(os.environ.get("TEST_SETTINGS_JSON", "{}")))
