"""Publish, claim, settle, fail, expire, repair and prune in any order, and compare the store with model.py."""

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from dirthara_messaging import operations
from dirthara_messaging.exceptions import ConnectionLost, dotted
from dirthara_messaging.store import Store, repair
from dirthara_messaging.store.bookmarks import LaneBookmarks
from dirthara_messaging.store.claim import Claimer
from dirthara_messaging.store.due import Scope
from dirthara_messaging.store.prune import Expired, prune_batch
from dirthara_messaging.store.settle import Failure, acknowledge, renew, settle
from dirthara_messaging.store.stranded import StrandedRows
from tests.support.outbox import commit, rows
from tests.testapp.messages import Parcel

from .model import Model, Row

# Every duration is so long that the real time which a test takes counts for nothing.
HOUR = 3_600
LEASE = 2 * HOUR
KEYS = st.sampled_from(["a", "A", None])
OUTCOMES = st.sampled_from(["delivered", "unsent", "interrupted", "failed", 0, HOUR])

with_claims = precondition(lambda machine: machine.claims)


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        rows.all().delete()
        self.store, self.model = Store.using("default"), Model()
        self.claimers = [Claimer(Scope("remote"), "tests", name, LEASE) for name in "AB"]
        # Unsettled claims, however stale, and the tokens of those whose rows have all arrived.
        self.claims, self.arrived = [], set()

    @initialize(keys=st.lists(KEYS, min_size=3, max_size=8))
    def start_with_a_backlog(self, keys):
        for key in keys:
            self.publish(key, 1, 0)

    @rule(key=KEYS, count=st.integers(1, 4), delay=st.sampled_from([0, 0, 0, HOUR]))
    def publish(self, key, count, delay):
        commit(map(Parcel, range(count)), key=key, delay=delay)
        for row_id in rows.order_by("-id").values_list("id", flat=True)[:count]:
            self.model.rows[row_id] = Row(None if delay else key, self.model.now + delay)

    @rule(worker=st.integers(0, 1), limit=st.integers(1, 5))
    def claim(self, worker, limit):
        self._claim(worker, limit)

    def _claim(self, worker, limit, after=None):
        model, claimer = self.model, self.claimers[worker]
        while not (claim := claimer.claim(self.store, limit, after=after)) and claimer.only_held_rows:
            pass
        # A claim may clear the expired lease of a row that has to wait for another.
        for row_id in rows.pending().values_list("id", flat=True):
            if model.is_takeable(row_id) and model.ahead_of(row_id):
                model.rows[row_id].token = None
        gone = {id_ for id_, row in model.held_by(after.token).items() if row.unsettled_claims} if after else set()
        if claim is None:
            assert set(model.available()) <= gone
            return None
        assert 0 < len(claim.ids) <= limit
        assert claim.ids == sorted(set(claim.ids) - gone)
        for row_id, envelope in zip(claim.ids, claim.envelopes, strict=True):
            assert model.is_takeable(row_id)
            assert model.ahead_of(row_id) <= {*claim.ids, *gone}
            assert model.working_on_key_of(row_id) <= self.arrived
            assert envelope.attempt == model.rows[row_id].attempts + 1
            assert claim.abandoned == model.rows[row_id].unsettled_claims
        assert not claim.abandoned or len(claim.ids) == 1
        model.lease(claim.ids, claim.token, LEASE)
        self.claims.append(claim)
        return claim

    @with_claims
    @rule(data=st.data(), worker=st.integers(0, 1), limit=st.integers(1, 5))
    def claim_before_settling(self, data, worker, limit):
        after = self._some_claim(data)
        self.arrived.add(after.token)
        self._claim(worker, limit, after)

    @with_claims
    @rule(data=st.data(), keep=st.booleans())
    def settle(self, data, keep):
        claim, outcomes, blocked = self._some_claim(data), {}, set()
        for row_id in claim.ids:
            lane = claim.lanes[row_id]
            if claim.token in self.arrived:
                outcomes[row_id] = "delivered"
            else:
                outcomes[row_id] = "unsent" if lane in blocked else data.draw(OUTCOMES)
            if outcomes[row_id] != "delivered" and lane is not None:
                blocked.add(lane)
        self._settle(claim, outcomes, keep)

    @rule(outcome=st.sampled_from(["failed", HOUR]), action=st.sampled_from(["RETRY", "DISCARD", "SEND_NOW"]))
    def repair_a_row_that_blocks_its_key(self, outcome, action):
        """Chance alone seldom strings these four steps together."""
        if claim := self._claim(0, 1):
            self._settle(claim, {claim.ids[0]: outcome})
            self._claim(1, 5)
            self._repair(action, claim.ids)

    def _settle(self, claim, outcomes, keep=True):
        self.claims.remove(claim)
        lost = Failure(f"{dotted(ConnectionLost)}: error", 0)
        failures = {"failed": Failure("error", None), 0: Failure("error", 0), HOUR: Failure("error", HOUR)}
        failures["interrupted"] = lost
        settlement = settle(
            self.store,
            claim,
            [row_id for row_id, outcome in outcomes.items() if outcome == "delivered"],
            {row_id: failures[outcome] for row_id, outcome in outcomes.items() if outcome in failures},
            [row_id for row_id, outcome in outcomes.items() if outcome == "interrupted"],
            keep=keep,
        )
        assert settlement.delivered == self.model.settle(claim.token, outcomes, keep)
        self.claimers[0].settled_token = claim.token

    @with_claims
    @rule(data=st.data())
    def acknowledge(self, data):
        claim = self._some_claim(data)
        assert acknowledge(self.store, claim, claim.ids[:1]) == self.model.acknowledge(claim.token, claim.ids[0])
        self._wake_stranded_rows()

    @with_claims
    @rule(data=st.data())
    def renew(self, data):
        claim = self._some_claim(data)
        assert renew(self.store, claim, LEASE) == (len(self.model.held_by(claim.token)) == len(claim.ids))
        self.model.renew(claim.token, LEASE)

    @rule(seconds=st.sampled_from([HOUR, LEASE]))
    def pass_time(self, seconds):
        # The second more covers a clock that ticks in milliseconds.
        repair.pass_time(self.store, seconds + 1)
        self.model.now += seconds
        self._wake_stranded_rows()

    def _wake_stranded_rows(self):
        """A dispatcher whose lease has ended may never settle, and so never wake a delivered row's successor."""
        model = self.model
        if any(row.state == "delivered" and row.token and not model.is_leased(row) for row in model.rows.values()):
            StrandedRows(["remote"], self.store.lend).wake()

    @precondition(lambda machine: machine.model.rows)
    @rule(data=st.data(), action=st.sampled_from(["RETRY", "DISCARD", "SEND_NOW", "REPLAY", "RECOVER"]))
    def repair(self, data, action):
        ids = sorted(self.model.rows)
        chosen = data.draw(st.lists(st.integers(0, len(ids) - 1), min_size=1, unique=True))
        self._repair(action, [ids[index] for index in chosen])

    def _repair(self, action, ids):
        sent = {id_: row.unsettled_claims for id_, row in self.model.rows.items() if row.token in self.arrived}
        chosen = getattr(operations, action.lower())
        with self.store.transaction():
            fitted = chosen.change(self.store, "remote", ids, chosen.condition(self.store)) if ids else []
        assert set(fitted) == {row_id for row_id in ids if self.model.repair(action, row_id)}
        # A replay may miss rows that have all arrived, once their worker has made its next claim.
        for row in rows.filter(id__in=sent, claims__gt=0):
            self.model.rows[row.id].unsettled_claims = sent[row.id]

    @rule()
    def prune(self):
        assert prune_batch(self.store, Expired("remote", False, HOUR), None) is None
        prune_batch(self.store, Expired("remote", False, 0), None)
        self.model.prune()

    @invariant()
    def the_table_agrees_with_the_model(self):
        assert {row.id: (row.state, row.attempts) for row in rows.all()} == self.model.states()

    def teardown(self):
        """Whatever happened, every row can still be delivered."""
        self._repair("RETRY", list(self.model.rows))
        self.pass_time(LEASE)
        while claim := self._claim(0, 3):
            self._settle(claim, dict.fromkeys(claim.ids, "delivered"))
        assert rows.delivered().count() == rows.count() == len(self.model.rows)

    def _some_claim(self, data):
        return self.claims[data.draw(st.integers(0, len(self.claims) - 1))]


@pytest.mark.parametrize("examples", [15, pytest.param(150, marks=pytest.mark.slow)])
def test_the_store_behaves_as_the_model_does(transactional_db, monkeypatch, examples):
    monkeypatch.setattr(LaneBookmarks, "ROWS_PER_CHECK", 1)
    options = {"deadline": None, "derandomize": True, "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(Machine, settings=settings(max_examples=examples, stateful_step_count=40, **options))
