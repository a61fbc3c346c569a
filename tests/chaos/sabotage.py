"""Ways to break a dispatcher, inside its own process, to show that the checker can fail."""

from unittest.mock import patch


def fencing():
    """A dispatcher that has lost its lease neither notices nor is refused."""
    patch("dirthara_messaging.store.settle._runnable", lambda store, claim, row_id: f"id = {row_id}").start()
    patch("dirthara_messaging.store.settle._ours", lambda store, claim, ids: store.dialect.among(ids)).start()
    patch("dirthara_messaging.destinations.batch.Batch.begin", lambda batch, rows: True).start()


def ordering():
    """A claim takes keyed rows as it takes any other."""
    from dirthara_messaging.store.claim import Claimer

    read = Claimer._candidates

    def candidates(*arguments):
        return [(row_id, None, *rest) for row_id, _, *rest in read(*arguments)]

    patch.object(Claimer, "_candidates", candidates).start()


def transaction():
    """The handler commits first, and the row is acknowledged after that."""
    from django.db.transaction import atomic

    from dirthara_messaging.destinations.local import LocalDestination
    from dirthara_messaging.store.guard import TransactionGuard

    run_handlers, transact = LocalDestination.handle, LocalDestination._transact

    def in_two_steps(delivery, store, claim, row_id, envelope):
        with atomic(), TransactionGuard(store.connection, "The handler") as guard:
            run_handlers(delivery, store, envelope)
            guard.check()
        transact(delivery, store, claim, row_id, envelope)

    patch.object(LocalDestination, "handle", lambda *_: None).start()
    patch.object(LocalDestination, "_transact", in_two_steps).start()


def guard():
    """Nothing checks that the handler's transaction is still the one that began."""
    from dirthara_messaging.store.guard import TransactionGuard

    patch.object(TransactionGuard, "check", lambda guard: None).start()
    patch.object(TransactionGuard, "_execute", lambda guard, execute, *rest: execute(*rest)).start()


SABOTAGES = {each.__name__: each for each in (fencing, ordering, transaction, guard)}
