"""Present an action: ask first where it matters, then run it and report."""

import hashlib
import logging
from collections.abc import Callable
from itertools import accumulate, islice, pairwise
from typing import TYPE_CHECKING, Any

from django.contrib import admin, messages
from django.core import signing
from django.core.exceptions import BadRequest
from django.db import Error, IntegrityError
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.translation import gettext, ngettext_lazy

from .. import compat
from ..compat import ACTION_CHECKBOX_NAME
from ..exceptions import OutboxNotMigrated
from ..models import OutboxMessageQuerySet
from ..operations import batches, history
from ..operations.actions import Action
from ..operations.erasing import Erasure
from ..operations.reader import for_lists
from .changelist import PROBLEM
from .display import Mention, number
from .links import Links

if TYPE_CHECKING:
    from .model_admins import OutboxMessageAdmin

logger = logging.getLogger("dirthara_messaging")

# Posted fields: the rows that a confirmation counted, and which page the form was on.
CONFIRMED, BACK = "confirmed", "back"
ROWS_SHOWN = 10
# A confirmation's form holds the ids that it counted. This many stay within Django's default limit for a request.
MOST_CONFIRMED = 500_000
# How many message ids an address may list.
MOST_LINKED = 50


def as_admin_action(action: Action) -> Callable[..., HttpResponse | None]:
    def respond(model_admin: Any, request: HttpRequest, rows: Any) -> HttpResponse | None:
        return _Request(action, model_admin, request, rows).respond()

    respond.__name__ = action.name
    return admin.action(respond, description=action.menu, permissions=[action.name])


