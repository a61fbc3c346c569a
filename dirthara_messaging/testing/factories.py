"""factory-boy factories. Needs the extra "testing"."""

from datetime import timedelta
from typing import TYPE_CHECKING, Any

from django.utils import timezone
from factory.declarations import LazyAttribute, LazyFunction, Trait
from factory.django import DjangoModelFactory

from ..envelope import new_message_id
from ..models import OutboxMessage
from ..registry import get_catalog
from ..schema import LOCAL, Phase, lane_of, replace_lane_of


def _derived(function: Any) -> Any:
    return LazyAttribute(function)  # type: ignore[no-untyped-call]


def _kind(row: Any) -> Any:
    return get_catalog().type_of(type(row.message))


def _destination(row: Any) -> str:
    routed = get_catalog().routes.get(type(row.message))
    return routed.name if routed else LOCAL


def _lane(row: Any) -> int | None:
    if row.replace_key:
        return replace_lane_of(row.name, row.replace_key, row.tenant)
    return lane_of(row.key, row.tenant) if row.key else None


class OutboxMessageFactory(DjangoModelFactory[OutboxMessage]):
    """A pending row. Pass `message=` for a real payload, and `delivered=`, `failed=`, `processing=` or `stale=True`."""

    class Meta:
        model = OutboxMessage

    class Params:
        message = None
        delivered = Trait(phase=Phase.DELIVERED, attempts=1, delivered_at=LazyFunction(timezone.now))  # type: ignore[no-untyped-call]
        failed = Trait(phase=Phase.FAILED, attempts=1, last_error="RuntimeError: failed in a test")  # type: ignore[no-untyped-call]
        processing = Trait(  # type: ignore[no-untyped-call]
            lease_token=1,
            claims=1,
            worker="test",
            lease_until=_derived(lambda _: timezone.now() + timedelta(hours=1)),
        )
        stale = Trait(processing=True, lease_until=_derived(lambda _: timezone.now() - timedelta(hours=1)))  # type: ignore[no-untyped-call]

    message_id = _derived(lambda _: new_message_id())
    destination = _derived(_destination)
    name = _derived(lambda row: "tests.Message" if row.message is None else _kind(row).name)
    version = _derived(lambda row: 1 if row.message is None else _kind(row).version)
    payload = _derived(lambda row: "{}" if row.message is None else _kind(row).codec.encode(row.message).decode())
    size = _derived(lambda row: len(row.payload.encode()))
    key = None
    phase = Phase.READY
    tenant = None
    replace_key = None
    lane = _derived(_lane)
    in_order = _derived(lambda row: row.lane is not None and row.phase != Phase.DELIVERED)

    if TYPE_CHECKING:

        def __new__(cls, **fields: Any) -> OutboxMessage: ...  # type: ignore[misc]

    @classmethod
    def _create(cls, model_class: Any, *args: Any, **kwargs: Any) -> OutboxMessage:
        row: OutboxMessage = model_class.objects.create(*args, **kwargs)
        # The database fills in the times.
        row.refresh_from_db(using=row._state.db)
        return row
