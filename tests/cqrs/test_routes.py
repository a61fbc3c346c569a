import json
import re
from io import StringIO

import pytest
from django.core.management import CommandError, call_command

from dirthara_messaging import message_handler
from dirthara_messaging.cqrs import command_handler, projection_handler, query_handler

from .app.commands import Placed, Shipped


class Cancel:
    def idempotency_key(self):
        return 1


@pytest.fixture(autouse=True)
def project(shop, configure):
    @command_handler(using="other")
    def cancel(command: Cancel) -> None: ...

    @command_handler
    def ship(command: Shipped) -> None: ...

    @query_handler
    def find(query: int) -> None: ...

    @projection_handler("summary")
    def summarize(event: Placed) -> None: ...

    configure(EVENTS={Placed: {"TO": ["remote"], "KEY": "order_id"}, "*": ["remote"]})


def routes(*arguments):
    call_command("messaging_routes", *arguments, stdout=(output := StringIO()), skip_checks=True)
    return output.getvalue()


def test_json_holds_the_whole_map():
    found = json.loads(routes("--json"))

    assert [(each["idempotency"], each["key_fields"], each["database"]) for each in found["commands"]] == [
        ("fields", ["request_id"], "default"),
        ("none", [], "default"),
        ("method", [], "other"),
    ]
    assert found["queries"][0]["handler"].endswith(".find")
    assert [each["destinations"][0]["handlers"] for each in found["messages"]] == [
        ["tests.testapp.messaging.do_job"],
        [],
    ]
    placed, others = found["events"]
    assert [each["destination"] for each in placed["destinations"]] == ["remote", "projection:summary"]
    assert (placed["name"], placed["key"], others["type"]) == ("cqrsapp.Placed", "order_id", "*")


def test_text_names_handlers_destinations_and_strategies():
    text = routes()
    for line in ("idempotency: fields request_id", "-> local: tests.testapp.messaging.do_job", "v1, key order_id)"):
        assert line in text


def test_a_handlers_options_are_shown(configure):
    def undo(message: Shipped, envelope, error): ...

    @message_handler(atomic=False, retry_schedule=[], on_failed=undo)
    def send(message: Shipped) -> None: ...

    @projection_handler("totals")
    def add_up(events: list[Placed]) -> None: ...

    configure(ROUTES={Shipped: "local"})
    assert re.search(r"send\n +atomic=False, retry_schedule=\[\], on_failed=\S+undo\n", routes())
    [placed, _] = json.loads(routes("--json"))["events"]
    assert [list(each["options"].values()) for each in placed["destinations"]] == [[], [], [{"takes_list": True}]]


def test_mermaid_escapes_names_and_declares_a_shared_destination_once():
    diagram = routes("--mermaid")

    assert diagram.startswith("flowchart LR\n")
    assert "project.#60;locals#62;.summarize" in diagram
    assert diagram.count('[("remote') == 1


def test_an_inbound_type_shows_its_source(configure):
    configure(SOURCES={"in": {"TRANSPORT": "redis", "TYPES": {"placed": Placed}}})
    assert "<- source in" in routes()


def test_bad_settings_give_one_error(configure):
    configure(EVENTS={Placed: ["nowhere"]})
    with pytest.raises(CommandError, match="nowhere"):
        routes()
