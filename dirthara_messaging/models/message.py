from typing import TYPE_CHECKING, ClassVar, Self

from django.db import models
from django.utils.translation import gettext_lazy as _

from .. import schema
from ..schema import Phase
from ..store.states import State, main_state
from .fields import (
    EmptyText,
    ExactCharField,
    ExactTextField,
    HeadersField,
    MessageIdField,
    SparseIndex,
    UTCDateTimeField,
    UTCNow,
    unpadded,
)


class OutboxMessageQuerySet(models.QuerySet["OutboxMessage"]):
    """Every row is in exactly one of these four states."""

    def pending(self) -> Self:
        """Due, scheduled and held rows."""
        return self.filter(State.PENDING.condition())

    def processing(self) -> Self:
        return self.filter(State.PROCESSING.condition())

    def delivered(self) -> Self:
        return self.filter(State.DELIVERED.condition())

    def failed(self) -> Self:
        return self.filter(State.FAILED.condition())


# mypy takes this name to be true. Its Django plugin finds the methods that as_manager() copies, and pyright does not.
MYPY = False
if TYPE_CHECKING and not MYPY:

    class _Manager(models.Manager["OutboxMessage", OutboxMessageQuerySet]):
        def pending(self) -> OutboxMessageQuerySet: ...
        def processing(self) -> OutboxMessageQuerySet: ...
        def delivered(self) -> OutboxMessageQuerySet: ...
        def failed(self) -> OutboxMessageQuerySet: ...


class OutboxMessage(models.Model):
    """One message on its way to one destination."""

    id = models.BigAutoField(primary_key=True)
    message_id = MessageIdField(_("message id"))
    destination = ExactCharField(_("destination"), max_length=schema.MAX_DESTINATION_LENGTH)
    name = ExactCharField(_("name"), max_length=schema.MAX_NAME_LENGTH)
    version = models.IntegerField(_("version"), db_default=1)
    key = unpadded(ExactCharField(_("key"), max_length=schema.MAX_KEY_LENGTH, null=True, blank=True))
    tenant = unpadded(ExactCharField(_("tenant"), max_length=schema.MAX_TENANT_LENGTH, null=True, blank=True))
    replace_key = unpadded(ExactCharField(_("replace key"), max_length=schema.MAX_KEY_LENGTH, null=True, blank=True))
    correlation_id = ExactCharField(
        _("correlation id"), max_length=schema.MAX_CORRELATION_LENGTH, null=True, blank=True
    )
    created_at = UTCDateTimeField(_("created at"), db_default=UTCNow())

    phase = models.SmallIntegerField(db_default=Phase.READY.value)
    # For a delivered or failed row, when it became so: one index then serves claims, pruning and the admin.
    due_at = UTCDateTimeField(_("due at"), db_default=UTCNow())
    delivered_at = UTCDateTimeField(_("delivered at"), null=True, blank=True)
    # With a replace_key: when the first of the messages that this row replaced was published. max_delay counts from it.
    waiting_since = UTCDateTimeField(null=True, blank=True)
    # Tells a row that was erased from one that lost its contents to the retention. Both have the size zero.
    erased_at = UTCDateTimeField(_("erased at"), null=True, blank=True)
    attempts = models.IntegerField(_("attempts"), db_default=0)
    # How many on_failed rows were written for this row.
    compensations = models.IntegerField(null=True, blank=True)

    # The key's hash. `in_order` is true while the row has a place in that key's order.
    lane = models.BigIntegerField(null=True, blank=True)
    in_order = models.BooleanField(db_default=False)
    # The row is the memory of a dedup_key or an inbound id, so it stays for DEDUP_SECONDS.
    deduplicated = models.BooleanField(db_default=False)

    # No index covers the lease, which lets PostgreSQL claim a row without touching one.
    lease_token = models.BigIntegerField(null=True, blank=True)
    lease_until = UTCDateTimeField(_("lease until"), null=True, blank=True)
    worker = ExactCharField(_("worker"), max_length=schema.MAX_WORKER_LENGTH, null=True, blank=True)
    # Claims that were never settled. Above zero without a live lease, a dispatcher died holding the row.
    claims = models.SmallIntegerField(db_default=0)

    size = models.IntegerField(_("payload bytes"))
    headers = HeadersField(_("headers"), null=True, blank=True)
    payload = ExactTextField(_("payload"))
    last_error = ExactTextField(_("last error"), db_default=EmptyText(), blank=True)

    if TYPE_CHECKING and not MYPY:
        objects: ClassVar[_Manager]
    objects = OutboxMessageQuerySet.as_manager()

    class Meta:
        db_table = schema.MESSAGE_TABLE
        verbose_name = _("outbox message")
        verbose_name_plural = _("outbox messages")
        default_permissions = ("view",)
        permissions = [
            ("view_payload", "Can view payloads, headers and error text"),
            ("retry_outboxmessage", "Can retry failed outbox messages"),
            ("send_now_outboxmessage", "Can send scheduled outbox messages now"),
            ("replay_outboxmessage", "Can replay delivered outbox messages"),
            ("discard_outboxmessage", "Can discard outbox messages"),
            ("erase_outboxmessage", "Can erase the contents of outbox messages"),
            ("recover_outboxmessage", "Can recover stale claims"),
        ]
        constraints = [models.UniqueConstraint(fields=["message_id", "destination"], name="dirthara_outbox_once")]
        indexes = [
            models.Index(fields=["phase", "destination", "due_at", "id"], name=schema.DUE_INDEX),
            SparseIndex(fields=["lane", "destination", "in_order", "id"], name=schema.LANE_INDEX),
            SparseIndex(fields=["correlation_id", "id"], name=schema.CORRELATION_INDEX),
        ]

    def __str__(self) -> str:
        return f"{self.name} {self.message_id}"

    @property
    def state(self) -> State:
        return main_state(self)
