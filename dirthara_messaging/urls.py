"""Readiness probes. They need no login, so they tell no error text, name or count."""

import logging

from django.contrib.auth.decorators import login_not_required
from django.db import connections, transaction
from django.http import HttpRequest, JsonResponse
from django.urls import path
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe

from . import compat
from .store.databases import require_installed
from .text import printable

# Before the models load, as Django's own error for them speaks of an app_label instead.
require_installed()

from .operations.readiness import CHECKS, Kind, check_readiness  # noqa: E402

logger = logging.getLogger("dirthara_messaging")


@login_not_required
@never_cache
@require_safe
def ready(request: HttpRequest, *, with_backlog: bool = False) -> JsonResponse:
    report = check_readiness()
    for finding in report.findings:
        if finding.check.kind is Kind.PROCESS:
            logger.warning("Not ready (%s): %s", finding.check.code, printable(finding.detail))
    response = JsonResponse(
        {"status": report.status, "checks": {check.name: report.outcome(check) for check in CHECKS}},
        status=200 if (report.is_ready if with_backlog else report.can_work) else 503,
    )
    # Or each 503 would be logged and mailed, as often as the probe comes.
    compat.skip_error_log(response)
    return response


# With ATOMIC_REQUESTS, a database that is down would raise before the view could say so.
for _alias in connections:
    ready = transaction.non_atomic_requests(_alias)(ready)

app_name = "dirthara_messaging"
urlpatterns = [
    path("ready/", ready, name="ready"),
    path("ready/backlog/", ready, {"with_backlog": True}, name="ready-backlog"),
]
