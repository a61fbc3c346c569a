"""Recent deliveries as bars. The busier the outbox, the shorter the time they cover, so each is a true count."""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from ...compat import time_format
from ...operations.reader import COUNT_LIMIT, Count, Reader, between
from ...schema import Phase
from ...store import stats
from ...store.stats import DueRange
from ..display import Figure, duration, local, number
from ..links import Links

BARS = 30
BAR_SECONDS = (120, 60, 20, 10, 4, 2, 1)


class Bar(NamedTuple):
    place: int
    # Both in hundredths of the highest bar.
    top: int
    height: int
    time: str
    rows: str
    url: str


class Chart(NamedTuple):
    bars: list[Bar]
    bar_length: str
    highest: str
    total: Figure


def deliveries(reader: Reader, links: Links) -> Chart:
    store, destinations = reader.store, reader.destinations(Phase.DELIVERED)
    share = max(COUNT_LIMIT // max(len(destinations), 1), 500)
    longest_ago = _starts(reader.now, BAR_SECONDS[0])[0]
    recent = [DueRange(Phase.DELIVERED, name, after=longest_ago) for name in destinations]
    horizon = max([longest_ago, *filter(None, (stats.time_of_nth_latest(store, each, share + 1) for each in recent))])
    seconds = next((each for each in BAR_SECONDS if _starts(reader.now, each)[0] >= horizon), BAR_SECONDS[-1])
    length = timedelta(seconds=seconds)
    starts = [start for start in _starts(reader.now, seconds) if start + length > min(horizon, reader.now)]

    ranges = [between(Phase.DELIVERED, name, start, start + length) for start in starts for name in destinations]
    counted = stats.count_each(store, [(each, [reader.visible]) for each in ranges], share + 1)
    in_order = (Count(min(visible, share), seen > share) for seen, visible in counted)
    counts = [_sum([next(in_order) for _ in destinations]) for _ in starts]
    highest = max(counts)

    def rows(since: datetime, until: datetime) -> str:
        return links.rows(state="delivered", since=local(since).isoformat(" "), until=local(until).isoformat(" "))

    bars = []
    for place, (start, count) in enumerate(zip(starts, counts, strict=True)):
        height = max(round(100 * count.value / highest.value), 2) if count else 0
        time = time_format(local(start), "H:i" if seconds >= 60 else "H:i:s")
        bars.append(Bar(place, 100 - height, height, time, number(count), rows(start, start + length)))
    return Chart(bars, duration(length), number(highest), Figure(_sum(counts), rows(starts[0], starts[-1] + length)))


def _starts(now: datetime, seconds: int) -> list[datetime]:
    """On round times. The last bar is still filling."""
    last = int(now.timestamp()) // seconds
    return [datetime.fromtimestamp(each * seconds, UTC) for each in range(last - BARS + 1, last + 1)]


def _sum(counts: list[Count]) -> Count:
    return Count(sum(count.value for count in counts), any(count.capped for count in counts))
