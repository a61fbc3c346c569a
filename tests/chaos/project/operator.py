"""A person at the outbox, who retries what has failed and also deletes, discards and replays rows."""

import json
import random
from itertools import cycle
from unittest.mock import patch

from django.conf import settings
from django.db import connection, transaction

from dirthara_messaging import operations
from dirthara_messaging.models import OutboxMessage
from dirthara_messaging.schema import ON_FAILED_SUFFIX
from dirthara_messaging.store import repair

from ..checker import DELETED, DISCARDED, FOUND_FAILED, REPLAYED, REPLAYED_WHOLE
from . import journal
from .messages import BY_DESTINATION
from .mischief import Feat, cure_of, note
from .models import Deed

# Rows that run on_failed, and those with a replace_key, are only ever retried.
_rows = OutboxMessage.objects.exclude(name__endswith=ON_FAILED_SUFFIX).filter(replace_key=None)


def record_operations():
    """An operation's `on_batch` comes after the commit, whose answer may be lost. So record inside the transaction."""
    lock = repair._lock

    def lock_and_record(store, destination, ids, fits, **options):
        locked = lock(store, destination, ids, fits, **options)
        kinds = {operations.replay.condition(store): REPLAYED, operations.discard.condition(store): DISCARDED}
        if locked:
            _record_failures(_rows.filter(pk__in=locked))
        if locked and fits in kinds:
            Deed.objects.create(kind=kinds[fits], numbers=_numbers(_rows.filter(pk__in=locked)))
        return locked

    patch.object(repair, "_lock", lock_and_record).start()


def _record_failures(locked_rows):
    """Only the operator ends a row's failed state, so each final failure is written down here once."""
    if numbers := _numbers(locked_rows.failed()):
        Deed.objects.create(kind=FOUND_FAILED, numbers=numbers)


def retry_failed_rows(leave_some):
    for row in OutboxMessage.objects.failed():
        if leave_some and _is_to_be_deleted(row):
            continue
        # A poison message that is not cured fails for good once more.
        if not leave_some or random.random() < 0.8:
            cure_of(json.loads(row.payload)["number"]).touch()
        if operations.retry(OutboxMessage.objects.filter(pk=row.pk), force=True):
            if row.compensations:
                note(Feat.COMPENSATED)
            journal.append(settings.CHAOS_FOLDER / "retries", row.last_error.partition(":")[0].rpartition(".")[2])


def meddle():
    """A failed first row is rare, so each turn looks for one."""
    for name, act in (_DELETE_A_FAILED_HEAD, next(_turns)):
        if act():
            journal.append(settings.CHAOS_FOLDER / "mischief", name)


def _numbers(rows):
    return [json.loads(payload)["number"] for payload in rows.values_list("payload", flat=True)]


def _sample(rows, most):
    found = list(rows.values_list("pk", flat=True)[:200])
    return random.sample(found, min(len(found), random.randint(1, most)))


def _unfinished():
    return _rows.filter(delivered_at=None, destination=random.choice(list(BY_DESTINATION)))


def _same_key(row):
    return _rows.filter(key=row.key, tenant=row.tenant, destination=row.destination)


def _delete_with_orm(ids):
    _rows.filter(pk__in=ids).delete()


def _delete_with_sql(ids):
    with connection.cursor() as cursor:
        cursor.executemany(f"DELETE FROM {OutboxMessage._meta.db_table} WHERE id = %s", [[each] for each in ids])


def _delete(how, ids, states=("pending", "processing", "failed")):
    """Leased rows too. A row that was delivered meanwhile is left, so that the record excuses no other loss."""
    if not ids:
        return False
    with transaction.atomic():
        # First, as it takes SQLite's write lock.
        deed = Deed.objects.create(kind=DELETED, numbers=[])
        locked = _rows.filter(pk__in=ids).select_for_update()
        rows = [row for row in locked if row.state in states]
        _record_failures(_rows.filter(pk__in=[row.pk for row in rows]))
        how([row.pk for row in rows])
        deed.numbers = [json.loads(row.payload)["number"] for row in rows]
        deed.save()
    return bool(rows)


def _is_to_be_deleted(failed_row):
    """Half of those that hold a key are not retried. They are deleted once another row waits behind them."""
    return failed_row.lane is not None and failed_row.replace_key is None and failed_row.pk % 2 == 0


def _delete_a_failed_head():
    for row in _rows.failed():
        if _is_to_be_deleted(row) and _same_key(row).pending().filter(pk__gt=row.pk).exists():
            return _delete(random.choice([_delete_with_orm, _delete_with_sql]), [row.pk], ["failed"])
    return False


def _discard():
    return operations.discard(_rows.filter(pk__in=_sample(_unfinished(), 5)))


def _replay_some_rows():
    delivered = _rows.delivered().filter(destination=random.choice(["local", "projection:tally", "single"]))
    return operations.replay(_rows.filter(pk__in=_sample(delivered.order_by("-id"), 5)))


def _replay_a_key():
    # That of the newest delivered row, which is likely to have more under way.
    row = _rows.delivered().filter(destination="local").exclude(lane=None).order_by("id").last()
    if not (row and operations.replay(_same_key(row))):
        return False
    # Rows that are still there now were not pruned before the replay could take them.
    Deed.objects.create(kind=REPLAYED_WHOLE, numbers=_numbers(_same_key(row)))
    return True


_DELETE_A_FAILED_HEAD = ("deletions of a key's failed first row", _delete_a_failed_head)
_ACTS = {
    "deletions with the ORM": lambda: _delete(_delete_with_orm, _sample(_unfinished(), 3)),
    "deletions with SQL": lambda: _delete(_delete_with_sql, _sample(_unfinished(), 3)),
    "discards": _discard,
    "replays of some rows": _replay_some_rows,
    "replays of a whole key": _replay_a_key,
}
_turns = cycle(_ACTS.items())
KINDS = [_DELETE_A_FAILED_HEAD[0], *_ACTS]
