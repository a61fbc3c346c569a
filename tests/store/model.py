"""The store's rules for one destination, without SQL, locks, indexes or held rows."""

from dataclasses import dataclass


@dataclass
class Row:
    # None when it takes no part in ordering.
    key: str | None
    due: int
    state: str = "waiting"
    attempts: int = 0
    token: int | None = None
    lease_until: int = 0
    unsettled_claims: int = 0
    claims_before: int = 0
    last_try_was_interrupted: bool = False


class Model:
    def __init__(self):
        self.now = 0
        self.rows = {}

    def states(self):
        def state(row):
            return row.state if row.state != "waiting" else "pending" if row.token is None else "processing"

        return {row_id: (state(row), row.attempts) for row_id, row in self.rows.items()}

    def is_leased(self, row):
        return row.token is not None and row.lease_until > self.now

    def is_takeable(self, row_id):
        row = self.rows[row_id]
        return row.state == "waiting" and row.due <= self.now and not self.is_leased(row)

    def ahead_of(self, row_id):
        key = self.rows[row_id].key
        return {
            other
            for other, row in self.rows.items()
            if key and row.key == key and other < row_id and row.state != "delivered"
        }

    def working_on_key_of(self, row_id):
        """The tokens of live leases."""
        key = self.rows[row_id].key
        return {row.token for row in self.rows.values() if key and row.key == key and self.is_leased(row)}

    def available(self):
        return [
            row_id
            for row_id in self.rows
            if self.is_takeable(row_id) and not self.ahead_of(row_id) and not self.working_on_key_of(row_id)
        ]

    def held_by(self, token):
        return {row_id: row for row_id, row in self.rows.items() if row.token == token}

    def lease(self, ids, token, seconds):
        for row_id in ids:
            row = self.rows[row_id]
            row.token, row.lease_until = token, self.now + seconds
            row.claims_before, row.unsettled_claims = row.unsettled_claims, row.unsettled_claims + 1

    def renew(self, token, seconds):
        for row in self.held_by(token).values():
            row.lease_until = self.now + seconds

    def acknowledge(self, token, row_id):
        row = self.held_by(token).get(row_id)
        if row is None or not row.unsettled_claims:
            return False
        row.state, row.attempts, row.unsettled_claims = "delivered", row.attempts + 1, 0
        return True

    def settle(self, token, outcomes, keep):
        """An outcome is "delivered", "unsent", "interrupted", "failed", or the seconds until a retry."""
        delivered = 0
        for row_id, row in self.held_by(token).items():
            row.token = None
            if row.state != "delivered":
                self._settle_row(row, outcomes[row_id])
            delivered += row.state == "delivered"
            if row.state == "delivered" and not keep:
                del self.rows[row_id]
        return delivered

    def _settle_row(self, row, outcome):
        was_taken_back = outcome == "delivered" and not row.unsettled_claims
        is_excused = outcome == "interrupted" and not row.last_try_was_interrupted
        if outcome not in ("unsent", "delivered"):
            row.last_try_was_interrupted = outcome == "interrupted"
        if outcome == "unsent" or was_taken_back or is_excused:
            row.unsettled_claims = row.claims_before
            return
        row.attempts, row.unsettled_claims = row.attempts + 1, 0
        if outcome in ("delivered", "failed"):
            row.state = outcome
        else:
            row.due = self.now + (0 if outcome == "interrupted" else outcome)

    def take_back(self, replayed_id):
        """Later rows of its key that are under way must go again."""
        key = self.rows[replayed_id].key
        for row_id, row in self.rows.items():
            if key and row.key == key and row_id > replayed_id and row.token is not None:
                row.unsettled_claims = 0

    def repair(self, action, row_id):
        """Say whether the action fits the row."""
        row = self.rows[row_id]
        if action == "RETRY" and row.state == "failed":
            self.rows[row_id] = Row(row.key, self.now, last_try_was_interrupted=row.last_try_was_interrupted)
        elif action == "REPLAY" and row.state == "delivered":
            self.rows[row_id] = Row(row.key, self.now)
            self.take_back(row_id)
        elif action == "SEND_NOW" and row.state == "waiting" and row.token is None and row.due > self.now:
            row.due = self.now
        elif action == "DISCARD" and row.state != "delivered" and not self.is_leased(row):
            del self.rows[row_id]
        elif action == "RECOVER" and row.state == "waiting" and row.token is not None and not self.is_leased(row):
            row.token = None
        else:
            return False
        return True

    def prune(self):
        self.rows = {
            row_id: row for row_id, row in self.rows.items() if row.state != "delivered" or self.is_leased(row)
        }
