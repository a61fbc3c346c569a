"""What the inbox reads and changes, beside inserting."""

from collections.abc import Collection

from ..schema import MESSAGE_TABLE
from .store import Store


def stored_ids(store: Store, message_ids: Collection[str]) -> list[tuple[str, str]]:
    """The message id and destination of every row that has one of these ids."""
    dialect = store.dialect
    return store.rows(
        f"SELECT {dialect.message_id}, destination FROM {MESSAGE_TABLE} WHERE {dialect.among_messages(message_ids)}"
    )


def stored_payload(store: Store, message_id: str, destination: str) -> str:
    """Empty if there is no such row."""
    query = f"SELECT payload FROM {MESSAGE_TABLE} WHERE message_id = %s AND destination = %s"
    return "".join(store.column(query, [message_id, destination]))


def write_note(store: Store, message_id: str, destination: str, note: str) -> None:
    store.run(
        f"UPDATE {MESSAGE_TABLE} SET last_error = %s WHERE message_id = %s AND destination = %s",
        [note, message_id, destination],
    )
