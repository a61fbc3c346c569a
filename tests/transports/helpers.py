import json
from contextlib import closing
from io import StringIO

from django.core.management import call_command

from dirthara_messaging.conf import DestinationSettings, Policy, Source
from dirthara_messaging.transports.loading import build_reader, build_transport

SIGNING_SECRET = "whsec_" + "A" * 32
JOBS = {"job": "tests.testapp.messages.Job"}


def event(number, **attributes):
    """A CloudEvent that becomes a Job."""
    defaults = {"specversion": "1.0", "id": f"e{number}", "source": "/till", "type": "job", "data": {"number": number}}
    return json.dumps(defaults | attributes).encode()


def numbers(bodies):
    return [json.loads(body)["data"]["number"] for body in bodies]


def transport_to(stream, **options):
    return closing(
        build_transport(DestinationSettings("test", Policy(), stream.transport, options=stream.out | options))
    )


def reader_of(stream, **options):
    return closing(build_reader(Source("test", stream.transport, stream.into | options)))


def run(*arguments):
    call_command(*arguments, stdout=(output := StringIO()))
    return output.getvalue()
