"""Write actions to the admin's log."""

from django.contrib.admin.models import LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.http import HttpRequest
from django.utils.translation import ngettext

from ..models import OutboxMessage
from ..operations import Row
from .display import number
from .links import reference

# Nothing prunes the admin's log, so an action on a million rows must not put a million entries in it.
MOST_ENTRIES = 1_000


class Log:
    """An entry for each row as its batch commits, and past MOST_ENTRIES one more for all the rest."""

    def __init__(self, request: HttpRequest, alias: str, flag: int, message: str) -> None:
        self.request, self.alias, self.flag, self.message = request, alias, flag, message
        self.count = 0

    def add(self, rows: list[Row]) -> None:
        room = max(MOST_ENTRIES - self.count, 0)
        self.count += len(rows)
        LogEntry.objects.bulk_create(
            self._entry(reference(self.alias, row.id), f"{row.name[:160]} {row.message_id}", self.message)
            for row in rows[:room]
        )

    def close(self) -> None:
        if (rest := self.count - MOST_ENTRIES) > 0:
            label = ngettext("%(count)s more row", "%(count)s more rows", rest) % {"count": number(rest)}
            self._entry(None, label, f"{self.message} {self.request.get_full_path()}").save()

    def _entry(self, object_id: str | None, label: str, message: str) -> LogEntry:
        return LogEntry(
            user_id=self.request.user.pk,
            content_type_id=get_content_type_for_model(OutboxMessage).pk,
            object_id=object_id,
            object_repr=label,
            action_flag=self.flag,
            change_message=message,
        )
