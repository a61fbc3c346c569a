from ...store import Store, keys
from .base import Claim, IdempotencyStore, Record


class DatabaseStore(IdempotencyStore):
    """The key is a row in the command's own transaction, so it commits and rolls back with the command."""

    def claim(self, claim: Claim) -> Record | None:
        row = keys.claim(Store.using(claim.using), claim.digest, claim.fingerprint, claim.ttl)
        return None if row is None else Record(*row)

    def complete(self, claim: Claim, result: str) -> None:
        keys.complete(Store.using(claim.using), claim.digest, claim.fingerprint, claim.ttl, result)

    def release(self, claim: Claim) -> None:
        keys.release(Store.using(claim.using), claim.digest)
