"""The long-running process. The supervisor keeps a WorkerGroup for each destination and database,
and a WorkerGroup runs up to CONCURRENCY Workers."""

from .supervisor import Dispatcher

__all__ = ["Dispatcher"]
