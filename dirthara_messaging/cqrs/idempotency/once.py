"""Claim the key, then run the handler or answer with the first result."""

from collections import Counter
from functools import partial
from typing import Any

from django.db import connections

from ...conf import from_settings, get_settings
from ...context import current_tenant
from ...exceptions import DuplicateCommand, IdempotencyConflict, ResultUnavailable, dotted
from ...registry import Handler, get_catalog
from ...registry.handlers import COMMAND, handlers_of
from ...registry.types import default_name
from ...store.conflicts import can_rerun, rerun_on_conflict
from ..stores import Claim, Record, get_store
from ..unit_of_work import UnitOfWork
from .keys import KeyStrategy, key_source
from .results import Results

# Above READ COMMITTED, a duplicate that waited for the first command needs a new transaction to see its key.
CLAIM_RERUNS = 3


class Once:
    def __init__(self, scope: str, handler: Handler, strategy: KeyStrategy) -> None:
        self.scope = scope
        self.handler = handler
        self.strategy = strategy
        self.results = Results(handler)

    def claim_for(self, command: object, using: str) -> Claim | None:
        digests = self.strategy.digests(command, self.scope, current_tenant(connections[using]))
        return Claim(*digests, get_settings().idempotency.ttl, using) if digests else None

    def run(self, command: object, claim: Claim) -> Any:
        store, connection = get_store(), connections[claim.using]
        # Only the claim is run again. Once the handler has begun, a conflict is the caller's to deal with.
        claiming = False

        def transact() -> Any:
            nonlocal claiming
            claiming = False
            with UnitOfWork(claim.using) as unit:
                unit.undo.append(partial(store.release, claim))
                claiming = True
                first = store.claim(claim)
                claiming = False
                if first is None:
                    result = unit.run(self.handler, command)
                    store.complete(claim, self.results.encode(result))
                    return result
                # Lets go of the key's row, which an outer transaction would keep locked.
                connection.set_rollback(True)
            return self._answer_duplicate(claim, first)

        return rerun_on_conflict(
            connection, transact, times=CLAIM_RERUNS, when=lambda error: claiming and can_rerun(connection, error)
        )

    def _answer_duplicate(self, claim: Claim, first: Record) -> Any:
        label = self.strategy.label
        if first.fingerprint != claim.fingerprint:
            raise IdempotencyConflict(
                f"An earlier {label} had the same {self.strategy}, but other data. Give a new request a new key."
            )
        if get_settings().idempotency.strict:
            raise DuplicateCommand(f"{label} already ran under this idempotency key.")
        if first.result is None:
            raise ResultUnavailable(
                f"{label} has no result under this idempotency key. Either it already ran and its result was erased,"
                " or it was dispatched under its own key while it ran, and needs another key."
            )
        return self.results.decode(first.result)


@from_settings
def keyed_commands() -> dict[type, Once]:
    handlers = handlers_of(COMMAND)
    sources = {cls: marked for cls in handlers if (marked := key_source(cls)) is not None}
    # Moving a class within its app keeps its keys. Two classes with one name are told apart by their modules.
    names = Counter(map(default_name, sources))
    return {
        cls: Once(
            default_name(cls) if names[default_name(cls)] == 1 else dotted(cls),
            handlers[cls].handler,
            KeyStrategy(cls, marked, get_catalog().codecs),
        )
        for cls, marked in sources.items()
    }
