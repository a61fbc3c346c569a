"""Two outboxes, routers, and ATOMIC_REQUESTS."""

import pytest
from django.db import connections, transaction
from django.http import HttpResponse
from django.urls import path

from dirthara_messaging import outbox, publish
from dirthara_messaging.exceptions import TransactionRequired
from dirthara_messaging.testing import drain_outbox
from tests.support.databases import databases_with
from tests.support.outbox import effects, rows
from tests.support.waiting import wait_until
from tests.testapp.messages import Job, Parcel
from tests.testapp.models import Effect

pytestmark = pytest.mark.django_db(transaction=True, databases=["default", "other"])


def commit_on(alias, messages):
    with transaction.atomic(using=alias):
        outbox.publish_many(messages, key="key")


def effects_on(alias):
    return list(Effect.objects.using(alias).order_by("id").values_list("number", flat=True))


def test_one_dispatcher_serves_two_outboxes_and_each_handler_commits_with_its_own(broker, configure, spawn):
    configure(DATABASES=["default", "other"], RETRY_SCHEDULE=[0])
    dispatcher = spawn("outbox_dispatch")
    commit_on("default", [Job(1, "fail 1"), Job(2), Parcel(1)])
    commit_on("other", [Job(3, "fail 1"), Job(4), Parcel(2)])

    wait_until(lambda: all(rows.using(alias).delivered().count() == 3 for alias in ("default", "other")))

    assert (effects_on("default"), effects_on("other"), sorted(broker.numbers)) == ([1, 2], [3, 4], [1, 2])
    assert dispatcher.stop() == 0


def test_the_database_option_leaves_the_other_outbox_alone(broker, configure, spawn):
    configure(DATABASES=["default", "other"])
    commit_on("default", [Parcel(1)])
    commit_on("other", [Parcel(2)])

    assert spawn("outbox_dispatch", "--once", "--database", "other").wait(30) == 0
    assert broker.numbers == [2]


def test_an_outbox_that_cannot_be_reached_delays_no_other(broker, configure, spawn):
    configure(DATABASES=["default", "other"])
    commit_on("other", [Parcel(1), Job(1)])
    missing = f"{connections['default'].settings_dict['NAME']}_missing/database"
    dispatcher = spawn("outbox_dispatch", "--skip-checks", DATABASES=databases_with(NAME=missing))

    wait_until(lambda: rows.using("other").delivered().count() == 2 or dispatcher.poll() is not None)

    assert dispatcher.wait_for_output('"default" is failing').stop() == 0
    assert (broker.numbers, effects_on("other")) == ([1], [1])


def test_with_two_transactions_open_the_caller_chooses(configure):
    configure(DATABASES=["default", "other"])
    with transaction.atomic(), transaction.atomic(using="other"):
        with pytest.raises(TransactionRequired, match="using="):
            publish(Parcel(1))
        outbox.publish(Parcel(2), using="other")

    assert (rows.count(), rows.using("other").count()) == (0, 1)


def test_a_router_moves_the_outbox_and_no_command_reads_from_the_replica(broker, configure, settings, spawn):
    routers = [f"{__package__}.routers.{name}" for name in ("ReadsFromReplica", "OutboxOnOther")]
    # This replica has no tables, and in this process it does not exist: any query on it fails.
    replica = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
    overrides = {"DATABASE_ROUTERS": routers, "DATABASES": databases_with() | {"replica": replica}}
    settings.DATABASE_ROUTERS = routers
    configure(RETRY_SCHEDULE=[])
    commit_on("other", [Job(1), Parcel(1), Job(2, "permanent")])

    for command in (
        "outbox_dispatch --once",
        "outbox_inspect all",
        "outbox_retry --all --noinput",
        "outbox_recover_stale",
        "outbox_prune",
        "outbox_ready",
    ):
        assert spawn(*command.split(), **overrides).wait(60) == 0, command

    assert (effects_on("other"), broker.numbers) == ([1], [1])
    assert (rows.using("default").count(), rows.using("other").pending().count()) == (0, 1)


def order(request, number):
    publish(Job(number))
    if "fail" in request.GET:
        raise RuntimeError("after publishing")
    return HttpResponse()


urlpatterns = [path("<int:number>/", order)]


@pytest.mark.urls(__name__)
def test_with_atomic_requests_a_message_shares_the_fate_of_its_request(client, monkeypatch):
    with pytest.raises(TransactionRequired):
        client.post("/1/")
    monkeypatch.setitem(connections.settings["default"], "ATOMIC_REQUESTS", True)
    client.post("/2/")
    with pytest.raises(RuntimeError):
        client.post("/3/?fail")

    drain_outbox()

    assert effects() == [2]
