"""Run many small queries as one statement, so that round trips do not grow with the number of destinations."""

from collections.abc import Sequence
from typing import Any

from .store import Store

# SQL and its parameters.
Query = tuple[str, Sequence[object]]

# SQLite takes no more parts in a UNION.
_PER_STATEMENT = 500


def value_of_each(store: Store, queries: Sequence[Query]) -> list[Any]:
    """For queries of one column and at most one row. None where there is no row."""
    values: list[Any] = []
    for start in range(0, len(queries), _PER_STATEMENT):
        chunk = queries[start : start + _PER_STATEMENT]
        values += store.rows("SELECT " + ", ".join(f"({sql})" for sql, _ in chunk), _parameters(chunk))[0]
    return values


def rows_of_each(store: Store, queries: Sequence[Query]) -> list[list[Any]]:
    """For queries with the same columns. Each one's rows come in no particular order."""
    rows: list[list[Any]] = [[] for _ in queries]
    for start in range(0, len(queries), _PER_STATEMENT):
        chunk = queries[start : start + _PER_STATEMENT]
        parts = (f"SELECT {number}, part.* FROM ({sql}) part" for number, (sql, _) in enumerate(chunk, start))
        for row in store.rows(" UNION ALL ".join(parts), _parameters(chunk)):
            rows[row[0]].append(row[1:])
    return rows


def _parameters(queries: Sequence[Query]) -> list[object]:
    return [param for _, params in queries for param in params]
