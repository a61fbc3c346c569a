from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from django.db import Error, connection, transaction
from django_tenants.utils import schema_context

from dirthara_messaging import message_handler, outbox
from dirthara_messaging.cqrs import IdempotencyKey, command_handler
from dirthara_messaging.transports import Envelope

from .models import Note


@dataclass
class Write:
    text: str
    then: str = ""


@dataclass
class WriteAsync:
    pass


@dataclass
class WriteLoosely:
    pass


@dataclass
class WriteMany:
    pass


@dataclass
class Greet:
    request_id: Annotated[str, IdempotencyKey]


def note(text, using="default"):
    Note.objects.using(using).create(text=text)


def apologise(message: Write, envelope: Envelope, error: str) -> None:
    note("sorry")


@message_handler(on_failed=apologise)
def write(message: Write) -> None:
    note(message.text)
    match message.then:
        case "fail":
            raise RuntimeError("scripted")
        case "hook":
            transaction.on_commit(lambda: note("in the hook"))
        case "replica":
            note("on the replica", using="replica")
        case "name":
            note(connection.tenant.name)
        case "publish":
            outbox.publish(Write("second hop"))
        case "publish for all":
            with schema_context("public"):
                outbox.publish(Write("for all"))
        case "recover":
            with suppress(Error), transaction.atomic():
                note(None)
            note("recovered")
        case "wander":
            connection.set_schema("beta")


@message_handler
async def write_async(message: WriteAsync) -> None:
    await Note.objects.acreate(text=f"async for {connection.tenant.name}")


@message_handler(atomic=False)
def write_loosely(message: WriteLoosely) -> None:
    note("with no transaction" if transaction.get_autocommit() else "in a transaction")


@message_handler
def write_many(messages: list[WriteMany]) -> None:
    Note.objects.bulk_create(Note(text="listed") for _ in messages)


@command_handler
def greet(command: Greet) -> str:
    note("greeted")
    return f"Hello, {connection.schema_name}"
