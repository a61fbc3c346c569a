"""Where the databases differ. The rules themselves are written once, in the modules above."""

from .base import Charset, Connection, Dialect, SessionTimeout, Writers
from .mysql import MySQL
from .postgresql import PostgreSQL
from .sqlite import SQLite

__all__ = ["DIALECTS", "Charset", "Connection", "Dialect", "SessionTimeout", "Writers"]

DIALECTS: dict[str, Dialect] = {"postgresql": PostgreSQL(), "mysql": MySQL(), "sqlite": SQLite()}
