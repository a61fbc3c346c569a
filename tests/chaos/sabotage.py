"""Ways to break a dispatcher, inside its own process, to show that the checker can fail."""

from unittest.mock import patch


def fencing():
    """A dispatcher that has lost its lease neither notices nor is refused."""
    patch("dirthara_messaging.store.settle._runnable", lambda store, claim, ids: store.dialect.among(ids)).start()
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

    from dirthara_messaging.destinations.transactions import Transactions
    from dirthara_messaging.store.guard import TransactionGuard

    transact = Transactions._transact

    def in_two_steps(transactions, store, claim, ids, handle):
        with atomic(), TransactionGuard(store.connection, "The handler") as guard:
            handle()
            guard.check()
        transact(transactions, store, claim, ids, lambda: None)

    patch.object(Transactions, "_transact", in_two_steps).start()


def guard():
    """Nothing checks that the handler's transaction is still the one that began."""
    from dirthara_messaging.store.guard import TransactionGuard

    patch.object(TransactionGuard, "check", lambda guard: None).start()
    patch.object(TransactionGuard, "_execute", lambda guard, execute, *rest: execute(*rest)).start()


SABOTAGES = {each.__name__: each for each in (fencing, ordering, transaction, guard)}
