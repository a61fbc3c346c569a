import json
import random
from contextlib import contextmanager
from uuid import uuid4

from django.conf import settings
from django.db import transaction
from django.dispatch import receiver

from dirthara_messaging import Snooze, message_handler, signals
from dirthara_messaging.cqrs import projection_handler
from dirthara_messaging.transports import Envelope, PermanentFailure

from . import journal
from .habits import misbehave
from .messages import Chore, Counted, Errand, Job, Marked, Recounted, Reminder
from .mischief import Feat, Moment, cure_of, note, reach, roll, stall_or_fail
from .models import Compensation, Effect
from .tenancy import seen_by_handler


def compensate(message: Job | Chore | Errand, envelope: Envelope, error: str) -> None:
    transaction.on_commit(lambda: reach(Moment.HANDLER_COMMITTED))
    Compensation.objects.create(number=message.number, tenants=seen_by_handler())
    reach(Moment.HANDLER_WROTE)
    if random.random() < 0.2:
        raise RuntimeError("chaos")


@message_handler(on_failed=compensate)
def do_job(job: Job, envelope: Envelope) -> None:
    _work([job], [envelope])


@message_handler
def remind(reminder: Reminder, envelope: Envelope) -> None:
    _work([reminder], [envelope])


@message_handler(batch_size=20, on_failed=compensate)
def do_chores(chores: list[Chore], envelopes: list[Envelope]) -> None:
    _work(chores, envelopes)


@message_handler(atomic=False, on_failed=compensate)
def run_errand(errand: Errand, envelope: Envelope) -> None:
    _snooze_or_fail()
    reach(Moment.BEFORE_SEND)
    _write([errand], [envelope], uuid4().hex, 1, 2)
    reach(Moment.AFTER_SEND)
    stall_or_fail()


@projection_handler("tally")
def add_up(events: list[Counted | Recounted], envelopes: list[Envelope]) -> None:
    _work(events, envelopes)


@projection_handler("tally")
def mark(event: Marked, envelope: Envelope) -> None:
    _work([event], [envelope])


def _work(messages, envelopes):
    call = uuid4().hex
    transaction.on_commit(lambda: reach(Moment.HANDLER_COMMITTED))
    _write(messages, envelopes, call, 1)
    reach(Moment.HANDLER_WROTE)
    misbehave()
    _write(messages, envelopes, call, 2)
    for message in messages:
        if message.is_poison and not cure_of(message.number).exists():
            if len(messages) > 1:
                note(Feat.POISONED_LIST)
            with _blaming(message):
                raise random.choice([PermanentFailure, RuntimeError])("chaos: poison")
    with _blaming(random.choice(messages)):
        _snooze_or_fail()


def _write(messages, envelopes, call, *halves):
    tenants = seen_by_handler()
    Effect.objects.bulk_create(
        Effect(number=message.number, message_id=envelope.id, call=call, half=half, tenants=tenants)
        for half in halves
        for message, envelope in zip(messages, envelopes, strict=True)
    )


def _snooze_or_fail():
    if roll() < 0.02:
        note(Feat.SNOOZE)
        raise Snooze(0.05)
    stall_or_fail()


@contextmanager
def _blaming(message):
    try:
        yield
    except Exception as error:
        error.culprit = message.number
        raise


@receiver([signals.message_retried, signals.message_failed])
def note_spent_attempt(envelope, error, **_):
    """An error with no culprit, such as a lost connection, is the row's own. A snooze is nobody's fault."""
    number = json.loads(envelope.payload)["number"]
    culprit = None if isinstance(error, Snooze) else getattr(error, "culprit", number)
    journal.append(settings.CHAOS_FOLDER / "charges", [number, culprit])
    if "poison" in str(error):
        note(Feat.POISON_CHARGED)
