"""Copy kept rows to another destination, inside the database."""

from collections.abc import Sequence

from ..schema import MESSAGE_TABLE
from .store import Store


def copy_to(store: Store, destination: str, ids: Sequence[int]) -> list[str]:
    """Copy up to about a thousand rows, oldest first, and return the names of those whose message was new there."""
    dialect = store.dialect
    with store.transaction():
        # Two copies that run at once take turns, so the second sees what the first wrote.
        store.lock_destination(destination)
        lacking = store.rows(
            f"SELECT id, message_id, name FROM {dialect.table()} WHERE {dialect.among(ids)} AND size > 0 AND"
            f" (SELECT 1 FROM {MESSAGE_TABLE} there WHERE there.message_id = {MESSAGE_TABLE}.message_id"
            " AND there.destination = %s) IS NULL ORDER BY id DESC",
            [destination],
        )
        firsts = dict({message_id: (row_id, name) for row_id, message_id, name in lacking}.values())
        if firsts:
            same = (
                f"message_id, name, version, {dialect.key}, lane, correlation_id, created_at, deduplicated,"
                " size, headers, payload"
            )
            store.run(
                f"INSERT INTO {MESSAGE_TABLE} (destination, in_order, {same})"
                f" SELECT %s, lane IS NOT NULL, {same} FROM {MESSAGE_TABLE} kept WHERE {dialect.among(firsts)}"
                f" AND size > 0 ORDER BY created_at, id{dialect.ignore_conflict.format(column=f'{MESSAGE_TABLE}.id')}",
                [destination],
            )
    return list(firsts.values())
