"""All of the outbox's SQL, in the order of a row's life: insert, claim, settle, repair, prune."""

from .store import Store

__all__ = ["Store"]
