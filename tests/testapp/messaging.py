from django.db import connections

from dirthara_messaging import message_handler
from dirthara_messaging.transports import Envelope

from .messages import Job
from .models import Effect
from .scripts import follow


@message_handler
def do_job(job: Job, envelope: Envelope) -> None:
    alias = next(connection.alias for connection in connections.all() if connection.in_atomic_block)
    Effect.objects.using(alias).create(number=job.number)
    follow(job.script, envelope)
