"""The package inside a project with the admin and the readiness URLs."""

from django.apps import apps
from django.conf import settings
from django.contrib import admin
from django.test import Client
from django.urls import include, path

from dirthara_messaging.schema import MESSAGE_TABLE
from dirthara_messaging.store import Store
from dirthara_messaging.store.claim import Claimer
from dirthara_messaging.store.due import Scope

from ... import settings as suite
from ...support import bulk
from ..harness.arrivals import BenchmarkError
from ..harness.clock import Stopwatch
from .outbox import NO_OP, ORDER_NAME, Outbox

urlpatterns = []


def bulk_fill(count, shape, destination="sink", **options):
    bulk.fill(count, shape, destination=destination, name=ORDER_NAME, payload_bytes=250, **options)


class Site(Outbox):
    apps = [app for app in suite.INSTALLED_APPS if not app.startswith("tests.")]
    django_settings = {
        "ROOT_URLCONF": __name__,
        **{name: getattr(suite, name) for name in ("ALLOWED_HOSTS", "MIDDLEWARE", "STATIC_URL", "TEMPLATES")},
    }

    def __init__(self, database):
        super().__init__(database, DESTINATIONS=dict.fromkeys(("sink", "other", "few"), NO_OP))
        urlpatterns[:] = [path("admin/", admin.site.urls), path("", include("dirthara_messaging.urls"))]
        self._client = Client()
        self._client.force_login(apps.get_model(settings.AUTH_USER_MODEL).objects.create_superuser("operator"))

    def timed_page(self, url, form, statuses, profile):
        with Stopwatch(profile) as watch:
            response = self._client.post(url, form) if form else self._client.get(url)
        changelist = (getattr(response, "context_data", None) or {}).get("cl")
        if response.status_code not in statuses or getattr(changelist, "problem", ""):
            raise BenchmarkError(f"{url} answered {response.status_code}. {getattr(changelist, 'problem', '')}")
        return watch.seconds

    def next_page(self, url):
        return url + self._client.get(url).context_data["cl"].next_url

    def timed_claim(self, destination, size, expected, profile):
        """A new claimer starts at the index's beginning. Its rows are replaced, so that the table stays as it is."""
        store, claimer = Store.using("default"), Claimer(Scope(destination), "benchmark", "benchmark", 30)
        with Stopwatch(profile) as watch:
            claim = claimer.claim(store, size)
        ids = claim.ids if claim else []
        if len(ids) != expected:
            raise BenchmarkError(f"A claim took {len(ids)} rows, not {expected}.")
        if ids:
            store.run(f"DELETE FROM {MESSAGE_TABLE} WHERE {store.dialect.among(ids)}")
            bulk_fill(len(ids), "due", destination, spread=0)
        return watch.seconds
