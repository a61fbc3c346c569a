"""Where in the lane index the rows of some keys lie. No index has the keys themselves."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from django.db.models import Q

from ..models import OutboxMessage
from ..schema import REPLACE_LANES, lane_of, lanes_of_all_tenants

# Beyond these, a filter goes without the index.
_MOST_KEYS, _MOST_LANES = 1_000, 10_000


class KeyLanes:
    """With no `tenants`, of every tenant."""

    def __init__(self, keys: Sequence[str], tenants: Sequence[str]) -> None:
        self.keys, self.tenants = keys, tenants
        # Those that can be worked out.
        self.known = {lane_of(key, tenant) for key in keys for tenant in tenants or (None,)}

    def other_ranges(self) -> Iterator[tuple[int, int]]:
        """The first and last lane of each stretch that may have more rows: another tenant's, or with a replace_key."""
        of_keys = () if self.tenants else map(lanes_of_all_tenants, self.keys)
        apart = {(first, last) for first, last in of_keys if not REPLACE_LANES[0] <= first <= REPLACE_LANES[1]}
        for first, last in [REPLACE_LANES, *apart]:
            edges = [first - 1, *sorted(lane for lane in self.known if first <= lane <= last), last + 1]
            yield from ((before + 1, after - 1) for before, after in pairwise(edges) if after - before > 1)

    def condition(self, alias: str) -> Q:
        """It looks up the other lanes now. Given their ranges, a database would often read the whole table."""
        with_key, lanes = Q(key__in=self.keys), set[int | None](self.known)
        if len(self.keys) > _MOST_KEYS:
            return with_key
        for each in self.other_ranges():
            rows = OutboxMessage.objects.using(alias).filter(with_key, lane__range=each)
            lanes.update(rows.values_list("lane", flat=True).distinct()[: _MOST_LANES + 1])
            if len(lanes) > _MOST_LANES:
                return with_key
        return with_key & Q(lane__in=lanes)
