"""Carry out a repair: ask first where it matters, then change the rows, log them and report."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.models import CHANGE, DELETION
from django.core.exceptions import BadRequest
from django.db import Error
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.translation import gettext, ngettext_lazy

from .. import operations
from ..exceptions import InvalidOption
from ..models import OutboxMessageQuerySet
from ..operations.browse import for_lists
from ..operations.overview import COUNT_LIMIT, Count
from ..schema import Phase
from ..store import Store
from ..store.prune import clock
from .display import Mention, number
from .links import Links
from .log import Log
from .repairs import Repair

if TYPE_CHECKING:
    from .model_admins import OutboxMessageAdmin

logger = logging.getLogger("dirthara_messaging")

# Posted fields: when the confirmation page was made, and which page the form was on.
CONFIRMED, BACK = "confirmed", "back"
ROWS_SHOWN = 10


def as_action(repair: Repair) -> Callable[..., HttpResponse | None]:
    def action(model_admin: Any, request: HttpRequest, rows: Any) -> HttpResponse | None:
        return _Request(repair, model_admin, request, rows).respond()

    action.__name__ = repair.name
    return admin.action(action, description=repair.menu, permissions=[repair.name])


class _Request:
    def __init__(
        self, repair: Repair, model_admin: "OutboxMessageAdmin", request: HttpRequest, rows: OutboxMessageQuerySet
    ) -> None:
        self.repair, self.model_admin, self.request = repair, model_admin, request
        self.rows = self.matching = rows.filter(phase__in=repair.phases)
        self.links = Links(model_admin.admin_site.name, rows.db)
        self.selected = request.POST.getlist(ACTION_CHECKBOX_NAME)
        form = model_admin.action_form()
        self.across = form.fields["select_across"].clean(request.POST.get("select_across"))

    def respond(self) -> HttpResponse:
        if CONFIRMED in self.request.POST:
            self._leave_out_newcomers()
        elif self.repair.warning and (self.repair.destroys or self.across) and (question := self._question()):
            return question
        changed = self._apply()
        return HttpResponseRedirect(self._origin(gone=self.repair.destroys and changed > 0))

    def _origin(self, *, gone: bool = False) -> str:
        back = self.request.POST.get(BACK)
        if back == "row" and not gone:
            return self.links.row(int(self.selected[0]))
        return self.links.overview() if back == "overview" else self.request.get_full_path()

    def _question(self) -> HttpResponse | None:
        now = clock(Store.using(self.rows.db))
        fitting = self.repair.operation.fitting(self.rows)
        count = Count.up_to(COUNT_LIMIT, fitting[: COUNT_LIMIT + 1].count())
        if not count:
            return None
        title = ngettext_lazy("%(action)s %(rows)s row?", "%(action)s %(rows)s rows?", "count")
        kept = ("action", "select_across", ACTION_CHECKBOX_NAME, BACK)
        context = {
            "title": title % {"action": self.repair.button, "rows": number(count), "count": count.value},
            "repair": self.repair,
            "mentions": [Mention.of(row, self.links) for row in for_lists(fitting)[:ROWS_SHOWN]],
            "has_more": count.value > ROWS_SHOWN,
            "passes_over": not self.across and count.value < len(self.selected),
            "fields": [(name, value) for name in kept for value in self.request.POST.getlist(name)]
            + [(CONFIRMED, now.isoformat())],
            "origin": self._origin(),
        }
        return self.model_admin.render(self.request, "confirm.html", context)

    def _leave_out_newcomers(self) -> None:
        """Rows that were published, or failed or were delivered, after the question was asked."""
        try:
            asked = operations.parse_time(self.request.POST[CONFIRMED])
        except InvalidOption as error:
            raise BadRequest(str(error)) from None
        if self.across:
            finished = [Phase.FAILED, Phase.DELIVERED]
            self.rows = self.rows.filter(created_at__lte=asked).exclude(phase__in=finished, due_at__gt=asked)

    def _apply(self) -> int:
        repair = self.repair
        log = Log(self.request, self.rows.db, DELETION if repair.destroys else CHANGE, str(repair.logged))
        try:
            repair.operation(self.rows, on_batch=log.add, matching=self.matching)
        except Error as error:
            logger.exception("The admin's action %s stopped after %d rows.", repair.name, log.count)
            text = gettext("The database stopped the action (%(error)s). Run it again for the remaining rows.")
            self._tell(text % {"error": type(error).__name__}, messages.ERROR)
        else:
            if not log.count:
                self._tell(f"{gettext('No row was changed.')} {repair.rule}", messages.WARNING)
            elif not self.across and log.count < len(self.selected):
                self._tell(f"{gettext('Some rows were left as they are.')} {repair.rule}", messages.WARNING)
        log.close()
        if log.count:
            self._tell(repair.done % {"rows": number(log.count), "count": log.count}, messages.SUCCESS)
        return log.count

    def _tell(self, text: str, level: int) -> None:
        self.model_admin.message_user(self.request, text, level)
