"""The list's columns. They show nothing but what `reader.for_lists` loads."""

from django.contrib import admin
from django.utils.html import format_html, format_html_join
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from ..operations.reader import Row
from ..text import printable
from . import display


class Columns:
    @admin.display(description=_("message"))
    def message(self, row: Row) -> str:
        return format_html('{} <span class="outbox-id">{}</span>', printable(row.name), row.message_id)

    @admin.display(description=_("message"))
    def message_and_error(self, row: Row) -> str:
        if not (error := display.error_of(row)):
            return self.message(row)
        return format_html('{0} <span class="outbox-error" title="{1}">{1}</span>', self.message(row), error)

    @admin.display(description=_("state"))
    def state(self, row: Row) -> str:
        attempts = ngettext("%(count)d attempt", "%(count)d attempts", row.attempts) % {"count": row.attempts}
        # Not "compensated": the list does not know whether its on_failed has succeeded.
        given = gettext("given to on_failed")
        notes = {attempts: row.attempts != (1 if row.delivered_at else 0), given: row.compensations}
        shown = ((note,) for note, holds in notes.items() if holds)
        return display.badge(row) + format_html_join("", ' <span class="outbox-aside nowrap">{}</span>', shown)

    @admin.display(description=_("destination"))
    def destination_name(self, row: Row) -> str:
        return printable(row.destination)

    @admin.display(description=_("tenant"))
    def tenant_name(self, row: Row) -> str | None:
        return format_html('<span title="{0}">{0}</span>', printable(row.tenant)) if row.tenant else None

    @admin.display(description=_("key"))
    def key_text(self, row: Row) -> str | None:
        return format_html('<span title="{0}">{0}</span>', printable(row.key)) if row.key else None

    @admin.display(description=_("time"))
    def time(self, row: Row) -> str:
        return display.relative(row.due_at, row.seen_at)
