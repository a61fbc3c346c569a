"""Cut rows into lists that one INSERT can take."""

from collections.abc import Iterable, Iterator

from .insert import NewRow

CHUNK_ROWS = 1_000
CHUNK_BYTES = 1_000_000


def in_chunks(rows: Iterable[NewRow]) -> Iterator[list[NewRow]]:
    chunk: list[NewRow] = []
    size = 0
    for row in rows:
        row_size = row.size + len(row.headers or "") + len(row.key or "")
        if chunk and (len(chunk) == CHUNK_ROWS or size + row_size > CHUNK_BYTES):
            yield chunk
            chunk, size = [], 0
        chunk.append(row)
        size += row_size
    if chunk:
        yield chunk
