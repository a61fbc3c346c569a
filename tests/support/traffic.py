"""A little of everything, for tests that ask whether the outbox works in some setting."""

from collections import defaultdict

from tests.testapp.messages import Job, Parcel

from .outbox import commit, effects, wait_for_deliveries

KEYS = 3


def publish_traffic(count=90, start=0, script=""):
    """That many jobs and that many parcels. A number's remainder is its key."""
    for key in range(KEYS):
        numbers = [number for number in range(start, start + count) if number % KEYS == key]
        commit([kind(number, script) for kind in (Job, Parcel) for number in numbers], key=key)


def assert_traffic_arrives(broker, count=90, *, repeats=False):
    wait_for_deliveries(2 * count)
    for numbers in (effects(), dict.fromkeys(broker.numbers) if repeats else broker.numbers):
        by_key = defaultdict(list)
        for number in numbers:
            by_key[number % KEYS].append(number)
        assert by_key == {key: list(range(key, count, KEYS)) for key in range(KEYS)}
