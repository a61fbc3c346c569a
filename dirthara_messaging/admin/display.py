"""Values as people read them. Stored text is escaped by the templates, and its control characters here."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from django.utils import timezone
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ..compat import date_format, number_format, timesince
from ..operations.errors import summary
from ..operations.reader import Count, Row
from ..store.states import detailed_state
from ..text import indented_json, printable
from .links import Links


def number(count: Count | int) -> str:
    value, capped = (count, False) if isinstance(count, int) else count
    return number_format(value, force_grouping=True) + ("+" if capped else "")


def duration(length: timedelta) -> str:
    if length < timedelta(minutes=1):
        return ngettext("%(count)d second", "%(count)d seconds", length.seconds) % {"count": length.seconds}
    now = datetime.now(UTC)
    return timesince(now - length, now, depth=1 if length < timedelta(hours=1) else 2)


def local(moment: datetime) -> datetime:
    """Without USE_TZ the ORM's times are naive, and already local."""
    return timezone.localtime(moment if timezone.is_aware(moment) else timezone.make_aware(moment))


def exact(moment: datetime) -> str:
    return date_format(local(moment), "Y-m-d H:i:s")


def relative(moment: datetime, now: datetime) -> SafeString:
    ahead = local(moment).astimezone(UTC) - local(now).astimezone(UTC)
    text = (_("in %(time)s") if ahead > timedelta() else _("%(time)s ago")) % {"time": duration(abs(ahead))}
    return format_html('<time datetime="{}" title="{}">{}</time>', local(moment).isoformat(), exact(moment), text)


def badge(row: Row) -> SafeString:
    if row.erased_at:
        return format_html('<span class="outbox-badge outbox-erased">{}</span>', _("Erased"))
    state = detailed_state(row, row.seen_at)
    return format_html('<span class="outbox-badge outbox-{}">{}</span>', state.value, state.label)


def error_of(row: Row) -> str:
    """Lists show no error for a row that was delivered in the end. The row's own page still does."""
    return "" if row.delivered_at else printable(summary(row.error_start))


def lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def indented(payload: str) -> str:
    return lines(indented_json(payload))


@dataclass(frozen=True)
class Figure:
    """A count and the address of its rows."""

    count: Count
    url: str

    def __bool__(self) -> bool:
        return bool(self.count)

    def __str__(self) -> str:
        kind = "outbox-some" if self else "outbox-none"
        return format_html('<a class="{}" href="{}">{}</a>', kind, self.url, number(self.count))


class Mention(NamedTuple):
    """Another row, as a page refers to it."""

    url: str
    name: str
    message_id: str
    destination: str
    tenant: str
    key: str
    replace_key: str
    state: str
    badge: str
    time: str
    error: str

    @classmethod
    def of(cls, row: Row, links: Links) -> "Mention":
        return cls(
            links.row(row.pk),
            printable(row.name),
            str(row.message_id),
            printable(row.destination),
            printable(row.tenant or ""),
            printable(row.key or ""),
            printable(row.replace_key or ""),
            str(detailed_state(row, row.seen_at).label),
            badge(row),
            relative(row.due_at, row.seen_at),
            error_of(row),
        )
