"""Read the text that rows hold, for a search that no database makes in the same way as the others."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from .store import Store

# Rows up to this size are read all at once. Larger ones may have megabytes, and are read a few at a time.
_SMALL_BYTES = 8_000
_BYTES_AT_A_TIME = 8_000_000


class Texts(NamedTuple):
    id: int
    payload: str
    # As JSON.
    headers: str | None
    key: str | None
    replace_key: str | None
    correlation_id: str | None
    last_error: str


def read_texts(store: Store, ids: Collection[int]) -> Iterator[Texts]:
    """Of up to about a thousand rows, in no order."""
    dialect = store.dialect

    def read(payload: str, some: Collection[int]) -> list[tuple[int, Texts]]:
        columns = f"size, id, {payload}, headers, {dialect.key}, replace_key, correlation_id, last_error"
        rows = store.rows(f"SELECT {columns} FROM {dialect.table()} WHERE {dialect.among(some)}") if some else []
        return [(row[0], Texts._make(row[1:])) for row in rows]

    large, room = [], _BYTES_AT_A_TIME
    for size, texts in read(f"CASE WHEN size <= {_SMALL_BYTES} THEN payload END", ids):
        if size <= _SMALL_BYTES:
            yield texts
            continue
        large.append(texts.id)
        if (room := room - size) <= 0:
            yield from (whole for _, whole in read("payload", large))
            large, room = [], _BYTES_AT_A_TIME
    yield from (whole for _, whole in read("payload", large))
