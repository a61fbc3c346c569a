from uuid import uuid4

import pytest

from dirthara_messaging.models import ActionRecord
from dirthara_messaging.testing import drain_outbox
from dirthara_messaging.testing.factories import OutboxMessageFactory as Row
from tests.support.commands import manage
from tests.support.compensation import compensated
from tests.support.outbox import rows

from .test_replay import Placed, deploy, give, happen

pytestmark = pytest.mark.django_db


def with_contents():
    return set(rows.filter(size__gt=0))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ([], "Say what to erase"),
        (["--state", "all", "--database", "default"], "Say what to erase"),
        (["--contains", " "], "is empty"),
        (["--tenant", ""], "is empty"),
        (["--error", " Ann "], "ignores spaces"),
        (["--state", "pending", "--stored-results"], "Add --contains"),
    ],
)
def test_without_a_filter_it_is_refused(options, complaint):
    row = Row()
    result = manage("outbox_erase", *options, "--noinput")
    assert (result.code, complaint in result.err, with_contents()) == (1, True, {row})


def test_it_asks_first_and_neither_prints_nor_records_the_text():
    ann = [Row(payload='"Ann Lee"', tenant="acme", delivered=delivered) for delivered in (True, False)]
    others = {Row(payload='"Ann Lee"', tenant="other"), Row(tenant="acme")}
    command = ["outbox_erase", "--tenant", "acme", "--contains", "ann lee", "--contains", "nobody"]

    dry, unanswered, refused = manage(*command, "--dry-run"), manage(*command), manage(*command, typed="no\n")
    assert (dry.out.partition("\n")[0], unanswered.code, refused.code) == ("Would erase 2 rows.", 1, 1)
    assert with_contents() == {*ann, *others}

    done = manage(*command, typed="yes\n")

    assert (done.code, done.out.partition("\n")[0], with_contents()) == (0, "Erased 2 rows.", others)
    assert "This erases 2 rows." in done.err
    assert "lee" not in (done.out + done.err + repr(list(ActionRecord.objects.values_list("rows", "action")))).lower()
    (entry,) = manage("outbox_history", "--json").json
    assert (entry["action"], [row["id"] for row in entry["rows"]]) == ("erase", [row.pk for row in ann])


@pytest.mark.parametrize("how", ["--dry-run", "--noinput"])
def test_a_leased_row_is_named_and_the_exit_code_says_so(how):
    leased, _ = Row(key="ann", processing=True), Row(key="ann")

    result = manage("outbox_erase", "--key", "ann", how, "--json")

    assert (result.code, result.json["count"]) == (3, 1)
    assert [each["message_id"] for each in result.json["skipped"]] == [str(leased.message_id)]
    assert str(leased.message_id) in result.err


def test_an_id_takes_all_rows_of_an_event_and_a_destination_names_those_that_it_leaves():
    message_id = uuid4()
    _, other = (Row(message_id=message_id, destination=name) for name in ("local", "remote"))

    result = manage("outbox_erase", "--destination", "local", "--noinput", "--json")

    assert (result.json["count"], with_contents()) == (1, {other})
    assert result.json["other_rows"] == [
        {"database": "default", "destination": "remote", "message_id": str(message_id)}
    ]
    assert "Not erasing 1 other row" in result.err
    Row(message_id=message_id)
    assert (manage("outbox_erase", message_id, "--noinput").err, with_contents()) == ("", set())
    assert manage("outbox_erase", message_id, "--noinput").code == 3


@pytest.mark.parametrize("by", ["--id", "--name", "--key", "--contains"])
def test_an_on_failed_copy_is_found_when_its_original_is_gone(by):
    original, _ = compensated({"delivered": True}, name="shop.Charge", key="k", payload='"ann"')
    others = set(compensated())
    rows.filter(pk=original.pk).delete()
    value = {"--id": original.message_id, "--name": "shop.Charge", "--key": "k", "--contains": "ann"}[by]

    result = manage("outbox_erase", by, value, "--noinput", "--json")

    assert (result.code, result.json["count"], with_contents()) == (0, 1, others)


def test_spaces_count_and_the_matches_are_shown_before_they_go():
    ann = [Row(payload='"to Ann today"', tenant=tenant) for tenant in ("acme", "acme", "Acme", None)]
    joanna = Row(payload='"Joanna is planning"', tenant="other")
    command = ["outbox_erase", "--contains", " Ann "]

    dry, document = manage(*command, "--dry-run"), manage(*command, "--dry-run", "--json").json
    done = manage(*command, typed="yes\n")

    expected = ['"acme": 2 rows', '"Acme": 1 row', "no tenant: 1 row", *(str(row.message_id) for row in ann)]
    for shown in (dry.out, done.err):
        assert [part for part in expected if part not in shown] == []
    assert (len(document["first_rows"]), document["tenants"][0]) == (4, {"tenant": "acme", "count": 2})
    assert ("spaces around the text count" in dry.err, with_contents()) == (True, {joanna})


def test_a_tenant_that_no_row_has_is_named():
    Row(tenant="acme")
    result = manage("outbox_erase", "--tenant", "ACME", "--tenant", "acme", "--dry-run")
    assert result.err == 'No row has the tenant "ACME". Letter case and spaces count.\n'


def test_the_question_counts_on_failed_copies():
    compensated()
    assert manage("outbox_erase", "--state", "failed", "--dry-run", "--json").json["count"] == 2


def test_an_erased_event_is_neither_replayed_nor_given_to_a_new_receiver(configure):
    configure(EVENTS={Placed: {"TO": ["remote"]}})
    deploy("old")
    happen(1, 2)
    drain_outbox()
    erased = rows.filter(destination="projection:old").earliest("id")
    # The event's row for "remote" keeps its payload.
    manage("outbox_erase", erased.message_id, "--destination", "old", "--noinput")
    seen = deploy("new")

    replay = manage("outbox_replay", erased.message_id, "--destination", "old")
    backfill = manage("outbox_replay", erased.message_id, "--to", "new")

    for refused in (replay, backfill):
        assert (refused.code, 'erased at "projection:old"' in refused.err) == (3, True)
    assert give("new") == 1
    drain_outbox()
    assert seen == [2]
    assert "erased" in manage("outbox_inspect", "--destination", "old").out
