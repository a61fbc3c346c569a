"""No page reads more as the table grows. The database counts what it reads, so load cannot sway the result."""

from contextlib import contextmanager

import pytest
from django.db import connection

from dirthara_messaging.models import OutboxMessage
from dirthara_messaging.schema import MESSAGE_TABLE
from dirthara_messaging.store import Store
from tests.support.bulk import SHAPES, analyze, fill

from .pages import LIST, OVERVIEW, changelist, row_url

pytestmark = [pytest.mark.slow, pytest.mark.django_db(transaction=True)]

STATES = ("pending", "due", "scheduled", "retrying", "held", "processing", "stale", "delivered", "failed", "blocking")


def reads_so_far():
    store = Store.using("default")
    if connection.vendor == "mysql":
        counters = store.rows("SHOW SESSION STATUS WHERE Variable_name REGEXP '^Handler_(read|icp_attempts)'")
        return sum(int(value) for _, value in counters)
    store.rows("SELECT pg_stat_force_next_flush()")
    return store.column(
        "SELECT pg_stat_get_tuples_returned(%s::regclass) + SUM(pg_stat_get_tuples_returned(indexrelid))"
        " FROM pg_index WHERE indrelid = %s::regclass",
        [MESSAGE_TABLE] * 2,
    )[0]


@contextmanager
def counting_into(found, label):
    """Rows and index entries read, or on SQLite tens of its machine's steps."""
    if connection.vendor == "sqlite":
        steps = []
        connection.connection.set_progress_handler(lambda: steps.append(1), 10)
        yield
        connection.connection.set_progress_handler(None, 0)
        found[label] = len(steps)
    else:
        before = reads_so_far()
        yield
        found[label] = int(reads_so_far() - before)


def work_of_each_page(client):
    rows = OutboxMessage.objects.order_by("id")
    oldest, newest = rows.first(), rows.last()
    queries = ["", "destination=remote", "destination=local", "name=shop.Rare", "since=24h", "until=10m", "key=key-0"]
    queries += ["q=key-0", "q=import-7", "q=nothing", "state=failed&error=Other", "state=held&key=key-0"]
    queries += ["state=failed&error_group=Other", "tenant=acme", "tenant=acme&key=key-0", "replace_key=key-0"]
    queries += [f"state={state}" for state in STATES]
    urls = {query: f"{LIST}?{query}" for query in queries} | {
        "overview": OVERVIEW,
        "message id": f"{LIST}?q={oldest.message_id}",
        "oldest row": row_url(oldest),
        "newest row": row_url(newest),
        "history": row_url(oldest, "history"),
    }
    for query in ("", "destination=remote", "q=key-0"):
        if following := changelist(client, urls[query]).next_url:
            urls[f"{query}, page 2"] = LIST + following
    found = {}
    for label, url in urls.items():
        with counting_into(found, label):
            assert client.get(url).status_code == 200
    return found


def assert_no_page_grew(small, large, factor):
    assert max(small.values()) > 10_000, "The database's counters are not counting."
    # The allowance is a page or two of rows, for pages that read next to nothing.
    assert {label: (work, large[label]) for label, work in small.items() if large[label] > work * factor + 200} == {}


def test_at_a_million_rows_no_page_reads_twice_what_it_does_at_ten_thousand(admin_client):
    fill(10_000, keys=1, payload_bytes=0)
    small = work_of_each_page(admin_client)
    fill(990_000, keys=1, payload_bytes=0)

    assert_no_page_grew(small, work_of_each_page(admin_client), 2)


def test_once_counts_have_stopped_no_kind_of_row_adds_work_whatever_the_statistics(admin_client):
    def grow(count):
        fill(count, "due", destination="gone", payload_bytes=0)
        for shape in SHAPES:
            fill(count, shape, keys=0 if shape in ("due", "scheduled") else 1, payload_bytes=0, spread=300)
        OutboxMessage.objects.filter(destination="gone", correlation_id=None).update(correlation_id="import-7")

    grow(11_000)
    small = work_of_each_page(admin_client)
    grow(44_000)

    assert_no_page_grew(small, work_of_each_page(admin_client), 1.5)
    analyze()
    assert_no_page_grew(small, work_of_each_page(admin_client), 1.5)
