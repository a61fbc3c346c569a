"""What a scenario works with: sizes, rounds, databases and processes. All of it ends with the scenario."""

from collections import defaultdict
from contextlib import ExitStack, closing, contextmanager

from ..contenders.outbox import Outbox
from . import arrivals
from .arrivals import BenchmarkError
from .child import Child
from .clock import wait_for
from .databases import VENDORS, temporary_database


class Bench:
    def __init__(self, options, report):
        self.options = options
        self.report = report
        # What one scenario measured for another as well.
        self.shared = {}
        self._stack = ExitStack()

    @contextmanager
    def scope(self):
        """Processes and databases that are made inside end with it."""
        outer = self._stack
        try:
            with ExitStack() as self._stack:
                yield
        finally:
            self._stack = outer

    def keep(self, context):
        return self._stack.enter_context(context)

    def size(self, full, quick):
        return quick if self.options.quick else full

    def rounds(self, usual=3):
        return self.options.rounds or self.size(usual, 1)

    def alternate(self, runs, rounds=3):
        """Each label's results. Every round runs them all, and starts one further down the list."""
        labels, results = list(runs), {label: [] for label in runs}
        for number in range(self.rounds(rounds)):
            first = number % len(labels)
            for label in labels[first:] + labels[:first]:
                results[label].append(runs[label]())
        return results

    def database(self, vendor="postgresql"):
        database = self.keep(temporary_database(vendor))
        self.report.environment[VENDORS[vendor]] = database.describe()
        return database

    def child(self, *python):
        return self.keep(closing(Child(*python)))

    def outbox(self, database, *, kind=Outbox, **options):
        """A Django process with the package installed and migrated."""
        return self.child().host(kind, database.settings, **options)

    def outboxes(self, count, database, **options):
        """The first migrates, and the rest start side by side."""
        first, others = self.outbox(database, **options), [self.child() for _ in range(count - 1)]
        for child in others:
            child.start(Outbox, database.settings, migrate=False, **options)
        for child in others:
            child.result()
        return [first, *others]


def by_measure(results):
    """{label: [{measure: value}]} as {measure: {label: [value]}}."""
    measures = defaultdict(lambda: defaultdict(list))
    for label, rounds in results.items():
        for values in rounds:
            for measure, value in values.items():
                measures[measure][label].append(value)
    return measures


def checked_drain(child, database, expected, *, keys=None, profile="drain"):
    """Messages a second, once all are known to have arrived once and to have been acknowledged."""
    database.level()
    seconds = child.call("timed_drain", profile)
    check_delivery(child, expected, keys=keys)
    return len(expected) / seconds


def check_delivery(child, expected, *, keys=None, times=1):
    numbers = child.call(arrivals.take)
    arrivals.check(numbers, expected, times=times)
    if keys:
        arrivals.check_order(numbers, keys)
    if left := child.call("unsettled"):
        raise BenchmarkError(f"{left} messages arrived but were not acknowledged.")


def fill_and_drain(child, database, count, *, keys=None, profile="drain"):
    database.empty()
    child.call("fill", range(count), *([keys] if keys else []))
    return checked_drain(child, database, range(count), keys=keys, profile=profile)


def wait_until_drained(child):
    wait_for(lambda: not child.call("unsettled"), "the dispatcher to deliver everything")


@contextmanager
def dispatching(dispatcher, observer):
    """`outbox_dispatch` as a service, from when it has delivered the backlog until it has delivered the rest.

    There must be a backlog: its delivery is the sign that the dispatcher is up.
    """
    dispatcher.start("serve")
    wait_until_drained(observer)
    yield
    wait_until_drained(observer)
    dispatcher.process.terminate()
    dispatcher.result()
