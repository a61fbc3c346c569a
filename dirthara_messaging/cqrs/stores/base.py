from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, eq=False)
class Claim:
    """One dispatch's request to take a key. Both hashes are 64 hex digits."""

    digest: str
    fingerprint: str
    ttl: float
    using: str


class Record(NamedTuple):
    """The command that has the key. It has no result when seen from inside its own handler, or once erased."""

    fingerprint: str
    result: str | None


class IdempotencyStore(ABC):
    """Built once as Store(**OPTIONS), and shared by all threads."""

    @abstractmethod
    def claim(self, claim: Claim) -> Record | None:
        """Take the key and return None, or return its record. Wait while another connection is running it.

        Called inside the command's transaction.
        """

    @abstractmethod
    def complete(self, claim: Claim, result: str) -> None:
        """Keep the result for `claim.ttl` seconds. Called inside the transaction, which may still roll back."""

    @abstractmethod
    def release(self, claim: Claim) -> None:
        """The dispatch raised, and its transaction is over. Free the key if this claim holds it uncommitted."""
