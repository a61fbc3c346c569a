"""Copy kept rows to another destination, inside the database."""

from collections.abc import Sequence

from ..schema import MESSAGE_TABLE
from .store import Store


def copy_to(store: Store, destination: str, ids: Sequence[int]) -> list[str]:
    """Inside a transaction, copy up to about a thousand rows, oldest first. Return the message ids that were new."""
    dialect = store.dialect
    # Two copies that run at once take turns, so the second sees what the first wrote.
    store.lock_destination(destination)
    lacking = store.rows(
        f"SELECT {dialect.message_id}, id FROM {dialect.table()} WHERE {dialect.among(ids)} AND size > 0 AND"
        f" (SELECT 1 FROM {MESSAGE_TABLE} there WHERE there.message_id = {MESSAGE_TABLE}.message_id"
        " AND there.destination = %s) IS NULL ORDER BY id DESC",
        [destination],
    )
    # Of a message's rows, the one with the lowest id stays in the dict.
    if firsts := dict(lacking):
        same = (
            f"message_id, name, version, {dialect.key}, lane, correlation_id, created_at, deduplicated,"
            " tenant, size, headers, payload"
        )
        store.run(
            f"INSERT INTO {MESSAGE_TABLE} (destination, in_order, {same})"
            f" SELECT %s, lane IS NOT NULL, {same} FROM {MESSAGE_TABLE} kept WHERE {dialect.among(firsts.values())}"
            f" AND size > 0 ORDER BY created_at, id{dialect.ignore_conflict.format(column=f'{MESSAGE_TABLE}.id')}",
            [destination],
        )
    return list(firsts)
