"""Which lanes have a row under way, so that one key is never worked on twice at a time.

A lane's front usually shows that. It does not when rows came in ahead of the leased one, by a replay or a late
commit. No index covers leases, so each claim lists its keyed rows in the destination's row, under that row's lock.
"""

from itertools import chain

import msgspec

from ..schema import DESTINATION_TABLE
from .store import Store

_decode = msgspec.json.Decoder(dict[int, list[int]]).decode


def listed_ids(listed: str) -> set[int]:
    return set(chain.from_iterable(_decode(listed or "{}").values()))


class Busy:
    def __init__(self, store: Store, listed: str, finished_token: int | None) -> None:
        """`listed` is the destination's `keyed_claims`. Those that were settled since drop out."""
        claims = {token: ids for token, ids in _decode(listed or "{}").items() if token != finished_token}
        self.lanes: set[int] = set()
        self._claims: dict[int, list[int]] = {}
        if not claims:
            return
        dialect = store.dialect
        for token, lane, is_live in store.rows(
            f"SELECT lease_token, lane, lease_until > {dialect.now} FROM {dialect.table()}"
            f" WHERE {dialect.among(set(chain.from_iterable(claims.values())))} AND lease_token IS NOT NULL"
        ):
            if token in claims:
                self._claims[token] = claims[token]
                if is_live:
                    self.lanes.add(lane)

    def add(self, store: Store, destination: str, token: int, taken: dict[int, int | None]) -> None:
        if keyed := [row_id for row_id, lane in taken.items() if lane is not None]:
            listed = msgspec.json.encode(self._claims | {token: keyed}).decode()
            store.run(f"UPDATE {DESTINATION_TABLE} SET keyed_claims = %s WHERE name = %s", [listed, destination])
