from dataclasses import dataclass


@dataclass(frozen=True)
class Numbered:
    number: int
    # Its batch handler fails until the operator cures it.
    is_poison: bool = False


class Job(Numbered):
    """For a default handler."""


class Chore(Numbered):
    """For a batch handler."""


class Errand(Numbered):
    """For a handler with atomic=False."""


class Reminder(Numbered):
    """Publishers replace and cancel these."""


class Counted(Numbered):
    """An event for a projection's batch handler."""


class Recounted(Numbered):
    """Another event for the same batch handler."""


class Marked(Numbered):
    """An event for the same projection's single handler."""


class Letter(Numbered):
    """For the transport that sends one at a time."""


class Parcel(Numbered):
    """For the pipelined transport."""


# The kinds that share a destination also share its keys.
BY_DESTINATION = {
    "local": [Job, Job, Job, Chore, Chore, Errand, Reminder],
    "projection:tally": [Counted, Recounted, Marked],
    "single": [Letter],
    "pipelined": [Parcel],
}
BATCHED = (Chore, Counted, Recounted)
WITH_ON_FAILED = (Job, Chore, Errand)
