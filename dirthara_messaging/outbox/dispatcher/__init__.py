"""The long-running process. The supervisor keeps a Station for each destination and database,
and a Station runs up to CONCURRENCY Workers."""

from .supervisor import Dispatcher

__all__ = ["Dispatcher"]
