"""One publishing transaction. Whatever it does, it also writes down, and a rollback undoes both."""

import random
from collections import deque

from django.db import transaction
from django.db.models import F

from dirthara_messaging import outbox
from dirthara_messaging.events import event_bus

from ..checker import CANCELLED
from .messages import BATCHED, BY_DESTINATION, WITH_ON_FAILED, Reminder
from .mischief import Feat, note
from .models import KEYS, Deed, Entry, Key
from .tenancy import TENANTS, publishing_for

POISON_CHANCE = 0.01
# A replace_key is used by this many transactions, so that a run has many last replacements.
USES_OF_A_REPLACE_KEY = 6

# (number, message id, tenant) of this process's latest messages that it may cancel.
_recent = deque(maxlen=5)


def transact(numbers):
    """The numbers that were committed, and those that were rolled back."""
    # Low keys are much busier than high ones.
    keys = sorted({int(random.random() ** 2 * KEYS) + 1 for _ in range(3)})
    kept, undone = [], []
    with transaction.atomic():
        for key in keys:
            Key.objects.filter(pk=key).update(uses=F("uses") + 1)
        for _ in range(random.randint(1, 9)):
            publishing_for.set(random.choice(TENANTS))
            (act,) = random.choices([_publish, _replace, _cancel_by_key, _cancel_by_id], weights=[6, 3, 1, 1])
            with transaction.atomic():
                written = act(numbers, keys)
                transaction.set_rollback(undo := random.random() < 0.05)
            (undone if undo else kept).extend(written)
        transaction.set_rollback(undo := random.random() < 0.1)
    return ([], kept + undone) if undo else (kept, undone)


def _publish(numbers, keys):
    key = random.choice([None, *keys])
    (destination,) = random.choices(list(BY_DESTINATION), weights=[3, 1, 3, 3])
    (size,) = random.choices([1, 2, 5, 20, 200], weights=[40, 20, 20, 18, 2])
    messages = _messages(numbers, destination, size)
    delay = None
    if destination.startswith("projection:"):
        event_bus.dispatch_many(messages, key=key)
    else:
        delay = random.uniform(0.01, 0.5) if random.random() < 0.05 else None
        # The operator counts the failures that on_failed is owed, and would miss one whose row was cancelled.
        if size == 1 and not isinstance(messages[0], WITH_ON_FAILED):
            _recent.append(
                (messages[0].number, outbox.publish(messages[0], key=key, delay=delay), publishing_for.get())
            )
        elif size == 1:
            outbox.publish(messages[0], key=key, delay=delay)
        else:
            outbox.publish_many(messages, key=key, delay=delay)
    return _enter(messages, destination, key=None if delay else key)


def _messages(numbers, destination, size):
    """Runs of one kind, so that a key has both long lists and changes of handler."""
    kinds, messages = BY_DESTINATION[destination], []
    for _ in range(size):
        kind = type(messages[-1]) if messages and random.random() < 0.8 else random.choice(kinds)
        messages.append(kind(next(numbers), kind in BATCHED and random.random() < POISON_CHANCE))
    return messages


def _replace_key(keys):
    """The transaction has locked this key, so the ledger has its replacements in the order of their commits."""
    key = Key.objects.get(pk=keys[0])
    return f"{key.pk}-{key.uses // USES_OF_A_REPLACE_KEY}"


def _replace(numbers, keys):
    replace_key = _replace_key(keys)
    messages = [Reminder(next(numbers)) for _ in range(random.randint(1, 2))]
    for message in messages:
        outbox.publish(message, replace_key=replace_key, delay=random.choice([None, random.uniform(0.01, 0.3)]))
    if len(messages) > 1:
        # No dispatcher can have seen the first.
        Deed.objects.create(kind=CANCELLED, numbers=[messages[0].number])
        note(Feat.REPLACED)
    return _enter(messages, "local", replace_key=replace_key)


def _cancel_by_key(numbers, keys):
    replace_key = _replace_key(keys)
    # Also when only another tenant has used this name.
    went = outbox.cancel(Reminder, replace_key=replace_key)
    if latest := Entry.objects.filter(replace_key=replace_key, tenant=publishing_for.get() or "").order_by("id").last():
        _enter_cancel(latest.number, went, Feat.CANCELLED_BY_KEY)
    return []


def _cancel_by_id(numbers, keys):
    if _recent:
        number, message_id, tenant = _recent.pop()
        publishing_for.set(tenant)
        _enter_cancel(number, outbox.cancel(message_id), Feat.CANCELLED_BY_ID)
    return []


def _enter_cancel(number, went, feat):
    if went:
        Deed.objects.create(kind=CANCELLED, numbers=[number])
    note(feat if went else Feat.TOO_LATE)


def _enter(messages, destination, **columns):
    columns |= {"destination": destination, "tenant": publishing_for.get() or ""}
    Entry.objects.bulk_create(Entry(number=each.number, kind=type(each).__name__, **columns) for each in messages)
    return [each.number for each in messages]
