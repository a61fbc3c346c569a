from datetime import UTC, datetime, timedelta
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dirthara_messaging.exceptions import InvalidOption
from dirthara_messaging.operations.parsing import parse_id, parse_time
from dirthara_messaging.operations.selection import Selection
from dirthara_messaging.store.states import State
from dirthara_messaging.testing.factories import OutboxMessageFactory
from tests.support.outbox import rows

ID = UUID("019a3b5c-7d9e-7f01-8abc-def012345678")


@pytest.mark.parametrize("typed", [str(ID), ID.hex, ID.hex.upper(), f" {ID}\n", f"{{{ID}}}", ID.urn.upper()])
def test_an_id_is_read_however_it_is_spelt(typed):
    assert parse_id(typed) == ID


@pytest.mark.parametrize(
    "typed",
    [
        "2026-03-01 01:00",
        "2026-3-1  1:00",
        "2026/03/01 01:00:00",
        "2026.03.01 01:00",
        "2026-03-01t00:00z",
        "2026-03-01 00:00 utc",
        "2026-03-01 05:30:00+05:30",
        "2026-03-01 05:30:00 +0530",
        "20260301T0100",
    ],
)
def test_a_time_is_read_in_the_projects_zone_unless_it_has_its_own(typed):
    assert parse_time(typed) == datetime(2026, 3, 1, tzinfo=UTC)


@pytest.mark.parametrize("typed", ["90m", "1.5h", "90 Minutes ago", "5400s", " 90 min "])
def test_an_age_counts_back_from_now(typed):
    assert abs(datetime.now(UTC) - timedelta(minutes=90) - parse_time(typed)) < timedelta(seconds=5)


@pytest.mark.parametrize("typed", ["01/03/2026", "30", "3 months", "2026-02-30", "", "9" * 400 + "d", "0001-01-01"])
def test_an_unclear_time_is_refused_with_examples(typed):
    with pytest.raises(InvalidOption, match="Put the year first"):
        parse_time(typed)


@pytest.mark.parametrize("typed", ["2026-10-25 02:30", "2026-03-29 02:30"])
def test_a_time_that_the_clocks_repeated_or_skipped_needs_an_offset(typed):
    with pytest.raises(InvalidOption, match="Add an offset"):
        parse_time(typed)


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(st.text() | st.text("0123456789-:/.+ TZdh", max_size=26))
def test_any_text_is_read_or_refused_in_printable_words(text):
    for parse in (parse_id, parse_time):
        try:
            result = parse(text)
        except InvalidOption as error:
            result = str(error)
        assert str(result).isprintable()


def names(**filters):
    return sorted(Selection(**filters).apply(rows.all()).values_list("name", flat=True))


def test_keys_match_exactly_on_every_database(db):
    keys = ["abc", "ABC", "abc ", "äbc"]
    for number, key in enumerate(keys):
        OutboxMessageFactory(key=key, name=str(number), delivered=bool(number % 2))

    assert [names(keys=[key]) for key in keys] == [["0"], ["1"], ["2"], ["3"]]


@pytest.mark.parametrize("field", ["keys", "names", "destinations", "correlation_ids", "errors"])
@pytest.mark.parametrize("text", ["\0", "\udcff", "%", "' OR '1'='1"])
def test_text_that_no_row_holds_matches_nothing(db, field, text):
    OutboxMessageFactory(failed=True, key="a", correlation_id="b")

    assert names(**{field: [text]}) == []


def test_a_correlation_id_finds_the_chain_with_the_message_that_began_it(db):
    OutboxMessageFactory(name="first", message_id=ID)
    OutboxMessageFactory(name="second", correlation_id=str(ID))
    OutboxMessageFactory(name="other", correlation_id="request-7")

    assert names(correlation_ids=[ID.hex.upper()]) == ["first", "second"]
    assert names(correlation_ids=[" request-7 "]) == ["other"]


def test_filters_narrow_each_other_and_values_widen_one(db):
    noon = datetime(2026, 3, 1, 12, tzinfo=UTC)
    OutboxMessageFactory(name="a", failed=True, created_at=noon, last_error="TimeoutError: slow")
    OutboxMessageFactory(name="b", delivered=True, created_at=noon + timedelta(hours=1))
    OutboxMessageFactory(name="c", destination="remote", created_at=noon - timedelta(hours=1))

    assert names(states=[State.FAILED, State.PENDING]) == ["a", "c"]
    assert names(states=[State.FAILED, State.PENDING], destinations=["local"]) == ["a"]
    assert names(published_since=noon) == ["a", "b"]
    assert names(published_until=noon) == ["c"]
    assert names(errors=["timeout"]) == names(errors=["Timeout…: slow"]) == ["a"]
    assert names(errors=["Timeout…: quick"]) == []
    with pytest.raises(InvalidOption, match="Swap"):
        Selection(since=noon, until=noon - timedelta(days=1))
