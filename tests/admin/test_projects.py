"""The admin in projects of other shapes."""

import re
import subprocess
import sys
from html import unescape

import pytest
from django.db import OperationalError, connections
from django.utils import translation

from dirthara_messaging.models import OutboxMessage
from dirthara_messaging.store import store
from dirthara_messaging.testing.factories import OutboxMessageFactory as Row
from tests.support.bulk import fill
from tests.support.processes import child_environment

from .pages import LIST, OVERVIEW, act, changelist, confirm, listed, row_url

pytestmark = pytest.mark.django_db(databases=["default", "other"])


def test_each_database_has_its_own_rows_pages_and_history(admin_client, configure):
    configure(DATABASES=["default", "other"])
    here = Row(failed=True, name="shop.Here")
    there = Row.build(failed=True, name="shop.There", id=here.pk)
    there.save(using="other")

    act(admin_client, "retry", there, query="database=other")

    assert (OutboxMessage.objects.failed().count(), OutboxMessage.objects.using("other").failed().count()) == (1, 0)
    url = changelist(admin_client, database="other").url_for_result(there)
    page = admin_client.get(url)
    assert "shop.There" in page.text
    assert page.context["list_url"] == f"{LIST}?database=other"
    assert "Retried" in admin_client.get(page.context["history_url"]).text
    assert "Retried" not in admin_client.get(row_url(here, "history")).text
    assert "shop.There" in admin_client.get(f"{LIST}history/?database=other").text
    assert "?database=other" in admin_client.get(LIST).text
    assert [each["alias"] for each in admin_client.get(OVERVIEW).context["databases"]] == ["default", "other"]


class ToReplica:
    def db_for_read(self, model, **hints):
        return "other" if model._meta.app_label == "dirthara_messaging" else None


def test_no_query_goes_to_a_replica(admin_client, settings, django_assert_num_queries):
    fill(2, "failed", keys=1), fill(2, "held", keys=1), fill(2)
    row = OutboxMessage.objects.failed().last()
    settings.DATABASE_ROUTERS = [ToReplica()]

    with django_assert_num_queries(0, connection=connections["other"]):
        for url in (OVERVIEW, LIST, f"{LIST}?q={row.message_id}", row_url(row), row_url(row, "history")):
            assert row.name in admin_client.get(url).text
        assert "2 rows were discarded" in confirm(admin_client, act(admin_client, "discard", query="state=failed")).text


def test_a_database_that_cannot_be_read_does_not_hide_the_others(admin_client, configure):
    configure(DATABASES=["other", "default"])
    Row(failed=True)

    def refuse(*arguments):
        raise OperationalError("password=hunter2")

    with connections["other"].execute_wrapper(refuse):
        text = admin_client.get(OVERVIEW).text

    assert "This database cannot be read (OperationalError)" in text
    assert "hunter2" not in text
    assert "failed in a test" in text


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("url", [OVERVIEW, LIST])
def test_a_missing_table_says_to_migrate(admin_client, monkeypatch, url):
    monkeypatch.setattr(store, "DESTINATION_TABLE", "not_made_yet")

    assert "Run: manage.py migrate" in admin_client.get(url).text


@pytest.mark.urls("tests.admin.urls")
def test_on_a_custom_site_every_link_stays_on_that_site(admin_client):
    row = Row(failed=True, key="k")

    for url in (OVERVIEW, LIST, row_url(row), row_url(row, "history")):
        text = admin_client.get(url.replace("/admin/", "/operations/")).text
        assert 'href="/operations/dirthara_messaging/outboxmessage/' in text
        assert not re.search(r'(href|action)="/admin/', text)


def test_pages_work_without_time_zones_and_with_local_number_formats(admin_client, settings):
    settings.USE_TZ, settings.USE_THOUSAND_SEPARATOR, settings.LANGUAGE_CODE = False, True, "de"
    fill(60, spread=600)
    row = Row(failed=True, id=7_654_321)

    with translation.override("de"):
        assert len(listed(admin_client, state="delivered", since="1h")) == 60
        assert (
            changelist(admin_client, admin_client.get(OVERVIEW).context["databases"][0]["chart"].total.url).total.value
            == 60
        )
        assert 'value="7654321"' in admin_client.get(row_url(row)).text


@pytest.mark.only_on("sqlite")
def test_a_project_without_the_admin_never_imports_it():
    code = (
        "import sys, django; django.setup(); import dirthara_messaging.operations.reader;"
        " from django.core.management import call_command; call_command('check');"
        " assert 'django.contrib.admin' not in sys.modules"
    )
    environment = child_environment(
        INSTALLED_APPS=["dirthara_messaging", "tests.testapp"], ROOT_URLCONF=None, MIDDLEWARE=[]
    )

    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_close_returns_to_the_list_of_a_second_database(admin_client, configure):
    configure(DATABASES=["default", "other"])
    Row.build(failed=True).save(using="other")

    def follow(page, link):
        return admin_client.get(unescape(re.search(link, page.text)[1]))

    row_page = follow(admin_client.get(f"{LIST}?database=other&state=failed"), r'href="([^"]+/change/[^"]*)"')
    back = follow(row_page, r'href="([^"]+)"[^>]*>Close<').context["cl"]

    assert (back.problem, back.params, len(back.result_list)) == ("", {"database": "other", "state": "failed"}, 1)
