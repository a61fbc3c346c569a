"""The row that runs a handler's on_failed. It is a copy of the failed row, written by the transaction that fails it.

The copy has the same key, so that filters find it. It takes no part in that key's order, which the failed row blocks.
"""

from collections.abc import Mapping
from datetime import datetime

import msgspec

from ..correlation import CAUSATION_ID, Cause
from ..envelope import Envelope, on_failed_id
from ..exceptions import UnreadableMessage
from ..schema import MAX_CORRELATION_LENGTH, ON_FAILED_SUFFIX
from .chunks import in_chunks
from .claim import Claim
from .insert import NewRow, insert
from .store import Store

# The headers in which a copy keeps what it knows of the failed row. Its `causation_id` is that row's message id.
_ERROR, _CREATED_AT, _CAUSATION_ID = "failed_error", "failed_created_at", "failed_causation_id"


def write_copies(store: Store, claim: Claim, errors: Mapping[int, str]) -> None:
    """`errors` has the ids of the rows that this transaction has just failed, each with its error's text."""
    table, failed = store.dialect.table(), store.dialect.among(errors)
    store.run(f"UPDATE {table} SET compensations = COALESCE(compensations, 0) + 1 WHERE {failed}")
    envelopes = dict(zip(claim.ids, claim.envelopes, strict=True))
    numbers = store.rows(f"SELECT id, compensations FROM {table} WHERE {failed}")
    for chunk in in_chunks(_copy(row_id, envelopes[row_id], number, errors[row_id]) for row_id, number in numbers):
        # A row with a delay is not ordered.
        insert(store, chunk, due=0, skip_repeats=True)


def _copy(row_id: int, failed: Envelope, number: int, error: str) -> NewRow:
    headers = failed.headers | {_ERROR: error, _CREATED_AT: failed.created_at.isoformat(), CAUSATION_ID: failed.id}
    if CAUSATION_ID in failed.headers:
        headers[_CAUSATION_ID] = failed.headers[CAUSATION_ID]
    return NewRow(
        on_failed_id(row_id, failed.id, number),
        failed.destination,
        failed.name + ON_FAILED_SUFFIX,
        failed.version,
        len(failed.payload),
        failed.payload.decode(),
        key=failed.key,
        headers=msgspec.json.encode(headers).decode(),
        correlation_id=Cause.of(failed).correlation_id[:MAX_CORRELATION_LENGTH],
        tenant=failed.tenant,
    )


def read_copy(copy: Envelope) -> tuple[Envelope, str]:
    """The failed row's envelope, but with the copy's own attempt, and the failed row's error."""
    headers = dict(copy.headers)
    try:
        message_id, error = headers.pop(CAUSATION_ID), headers.pop(_ERROR)
        created_at = datetime.fromisoformat(headers.pop(_CREATED_AT))
    except (KeyError, ValueError):
        raise UnreadableMessage(f"The headers of {copy.name} no longer say which message failed.") from None
    if _CAUSATION_ID in headers:
        headers[CAUSATION_ID] = headers.pop(_CAUSATION_ID)
    name = copy.name.removesuffix(ON_FAILED_SUFFIX)
    return msgspec.structs.replace(copy, id=message_id, name=name, headers=headers, created_at=created_at), error
