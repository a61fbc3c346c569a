"""The suite's settings, in a process that cannot import psycopg 3. Django then takes psycopg2."""

import sys

sys.modules["psycopg"] = None

from tests.settings import *  # noqa: E402, F403
