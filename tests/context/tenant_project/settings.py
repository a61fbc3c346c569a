import json
import os

from tests.settings import DATABASES as _DATABASES

_HERE = "tests.context.tenant_project"

SECRET_KEY = "tests"
USE_TZ = True
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

# The notes are in the public schema too, as users often are. A handler in the wrong schema then raises no error.
SHARED_APPS = [
    "django_tenants",
    "django.contrib.contenttypes",
    "dirthara_messaging",
    f"{_HERE}.customers",
    f"{_HERE}.notes",
]
TENANT_APPS = [f"{_HERE}.notes"]
INSTALLED_APPS = SHARED_APPS
TENANT_MODEL = "customers.Customer"
DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]

_default = _DATABASES["default"] | {"ENGINE": "django_tenants.postgresql_backend"}
DATABASES = {"default": _default, "replica": _default | {"TEST": {"MIRROR": "default"}}}

DIRTHARA_MESSAGING = {
    "ROUTES": {f"{_HERE}.notes.messaging.Write{kind}": "local" for kind in ("", "Async", "Loosely", "Many")},
    "RETRY_SCHEDULE": [],
}

globals().update(json.loads(os.environ.get("TEST_SETTINGS_JSON", "{}")))
