"""How tenants and replace keys are shown and found. test_agreement.py checks that all filters agree."""

import pytest

from dirthara_messaging.operations.selection import Selection
from dirthara_messaging.schema import lane_of, lanes_of_all_tenants
from dirthara_messaging.testing.factories import OutboxMessageFactory as Row
from tests.support.commands import manage
from tests.support.outbox import rows

from .pages import LIST, OVERVIEW, changelist, listed, row_url

pytestmark = [pytest.mark.django_db, pytest.mark.urls("tests.admin.urls")]


def everything_shown(client, row):
    pages = [client.get(url).text for url in (LIST, OVERVIEW, row_url(row))]
    commands = [["outbox_inspect"], ["outbox_inspect", "--id", row.message_id], ["outbox_ready"]]
    return pages + [manage(*command).out for command in commands]


def test_a_project_without_tenants_sees_none(admin_client):
    row = Row(failed=True, key="k")
    assert [text for text in everything_shown(admin_client, row) if "tenant" in text.lower()] == []


def test_a_tenant_is_shown_everywhere_as_text(admin_client):
    row = Row(failed=True, key="k", tenant="<i>acme\x1b")

    texts = everything_shown(admin_client, row)

    assert all("&lt;i&gt;acme\\x1b" in text and "<i>acme" not in text for text in texts[:3])
    assert all("<i>acme\\x1b" in text for text in texts[3:])
    assert manage("outbox_inspect", "--json").json[0]["tenant"] == row.tenant


def test_the_orm_tells_apart_tenants_and_keys_that_mysql_would_not():
    for text in ("a", "a ", "A", None):
        Row(tenant=text, key=text, replace_key=text)

    for field in ("tenant", "key", "replace_key"):
        for text in ("a", "a "):
            assert [getattr(row, field) for row in rows.filter(**{field: text})] == [text]
            assert [getattr(row, field) for row in rows.filter(**{f"{field}__in": [text, "b"]})] == [text]
            assert rows.exclude(**{field: text}).count() == 3


def test_a_keys_lanes_lie_together_and_stay_as_they_were_without_a_tenant():
    first, last = lanes_of_all_tenants("order-1")
    lanes = {lane_of("order-1", tenant) for tenant in (None, *map(str, range(1_000)))}
    assert (len(lanes), first <= min(lanes), max(lanes) <= last) == (1_001, True, True)
    assert lane_of("order-1") == 2709196713320186429


def test_a_key_whose_lanes_lie_among_those_of_replace_keys_is_listed_once(admin_client):
    key = next(key for key in map(str, range(100_000)) if lane_of(key) >> 52 == 0)
    expected = [Row(key=key).pk, Row(key=key, tenant="a").pk, Row(key=key, replace_key="r").pk]
    assert sorted(listed(admin_client, key=key)) == expected
    assert changelist(admin_client, q=key).total == (3, False)


def test_a_key_of_many_tenants_is_paged_through(admin_client):
    rows.bulk_create(Row.build(key="k", tenant=str(number) if number % 9 else None) for number in range(130))
    assert listed(admin_client, key="k") == list(rows.order_by("-id").values_list("id", flat=True))


def test_very_many_keys_can_be_given():
    row = Row(key="7", tenant="a")
    for count in (20, 1_500):
        assert list(Selection(keys=list(map(str, range(count)))).apply(rows.all())) == [row]


def test_a_row_with_a_replace_key_shows_it_and_its_own_queue(admin_client):
    head, behind = Row(replace_key="doc-1", attempts=1), Row(replace_key="doc-1")
    Row(replace_key="doc-1", name="another.Type"), Row(key="doc-1")

    page = admin_client.get(row_url(head))

    assert "Replace key" in page.text
    assert listed(admin_client, page.context["behind"].url) == [behind.pk]
    assert len(listed(admin_client, page.context["replace_key_url"])) == 3
    assert manage("outbox_ready", "--json").json["databases"][0]["blocked"][0]["key"] == "doc-1"
