"""A script is steps joined by commas, such as "sleep 0.5, fail 2". It lets a test steer another process."""

import os
import time
from pathlib import Path

from django.db import connection

from dirthara_messaging.transports import PermanentFailure, RetryLater, TransportUnavailable

from . import habits


def follow(script, envelope):
    for step in filter(None, script.split(",")):
        verb, _, argument = step.strip().partition(" ")
        if verb == "sleep":
            time.sleep(float(argument))
        elif verb == "query-sleep":
            with connection.cursor() as cursor:
                cursor.execute(f"SELECT {'pg_sleep' if connection.vendor == 'postgresql' else 'SLEEP'}({argument})")
        elif verb == "touch":
            Path(argument).touch()
        elif verb == "wait":
            while not Path(argument).exists():
                time.sleep(0.01)
        elif verb == "fail" and envelope.attempt <= int(argument or 10**9):
            raise RuntimeError(f"scripted failure on attempt {envelope.attempt}")
        elif verb == "fail-while" and Path(argument).exists():
            raise RuntimeError("scripted failure")
        elif verb == "permanent":
            raise PermanentFailure("scripted")
        elif verb == "later":
            raise RetryLater(float(argument))
        elif verb == "outage":
            raise TransportUnavailable("scripted outage")
        elif verb == "habit":
            name, _, argument = argument.partition(" ")
            getattr(habits, name)(*argument.split())
        elif verb == "crash":
            os._exit(1)
        elif verb == "exit":
            raise SystemExit(3)
