"""What an operator may do to rows, in the admin's words. A repair's name is its action's and its permission's."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext_lazy

from .. import operations
from ..operations.overview import UNFINISHED
from ..schema import Phase

if TYPE_CHECKING:
    from django_stubs_ext import StrOrPromise


@dataclass(frozen=True)
class Repair:
    name: str
    operation: operations.Action
    # The rows that it can fit, which lets the due index find them.
    phases: tuple[Phase, ...]
    button: "StrOrPromise"
    menu: "StrOrPromise"
    logged: "StrOrPromise"
    done: "StrOrPromise"
    rule: "StrOrPromise"
    # With a warning it asks first: always if it destroys rows, and otherwise for all that a filter matches.
    warning: "StrOrPromise" = ""
    destroys: bool = False


REPAIRS = (
    Repair(
        "retry",
        operations.retry,
        (Phase.FAILED,),
        button=_("Retry"),
        menu=_("Retry selected failed rows"),
        logged=_("Retried."),
        done=ngettext_lazy("%(rows)s row will be retried now.", "%(rows)s rows will be retried now.", "count"),
        rule=_("Only failed rows can be retried."),
    ),
    Repair(
        "send_now",
        operations.send_now,
        (Phase.READY, Phase.HELD),
        button=_("Send now"),
        menu=_("Send selected scheduled rows now"),
        logged=_("Sent now, ahead of its time."),
        done=ngettext_lazy("%(rows)s row is due now.", "%(rows)s rows are due now.", "count"),
        rule=_("Only scheduled and retrying rows can be sent now."),
    ),
    Repair(
        "replay",
        operations.replay,
        (Phase.DELIVERED,),
        button=_("Replay"),
        menu=_("Replay selected delivered rows"),
        logged=_("Replayed."),
        done=ngettext_lazy("%(rows)s row will be sent again.", "%(rows)s rows will be sent again.", "count"),
        rule=_("Only delivered rows that still have their payload can be replayed."),
        warning=_(
            "Each message is sent again under the same id. Handlers and projections run again."
            " Matching rows of the same keys that arrive meanwhile go again too."
        ),
    ),
    Repair(
        "recover",
        operations.recover,
        (Phase.READY,),
        button=_("Recover"),
        menu=_("Recover selected stale claims"),
        logged=_("Recovered from a stale claim."),
        done=ngettext_lazy("%(rows)s row was recovered.", "%(rows)s rows were recovered.", "count"),
        rule=_("Only rows whose lease has ended can be recovered."),
    ),
    Repair(
        "discard",
        operations.discard,
        UNFINISHED,
        button=_("Discard"),
        menu=_("Discard selected undelivered rows"),
        logged=_("Discarded."),
        done=ngettext_lazy("%(rows)s row was discarded.", "%(rows)s rows were discarded.", "count"),
        rule=_("Delivered rows, and rows that a dispatcher is working on, cannot be discarded."),
        warning=_("A discarded message is never delivered, and cannot be brought back. Its key moves on without it."),
        destroys=True,
    ),
)