class _Request:
    def __init__(
        self, action: Action, model_admin: "OutboxMessageAdmin", request: HttpRequest, rows: OutboxMessageQuerySet
    ) -> None:
        self.action, self.model_admin, self.request, self.rows = action, model_admin, request, rows
        self.links = Links(model_admin.admin_site.name, rows.db)
        self.selected = request.POST.getlist(ACTION_CHECKBOX_NAME)
        form = compat.action_form(model_admin)
        self.across = form.fields["select_across"].clean(request.POST.get("select_across"))
        self.signer = signing.Signer(salt=f"{__name__} {action.name} {rows.db}")
        # A row that the action would spare is taken if it was ticked or its id given, but only after a question.
        self.spared, self.caution = action.count_spared(rows), ""
        if self.spared and (not self.across or "id" in request.GET):
            self.action, self.spared, self.caution = action.forced(), 0, str(action.caution)

    def respond(self) -> HttpResponse:
        for refusal in islice(self.action.refusals(self.rows), ROWS_SHOWN):
            self._tell(str(refusal), messages.WARNING)
        if problem := getattr(self.request, PROBLEM, ""):
            self._tell(f"{gettext('No row was changed.')} {problem}", messages.ERROR)
        elif CONFIRMED in self.request.POST:
            self._run(self._read_ids(self.request.POST[CONFIRMED]))
        elif not (self.action.deletes or self.caution or (self.action.warning and self.across)):
            self._run(None)
        elif question := self._question():
            return question
        return HttpResponseRedirect(self._origin())

    def _origin(self) -> str:
        back = self.request.POST.get(BACK)
        if back == "row" and (not self.action.deletes or self.rows.exists()):
            return self.links.row(int(self.selected[0]))
        return self.links.overview() if back == "overview" else self.request.get_full_path()

    def _question(self) -> HttpResponse | None:
        fitting = self.action.fitting(self.rows).order_by()
        ids = sorted(fitting.values_list("id", flat=True)[: MOST_CONFIRMED + 1])
        if not ids:
            self._tell_nothing_changed()
            return None
        if len(ids) > MOST_CONFIRMED:
            text = gettext("Over %(rows)s rows match. Narrow the filters, or use the command outbox_%(action)s.")
            self._tell(text % {"rows": number(MOST_CONFIRMED), "action": self.action.name}, messages.ERROR)
            return None
        passes_over, erasure = not self.across and len(ids) < len(self.selected), None
        if self.action.erases:
            erasure = Erasure(self.rows)
            ids = sorted(erasure.ids)
        title = ngettext_lazy("%(action)s %(rows)s row?", "%(action)s %(rows)s rows?", "count")
        kept = ("action", "select_across", ACTION_CHECKBOX_NAME, BACK)
        context = {
            "title": title % {"action": self.action.button, "rows": number(len(ids)), "count": len(ids)},
            "repair": self.action,
            "caution": self.caution or self._why_spared(),
            "mentions": self._mentions(ids),
            "has_more": len(ids) > ROWS_SHOWN,
            "passes_over": passes_over,
            "fields": [(name, value) for name in kept for value in self.request.POST.getlist(name)]
            + [(CONFIRMED, self._write_ids(ids))],
            "origin": self._origin(),
        }
        return self.model_admin.render(self.request, "confirm.html", context | self._other_rows(erasure))

    def _allowed(self) -> OutboxMessageQuerySet:
        allowed: OutboxMessageQuerySet = self.model_admin.get_queryset(self.request).using(self.rows.db)
        return allowed

    def _mentions(self, ids: list[int]) -> list[Mention]:
        return [Mention.of(row, self.links) for row in for_lists(self._allowed().filter(id__in=ids[:ROWS_SHOWN]))]

    def _other_rows(self, erasure: Erasure | None) -> dict[str, Any]:
        if erasure is None:
            return {}
        found = [row.id for row in erasure.other_rows()]
        others = [row for part in batches.split(found) for row in batches.read(self._allowed().filter(id__in=part))]
        context = {"other_rows": self._mentions([row.id for row in others]), "other_count": number(len(others))}
        if others and len(erasure.ids) <= MOST_LINKED:
            message_ids = {str(row.message_id) for row in erasure.remaining()}
            context["all_rows_url"] = self.links.rows(id=",".join(sorted(message_ids)))
        return context

    def _why_spared(self) -> str:
        text = gettext("Rows passed over: %(rows)s. %(caution)s To include one, tick it or use its own page.")
        return text % {"rows": number(self.spared), "caution": self.action.caution} if self.spared else ""

    def _write_ids(self, ids: list[int]) -> str:
        """As the gaps between them, which compress well."""
        return self.signer.sign_object([after - before for before, after in pairwise([0, *ids])], compress=True)

    def _read_ids(self, text: str) -> set[int]:
        try:
            return set(accumulate(self.signer.unsign_object(text)))
        except signing.BadSignature:
            raise BadRequest("The confirmation is damaged. Choose the action again.") from None

    def _form_digest(self) -> str | None:
        """Django masks the CSRF token anew for each page. So only a form that is sent twice has the same fields."""
        if "csrfmiddlewaretoken" not in self.request.POST:
            return None
        return hashlib.sha256(f"{self.request.get_full_path()} {self.request.POST.urlencode()}".encode()).hexdigest()

    def _run(self, counted: set[int] | None) -> None:
        action, digest, sizes = self.action, self._form_digest(), list[int]()
        by = history.Actor(self.request.user.get_username(), "admin")
        try:
            action.run(
                self.rows, by, counted=counted, form_digest=digest, on_batch=lambda rows: sizes.append(len(rows))
            )
            if not sizes:
                self._tell_nothing_changed()
            elif sum(sizes) < len(counted or ()) or (not self.across and sum(sizes) < len(self.selected)):
                self._tell(f"{gettext('Some rows were left as they are.')} {action.rule}", messages.WARNING)
            if sizes and self.spared:
                self._tell(self._why_spared(), messages.WARNING)
        except OutboxNotMigrated as error:
            self._tell(str(error), messages.ERROR)
        except Error as error:
            if isinstance(error, IntegrityError) and not sizes and history.has_form(self.rows.db, digest):
                self._tell_nothing_changed()
            else:
                logger.exception("The admin's action %s stopped after %d rows.", action.name, sum(sizes))
                text = gettext("The database stopped the action (%(error)s). Run it again for the remaining rows.")
                self._tell(text % {"error": type(error).__name__}, messages.ERROR)
        if sizes:
            self._tell(action.done % {"rows": number(sum(sizes)), "count": sum(sizes)}, messages.SUCCESS)

    def _tell_nothing_changed(self) -> None:
        if history.has_form(self.rows.db, self._form_digest()):
            self._tell(gettext("This form was sent twice. The action ran once, as History shows."), messages.INFO)
        else:
            self._tell(f"{gettext('No row was changed.')} {self._why_spared() or self.action.rule}", messages.WARNING)

    def _tell(self, text: str, level: int) -> None:
        self.model_admin.message_user(self.request, text, level)
