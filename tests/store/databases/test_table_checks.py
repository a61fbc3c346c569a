"""A table that would break a guarantee is refused, with SQL that fixes it."""

import pytest
from django.core import checks
from django.db import connection, transaction

from dirthara_messaging.schema import MESSAGE_TABLE
from dirthara_messaging.store import Store
from tests.support.outbox import commit, rows
from tests.testapp.messages import Parcel
from tests.transports.helpers import JOBS

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")

SEQUENCE = f"{MESSAGE_TABLE}_id_seq"


def on(vendor, *values):
    return pytest.param(*values, marks=pytest.mark.only_on(vendor))


def findings(alias="default"):
    return checks.run_checks(tags=[checks.Tags.database], databases=[alias])


@pytest.fixture
def run():
    """Runs SQL, and afterwards puts the table back as the migration made it."""
    yield (run := Store.using("default").run)
    rows.all().delete()
    if connection.vendor == "postgresql":
        run(f"ALTER SEQUENCE {SEQUENCE} INCREMENT 1 NO MINVALUE NO MAXVALUE START 1 RESTART CACHE 1 NO CYCLE")
    else:
        run(f"ALTER TABLE {MESSAGE_TABLE} ENGINE = InnoDB")
        run(f"ALTER TABLE {MESSAGE_TABLE} MODIFY message_id char(36) CHARSET ascii COLLATE ascii_bin NOT NULL")


@pytest.mark.parametrize(
    ("change", "text"),
    [
        on("postgresql", f"ALTER SEQUENCE {SEQUENCE} CACHE 20", "has CACHE 20"),
        on("postgresql", f"ALTER SEQUENCE {SEQUENCE} CYCLE", "has CYCLE"),
        on("postgresql", f"ALTER SEQUENCE {SEQUENCE} INCREMENT -1", "counts down"),
        on("postgresql", f"ALTER SEQUENCE {SEQUENCE} RESTART", "is behind"),
        on("postgresql", f"SELECT setval('{SEQUENCE}', MAX(id), false) FROM {MESSAGE_TABLE}", "is behind"),
        on("mysql", f"ALTER TABLE {MESSAGE_TABLE} ENGINE = MyISAM", "engine MyISAM"),
        on("mysql", f"ALTER TABLE {MESSAGE_TABLE} MODIFY payload longtext CHARSET utf8mb3 NOT NULL", "in utf8mb3"),
    ],
)
def test_the_check_names_the_fault_and_its_remedy_works(run, change, text):
    commit([Parcel(1), Parcel(2)])
    assert findings() == []
    run(change)

    (error,) = findings()

    assert (error.id, error.is_serious(), text in error.msg) == ("dirthara_messaging.E015", True, True)
    assert findings("other") == []
    run(error.msg.partition("Run: ")[2])
    assert findings() == []
    commit([Parcel(3)])
    assert '"number":3' in rows.latest("id").payload


@pytest.mark.parametrize("command", [["outbox_dispatch"], ["outbox_consume", "till"]], ids=" ".join)
@pytest.mark.parametrize(
    "change",
    [
        on("postgresql", f"ALTER SEQUENCE {SEQUENCE} CACHE 20"),
        on("mysql", f"ALTER TABLE {MESSAGE_TABLE} ENGINE = MyISAM"),
    ],
)
def test_a_dispatcher_and_a_consumer_refuse_to_start(run, configure, spawn, change, command):
    configure(SOURCES={"till": {"TRANSPORT": "tests.inbox.test_inbox.ListReader", "TYPES": JOBS}})
    commit([Parcel(1)])
    run(change)

    process = spawn(*command)

    assert process.wait(60) == 1
    assert (findings()[0].msg in process.output, "Traceback" in process.output) == (True, False)
    assert rows.pending().count() == 1


@pytest.mark.only_on("postgresql")
def test_a_sequence_that_only_the_columns_default_names_is_checked(run):
    with transaction.atomic():
        run("CREATE SEQUENCE shared_ids CACHE 20")
        run(f"ALTER TABLE {MESSAGE_TABLE} ALTER id DROP IDENTITY, ALTER id SET DEFAULT nextval('shared_ids')")
        assert "shared_ids has CACHE 20" in findings()[0].msg
        transaction.set_rollback(True)


@pytest.mark.only_on("postgresql")
def test_a_sequence_with_gaps_is_accepted(run):
    run(f"ALTER SEQUENCE {SEQUENCE} INCREMENT 10")
    commit([Parcel(1), Parcel(2)])
    assert findings() == []


def test_the_check_lets_the_first_migration_run(without_tables):
    assert findings() == []
