"""The results that idempotent commands have stored in the database. They belong to no row, and name no tenant."""

from datetime import datetime

from django.db.models import Q

from ..models import IdempotencyRecord
from .contains import Contains

# Each may hold a megabyte.
_READ_AT_A_TIME = 200


class StoredResults:
    """Those that have the text, found once."""

    def __init__(self, alias: str, contains: Contains | None) -> None:
        self._records = IdempotencyRecord.objects.using(alias).filter(result__isnull=False)
        self._found: list[tuple[str, datetime]] = []
        unread = self._records.order_by("digest").values_list("digest", "expires_at", "result")
        after = Q()
        while contains and (page := list(unread.filter(after)[:_READ_AT_A_TIME])):
            self._found += [(digest, expiry) for digest, expiry, result in page if contains.is_in_json(result or "")]
            after = Q(digest__gt=page[-1][0])

    def __len__(self) -> int:
        return len(self._found)

    def erase(self) -> int:
        """The keys stay, so no command runs twice. A key that was used anew has another expiry, and is left."""
        return sum(
            self._records.filter(digest=digest, expires_at=expiry).update(result=None) for digest, expiry in self._found
        )
