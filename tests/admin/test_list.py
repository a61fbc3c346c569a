import random
from datetime import datetime, timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from dirthara_messaging.admin import OutboxMessageAdmin
from dirthara_messaging.admin import changelist as changelist_module
from dirthara_messaging.models import OutboxMessage
from dirthara_messaging.schema import Phase
from dirthara_messaging.store.states import State
from dirthara_messaging.testing.factories import OutboxMessageFactory as Row
from tests.support.bulk import fill
from tests.testapp.messages import Job

from .pages import LIST, changelist, listed

pytestmark = pytest.mark.django_db


def from_now(**delta):
    return timezone.now() + timedelta(**delta)


def test_each_state_lists_its_own_rows(admin_client):
    later = from_now(hours=1)
    rows = {
        "due": Row(message=Job(1)),
        "unhandled": Row(name="newer.Job"),
        "delayed": Row(due_at=later),
        "retrying": Row(due_at=later, attempts=1, key="a"),
        "held": Row(phase=Phase.HELD, key="a"),
        "processing": Row(message=Job(2), processing=True),
        "stale": Row(message=Job(3), stale=True),
        "delivered": Row(delivered=True, key="b"),
        "failed": Row(failed=True),
        "failed with key": Row(failed=True, key="b"),
    }
    labels = {row.pk: label for label, row in rows.items()}

    found = {state: {labels[pk] for pk in listed(admin_client, state=state)} for state in State.values}

    assert found == {
        "pending": {"due", "unhandled", "delayed", "retrying", "held"},
        "due": {"due", "unhandled"},
        "scheduled": {"delayed", "retrying"},
        "retrying": {"retrying"},
        "held": {"held"},
        "unhandled": {"unhandled"},
        "processing": {"processing", "stale"},
        "stale": {"stale"},
        "delivered": {"delivered"},
        "failed": {"failed", "failed with key"},
        "blocking": {"retrying", "failed with key"},
    }


def test_paging_through_any_filters_gives_each_matching_row_once_and_in_order(admin_client, monkeypatch):
    monkeypatch.setattr(OutboxMessageAdmin, "list_per_page", 40)
    chance, start = random.Random(6), from_now(hours=-9)
    OutboxMessage.objects.bulk_create(
        Row.build(
            destination=chance.choice(["local", "remote", "Remote"]),
            name=chance.choice(["a", "a", "a", "A"]),
            key=chance.choice(["k", "k", "K", None]),
            correlation_id=chance.choice(["k", "other", None]),
            phase=chance.choice([*Phase, Phase.DELIVERED]),
            # Many rows share a time, as the rows of a batch do.
            due_at=start + timedelta(hours=chance.randrange(8)),
        )
        for _ in range(300)
    )
    rows, middle = list(OutboxMessage.objects.all()), start + timedelta(hours=4)
    filters = [
        ("state", "delivered", lambda row: row.state == "delivered"),
        ("state", "pending", lambda row: row.state == "pending"),
        ("destination", "remote", lambda row: row.destination == "remote"),
        ("name", "A", lambda row: row.name == "A"),
        ("key", "k", lambda row: row.key == "k"),
        ("q", "k", lambda row: "k" in (row.key, row.correlation_id)),
        ("since", middle.isoformat(), lambda row: row.due_at >= middle),
        ("until", middle.isoformat(), lambda row: row.due_at < middle),
    ]
    for chosen in [[], *([each] for each in filters), *(chance.sample(filters[1:-1], 2) for _ in range(6))]:
        query = {name: value for name, value, _ in chosen}
        expected = [row for row in rows if all(fits(row) for _, _, fits in chosen)]
        by_time = query.keys() - {"name"} and not query.keys() & {"key", "q"}
        expected.sort(
            key=lambda row: (row.due_at, row.pk) if by_time else row.pk,
            reverse=not (by_time and query.get("state") == "pending"),
        )

        with monkeypatch.context() as short_search:
            for limit in ("SEARCH_LIMIT", "FURTHER_SEARCH_LIMIT"):
                short_search.setattr(changelist_module, limit, 70)
            assert listed(admin_client, **query) == [row.pk for row in expected], query
        assert changelist(admin_client, **query).total == (len(expected), False), query


def test_a_rare_name_is_searched_a_part_at_a_time(admin_client):
    rare = Row(name="shop.Rare")
    fill(10_001)

    first = admin_client.get(LIST, {"name": "shop.Rare"})

    assert "Found 0 among 10,000 rows. There are more to search." in first.text
    assert listed(admin_client, LIST + first.context["cl"].next_url) == [rare.pk]
    assert "10,000+ rows" in admin_client.get(LIST).text


