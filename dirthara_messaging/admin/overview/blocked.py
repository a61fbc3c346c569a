"""Keys whose first row has failed or waits for a retry, those with most rows behind them first."""

from collections import Counter
from typing import NamedTuple

from ...outbox.store import survey
from ...outbox.store.survey import Stretch
from ...outbox.store.walk import Position, Run
from ...schema import Phase
from ..display import Figure, Mention
from ..links import Links
from ..reader import Reader, Row
from ..selection import Selection
from ..states import situation_of

KEYS_SHOWN = 8
ROWS_READ = 1_000


class BlockedKey(NamedTuple):
    url: str
    head: Mention
    behind: Figure


class Blocked(NamedTuple):
    keys: list[BlockedKey]
    total: Figure


def blocked_keys(reader: Reader, links: Links) -> Blocked:
    runs = reader.runs(Selection(reader.alias, "blocking"))
    oldest = reader.page(runs, KEYS_SHOWN, reach=ROWS_READ).ids
    heads = [
        row
        for row in reader.load(dict.fromkeys(_heads_of_longest_queues(reader) + oldest))
        if situation_of(row, row.seen_at) in ("failed", "retrying")
    ]
    keys = sorted((_describe(reader, links, row) for row in heads[:KEYS_SHOWN]), key=lambda key: -key.behind.count.value)
    total = reader.count(runs, limit=ROWS_READ)
    return Blocked(keys, Figure(total._replace(value=max(total.value, len(keys))), links.rows(state="blocking")))


def _heads_of_longest_queues(reader: Reader) -> list[int]:
    held: Counter[tuple[str, int]] = Counter()
    for destination in reader.destinations[Phase.HELD]:
        lanes = survey.rows_by_lane(reader.store, Stretch(Phase.HELD, destination), ROWS_READ)
        held.update({(destination, lane): count for lane, count in lanes.items()})
    queues = [Run.of_lane(reader.store, lane, destination) for (destination, lane), _ in held.most_common(KEYS_SHOWN)]
    return [row_id for queue in queues for row_id in reader.page([queue], 1).ids]


def _describe(reader: Reader, links: Links, head: Row) -> BlockedKey:
    queue = Run.of_lane(reader.store, head.lane or 0, head.destination)
    of_key = {"key": head.key or "", "destination": head.destination}
    behind = reader.count([queue], Position(None, head.pk), limit=ROWS_READ)
    return BlockedKey(links.rows(**of_key), Mention.of(head, links), Figure(behind, links.rows(**of_key, state="pending")))
