"""The payload that every contender carries, and the check that each one arrived exactly once."""

from array import array

NOTE = "n" * 170
_NUMBER_STARTS = len('{"order_id":')

# Four bytes for each message, so that the record of a long run hardly shows in the dispatcher's memory.
arrived = array("I")


class BenchmarkError(Exception):
    """A run whose figures must not be used."""


def payload(number, keys=1):
    """About 250 bytes as JSON. The keyed scenarios order by `customer`."""
    return {"order_id": number, "customer": f"{number % keys:024d}", "note": NOTE, "cents": 1999}


def receive_json(body):
    """The no-op receiver of contenders that hand over bytes."""
    arrived.append(int(body[_NUMBER_STARTS : body.index(b",")]))


def take():
    """The numbers that arrived in this process since the last call, in order."""
    numbers = arrived[:]
    del arrived[:]
    return numbers


def check(numbers, expected, *, times=1):
    """Raise unless each expected number arrived `times` times, and nothing else did."""
    # A list, as a set of a long run's ten million numbers would take gigabytes.
    counts = [0] * (1 + max(max(numbers, default=0), max(expected)))
    for number in numbers:
        counts[number] += 1
    missing = sum(counts[number] < times for number in expected)
    repeated = sum(counts[number] > times for number in expected)
    unknown = len(numbers) - sum(counts[number] for number in expected)
    if missing or repeated or unknown:
        raise BenchmarkError(f"Of {len(expected)} messages: {missing} missing, {repeated} repeated, {unknown} unknown.")


def check_order(numbers, keys):
    latest = {}
    for number in numbers:
        if number < latest.get(number % keys, -1):
            raise BenchmarkError(f"Message {number} arrived after {latest[number % keys]}, which has the same key.")
        latest[number % keys] = number