@pytest.mark.parametrize("spell", [str, str.upper, lambda text: f" {text.replace('-', '')} "])
def test_an_id_in_any_spelling_finds_its_rows_and_the_chain_that_it_began(admin_client, spell):
    first = Row()
    rows = [first, Row(message_id=first.message_id, destination="remote"), Row(correlation_id=first.message_id)]
    Row()

    assert listed(admin_client, q=spell(str(first.message_id))) == [row.pk for row in reversed(rows)]


def test_keys_are_searched_exactly_but_for_stray_spaces(admin_client):
    rows = {key: Row(key=key).pk for key in ("abc", "ABC", "abc ", "äbc", "a%c", 'two "words"')}

    for key in rows:
        assert listed(admin_client, key=key) == [rows[key]]
    assert listed(admin_client, q="  ABC ") == [rows["ABC"]]
    assert listed(admin_client, q='two "words"') == [rows['two "words"']]


def test_the_past_hour_leaves_out_what_is_scheduled(admin_client):
    recent = Row(delivered=True, due_at=from_now(minutes=-5))
    Row(delivered=True, due_at=from_now(hours=-2)), Row(due_at=from_now(days=1))

    assert listed(admin_client, since="1h", state=" Delivered") == listed(admin_client, since="1h") == [recent.pk]


@pytest.mark.parametrize(
    ("query", "complaint"),
    [
        ("state=broken", "is no state. Use one of: all, pending"),
        ("since=03/01/2026", "Put the year first"),
        ("since=1h&until=2h", "ends before it begins"),
        ("since=0001-01-01T00:00Z&state=failed", "between the years"),
        ("until=9999-12-31", "between the years"),
        ("destination=remoet", "Did you mean"),
        ("behind=-1", "not the number of a row"),
        ("database=other", "has no outbox"),
        ("key=a%00b", "Null characters"),
        ("payload__contains=secret", "There is no filter"),
        ("after=tomorrow", "no page of the list"),
        (f"after={10**30}", "no page of the list"),
        ("state=failed&after=0001-01-01T00:00%2B05:00_1", "no page of the list"),
    ],
)
def test_a_filter_that_cannot_be_read_says_why_and_lists_nothing(admin_client, query, complaint):
    Row(payload='"secret"')

    response = admin_client.get(f"{LIST}?{query}")

    assert complaint in response.text
    assert response.context["cl"].result_list == []


def test_choosing_a_filter_starts_from_the_first_page(admin_client):
    fill(60)
    second = changelist(admin_client, LIST + changelist(admin_client).next_url)

    assert second.get_query_string({"state": "failed"}) == "?state=failed"


def test_lists_load_no_payloads_and_no_query_for_each_row(admin_client):
    def queries():
        with CaptureQueriesContext(connection) as captured:
            admin_client.get(LIST)
        return [query["sql"] for query in captured]

    fill(1, "failed")
    for_one = queries()
    fill(40, "failed")

    assert len(queries()) == len(for_one)
    assert not [sql for sql in for_one if "payload" in sql or "headers" in sql or "DISTINCT" in sql]


def test_a_search_gives_a_true_total_or_none(admin_client, monkeypatch):
    monkeypatch.setattr(changelist_module, "COUNT_LIMIT", 100)
    fill(120, name="shop.Rare"), fill(90)

    first = changelist(admin_client, name="shop.Rare")
    second = changelist(admin_client, LIST + first.next_url)

    assert first.total_text == second.total_text == "total not counted"
    assert changelist(admin_client).total_text == "100+ rows"


def test_one_date_at_both_ends_is_that_whole_day(admin_client):
    # The clocks went back on this day, so it had 25 hours.
    times = ["2026-10-24 23:59+02:00", "2026-10-25 00:00+02:00", "2026-10-25 23:59+01:00", "2026-10-26 00:00+01:00"]
    rows = [Row(failed=True, due_at=datetime.fromisoformat(each)).pk for each in times]

    assert listed(admin_client, since="2026-10-25", until="2026-10-25") == [rows[2], rows[1]]


@pytest.mark.parametrize(("stored", "typed"), [(str.lower, str.upper), (str.upper, str.lower)])
def test_a_hexadecimal_correlation_id_is_found_in_the_other_case(admin_client, stored, typed):
    trace_id = "4bf92f3577b34da6a3ce929d0e0e4736"
    row = Row(correlation_id=stored(trace_id))

    assert listed(admin_client, q=typed(trace_id)) == [row.pk]
