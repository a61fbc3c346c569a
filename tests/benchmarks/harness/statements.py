"""Count the statements that this process sends to PostgreSQL, through Django's cursor or the driver's."""

import time

import psycopg

_moments = []


def start_counting():
    execute = psycopg.Cursor.execute

    def counted(*args, **kwargs):
        _moments.append(time.monotonic())
        return execute(*args, **kwargs)

    psycopg.Cursor.execute = counted


def between(start, end):
    return sum(start <= moment <= end for moment in _moments)
