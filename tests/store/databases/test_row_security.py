"""PostgreSQL refuses COPY under row-level security. Many rows are stored there as one would be."""

import json
import os

import pytest

from dirthara_messaging.schema import MESSAGE_TABLE
from dirthara_messaging.store import Store
from tests.inbox.test_inbox import ListReader, take_in
from tests.support.outbox import commit, rows
from tests.testapp.messages import Job
from tests.transports.helpers import JOBS, event

pytestmark = [pytest.mark.only_on("postgresql"), pytest.mark.django_db]


@pytest.mark.parametrize("count", [15, 16, 1_001])
@pytest.mark.parametrize("way", ["published", "inbound"])
def test_rows_are_stored_under_row_level_security(configure, way, count):
    configure(SOURCES={"till": {"TRANSPORT": ListReader, "TYPES": JOBS}})
    # One connection may serve first a role that the policies exempt, and then one that they bind.
    commit(map(Job, range(-20, 0)))
    role = f"tenant_{os.getpid()}"
    Store.using("default").run(
        f"CREATE ROLE {role}; GRANT ALL ON ALL TABLES IN SCHEMA public TO {role};"
        f" ALTER TABLE {MESSAGE_TABLE} ENABLE ROW LEVEL SECURITY;"
        f" CREATE POLICY everything ON {MESSAGE_TABLE} USING (TRUE); SET LOCAL ROLE {role}"
    )

    commit(map(Job, range(count))) if way == "published" else take_in(*map(event, range(count)))

    assert [json.loads(row.payload)["number"] for row in rows.order_by("id")] == list(range(-20, count))
