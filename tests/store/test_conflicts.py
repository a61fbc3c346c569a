import time
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
from django.db import Error, IntegrityError, OperationalError, connection, transaction

from dirthara_messaging.store import Store
from dirthara_messaging.store.conflicts import rerun_on_conflict

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def conflict(monkeypatch):
    """The dispatcher's tests have real deadlocks. Here only the counting matters."""
    error = OperationalError("lost")
    monkeypatch.setattr(type(Store(connection).dialect), "is_conflict", lambda _, each: each is error)
    return error


def test_it_runs_again_that_many_times_and_no_more(conflict):
    assert rerun_on_conflict(connection, Mock(side_effect=[conflict] * 3 + ["done"]), times=3) == "done"
    with pytest.raises(OperationalError):
        rerun_on_conflict(connection, Mock(side_effect=[conflict] * 4 + ["done"]), times=3)


def test_it_gives_up_after_that_many_seconds(conflict):
    started = time.monotonic()
    with pytest.raises(OperationalError):
        rerun_on_conflict(connection, Mock(side_effect=conflict), seconds=0.1)
    assert time.monotonic() - started >= 0.1


@pytest.mark.parametrize("inside_a_transaction", [True, False])
def test_neither_another_error_nor_a_conflict_in_the_callers_transaction_is_rerun(conflict, inside_a_transaction):
    transact = Mock(side_effect=[conflict if inside_a_transaction else IntegrityError(), "done"])
    with transaction.atomic() if inside_a_transaction else nullcontext(), pytest.raises(Error):
        rerun_on_conflict(connection, transact)
