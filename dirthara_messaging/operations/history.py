"""The record of who did what to which rows, and when."""

import getpass
import json
import os
import socket
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import reduce
from operator import or_
from typing import Literal, NamedTuple
from uuid import UUID

from django.db import Error
from django.db.models import Q

from ..exceptions import OutboxNotMigrated
from ..models import ActionRecord
from ..schema import MAX_ACTOR_LENGTH
from ..store import Store
from ..text import printable
from .batches import Row


class Actor(NamedTuple):
    name: str
    via: Literal["admin", "command", "python"]

    @classmethod
    def of_process(cls, via: Literal["command", "python"]) -> "Actor":
        """The system's user and host. Under sudo, the user who typed the command."""
        try:
            user = os.environ.get("SUDO_USER") or getpass.getuser()
        except (KeyError, OSError):  # A container may run under a number that has no name.
            user = f"uid {os.getuid()}"
        return cls(f"{user}@{socket.gethostname()}", via)


def caller(by: object) -> Actor:
    """Whom a call from Python names. The default is the user that runs this process."""
    return Actor.of_process("python") if by is None else Actor(str(by), "python")


class RecordedRow(NamedTuple):
    id: int
    message_id: UUID
    name: str


class Entry(NamedTuple):
    id: int
    at: datetime
    actor: str
    via: str
    action: str
    destination: str
    rows: list[RecordedRow]


def record(store: Store, by: Actor, action: str, rows: Sequence[Row], form_digest: str | None = None) -> None:
    """Rows of one destination. Call this in the transaction that changes them, so that both commit or neither does."""
    by_name = defaultdict(list)
    for row in rows:
        by_name[row.name].append([row.id, str(row.message_id)])
    with _needing_table(store):
        ActionRecord.objects.using(store.connection.alias).create(
            actor=printable(by.name)[:MAX_ACTOR_LENGTH],
            via=by.via,
            action=action,
            destination=rows[0].destination,
            rows=json.dumps(by_name, separators=(",", ":")),
            first_id=min(row.id for row in rows),
            last_id=max(row.id for row in rows),
            form_digest=form_digest,
        )


def has_form(alias: str, form_digest: str | None) -> bool:
    with _needing_table(Store.using(alias)):
        return form_digest is not None and ActionRecord.objects.using(alias).filter(form_digest=form_digest).exists()


def read(
    alias: str, limit: int, *, before: int | None = None, row_id: int | None = None, message_ids: Sequence[UUID] = ()
) -> list[Entry]:
    """Latest first. With a row or messages given, only their entries, and in each entry only their rows."""
    records = ActionRecord.objects.using(alias).order_by("-id")
    if before is not None:
        records = records.filter(id__lt=before)
    if row_id is not None:
        records = records.filter(first_id__lte=row_id, last_id__gte=row_id, rows__contains=f'[{row_id},"')
    records = records.filter(reduce(or_, (Q(rows__contains=f'"{each}"]') for each in message_ids), Q()))

    def entry(record: ActionRecord) -> Entry:
        rows = sorted(
            RecordedRow(each, UUID(message_id), name)
            for name, listed in json.loads(record.rows).items()
            for each, message_id in listed
            if row_id in (None, each) and (not message_ids or UUID(message_id) in message_ids)
        )
        return Entry(record.id, record.created_at, record.actor, record.via, record.action, record.destination, rows)

    with _needing_table(Store.using(alias)):
        return [entry(each) for each in records[:limit]]


@contextmanager
def _needing_table(store: Store) -> Iterator[None]:
    try:
        yield
    except Error as error:
        if not store.dialect.is_missing_table(error):
            raise
        alias = store.connection.alias
        raise OutboxNotMigrated(
            f'The database "{alias}" has no table for the history of actions. Run: manage.py migrate --database {alias}'
        ) from None
