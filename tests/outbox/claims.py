"""A dispatcher's steps, one at a time."""

import json

from django.db import connection

from dirthara_messaging.store import Store, repair
from dirthara_messaging.store.claim import Claimer
from dirthara_messaging.store.due import Scope
from dirthara_messaging.store.settle import Failure, settle


def claim(limit=500, destination="remote"):
    claimer = Claimer(Scope(destination), "tests", "worker", 30)
    while not (taken := claimer.claim(Store(connection), limit)) and claimer.only_held_rows:
        pass
    return taken


def numbers(taken):
    return [json.loads(envelope.payload)["number"] for envelope in taken.envelopes] if taken else []


def deliver(taken):
    if taken:
        settle(Store(connection), taken, taken.ids, {}, {})
    return numbers(taken)


def fail(taken, retry_in=None):
    settle(Store(connection), taken, [], dict.fromkeys(taken.ids, Failure("no", retry_in)), {})


def pass_time(seconds):
    repair.pass_time(Store(connection), seconds)
