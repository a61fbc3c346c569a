"""Only who names a row can repeat work that an on_failed has undone, or run that on_failed again."""

import pytest

from dirthara_messaging import operations
from dirthara_messaging.testing.factories import OutboxMessageFactory as Row
from tests.admin.pages import LIST, act, confirm, row_url, said
from tests.support.commands import manage
from tests.support.compensation import compensated
from tests.support.outbox import rows

pytestmark = [pytest.mark.django_db, pytest.mark.urls("tests.admin.urls")]


@pytest.fixture(params=["retry", "replay"])
def case(request):
    """An action, the row that it spares, and an ordinary row that it takes."""
    original, copy = compensated({"delivered": True}, key="k")
    if request.param == "retry":
        return "retry", original, Row(failed=True)
    return "replay", copy, Row(delivered=True)


def test_python_takes_them_only_with_force(case, caplog):
    name, spared, ordinary = case
    action = getattr(operations, name)

    assert (action(rows.all()), list(rows.pending())) == (1, [ordinary])
    assert "passes over 1 rows" in caplog.text
    assert "force=True" in caplog.text
    assert (action(rows.all()[:9]), action(rows.all(), force=True)) == (0, 1)
    assert set(rows.pending()) == {ordinary, spared}


def test_a_command_takes_them_only_by_id(case):
    name, spared, ordinary = case

    result = manage(f"outbox_{name}", "--all", "--json")

    assert (result.code, result.json["passed_over"], list(rows.pending())) == (0, 1, [ordinary])
    assert "Passing over 1 row." in result.err
    assert manage(f"outbox_{name}", spared.message_id).err == ""
    assert set(rows.pending()) == {ordinary, spared}


def test_the_admin_takes_them_only_when_ticked_and_confirmed(case, admin_client):
    name, spared, ordinary = case

    response = act(admin_client, name)
    response = confirm(admin_client, response) if name == "replay" else response

    assert said(response)[0].startswith("Rows passed over: 1.")
    assert list(rows.pending()) == [ordinary]
    assert said(act(admin_client, name))[0].startswith("No row was changed. Rows passed over: 1.")

    assert name in [each.name for each in admin_client.get(row_url(spared)).context["fitting"]]
    question = act(admin_client, name, spared, back="row")
    assert str(getattr(operations, name).caution) in question.text
    assert list(rows.pending()) == [ordinary]
    confirm(admin_client, question)
    assert set(rows.pending()) == {ordinary, spared}


def test_a_replayed_copy_does_not_wait_behind_its_original():
    _, copy = compensated({"delivered": True}, key="k")
    operations.replay(rows.all(), force=True)
    assert not rows.get(pk=copy.pk).in_order


def test_a_row_and_its_copy_link_to_each_other(admin_client):
    original, copy = compensated()
    # The same event's row for another receiver did not fail.
    Row(message_id=original.message_id, destination="remote")

    of_original, of_copy = (admin_client.get(row_url(row)) for row in (original, copy))

    assert [each.url for each in of_original.context["on_failed_rows"]] == [row_url(copy)]
    assert [each.url for each in of_copy.context["causes"]] == [row_url(original)]
    assert ("Compensated" in of_original.text, "Compensates for" in of_copy.text) == (True, True)
    assert admin_client.get(LIST).text.count(">given to on_failed<") == 1


UNFINISHED = {"failed": {"failed": True}, "pending": {}, "processing": {"processing": True}}


@pytest.mark.parametrize("state", UNFINISHED)
def test_no_interface_retries_a_row_whose_copy_is_unfinished(state, admin_client, caplog):
    original, copy = compensated(UNFINISHED[state])
    reason = f"copy {copy.message_id} is unfinished ({state})"

    assert operations.retry(rows.filter(pk=original.pk), force=True) == 0
    assert reason in caplog.text
    for options in (["--dry-run"], []):
        result = manage("outbox_retry", original.message_id, "--json", *options)
        assert (result.code, result.json["count"]) == (3, 0)
        assert reason in result.json["left"][str(original.message_id)]
        assert "Retry or discard that copy first" in result.err
    answer = confirm(admin_client, act(admin_client, "retry", original))
    assert any("on_failed copies have finished" in text for text in said(answer))
    assert any(reason in text for text in said(answer))
    assert reason in manage("outbox_retry", "--all").err
    assert list(rows.failed()) == [original]

    rows.filter(pk=copy.pk).delete()
    assert manage("outbox_retry", original.message_id).code == 0


def test_a_forced_retry_of_both_takes_only_the_copy():
    original, copy = compensated({"failed": True})
    assert operations.retry(rows.all(), force=True) == 1
    assert (list(rows.failed()), list(rows.pending())) == ([original], [copy])


def test_a_refused_row_is_reported_although_another_receivers_row_is_retried():
    original, _ = compensated({"failed": True})
    Row(message_id=original.message_id, destination="remote", failed=True)
    result = manage("outbox_retry", original.message_id, "--json")
    assert (result.code, result.json["count"], list(result.json["left"])) == (3, 1, [str(original.message_id)])


def test_a_copy_is_discarded_only_by_its_id():
    _, copy = compensated({"failed": True})

    result = manage("outbox_discard", "--all", "--noinput")

    assert ("Passing over 1 row." in result.err, operations.discard(rows.all()), list(rows.all())) == (True, 0, [copy])
    assert (manage("outbox_discard", copy.message_id, "--noinput").code, rows.count()) == (0, 0)


@pytest.mark.parametrize("state", [*UNFINISHED, "delivered", "gone"])
def test_inspect_says_how_the_on_failed_went(state):
    original, copy = compensated(UNFINISHED.get(state, {"delivered": True}))
    if state == "gone":
        rows.filter(pk=copy.pk).delete()

    listed, shown = manage("outbox_inspect").out, manage("outbox_inspect", "--id", original.message_id).out

    assert ("failed (compensated)" if state == "delivered" else f"failed (on_failed {state})") in listed
    assert f"on_failed copy: {copy.message_id} ({state})" in shown


def test_readiness_says_that_a_retry_passes_over_them():
    compensated()
    result = manage("outbox_ready")
    assert "outbox_retry passes over a row that was given to its on_failed" in result.out + result.err
