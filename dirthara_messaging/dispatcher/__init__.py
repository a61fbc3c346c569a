"""The long-running process. Start at worker.py, which is one thread's loop: claim, send, settle.

The supervisor keeps a WorkerGroup for each destination and database, and a group runs up to CONCURRENCY workers.
"""

from .supervisor import Dispatcher

__all__ = ["Dispatcher"]
