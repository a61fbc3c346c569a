from functools import partial
from uuid import uuid4

from django.db import transaction

from dirthara_messaging import message_handler
from dirthara_messaging.transports import Envelope

from .habits import misbehave
from .messages import Job
from .mischief import Moment, reach, stall_or_fail
from .models import Effect


@message_handler
def do_job(job: Job, envelope: Envelope) -> None:
    write = partial(Effect.objects.create, number=job.number, message_id=envelope.id, call=uuid4().hex)
    transaction.on_commit(lambda: reach(Moment.HANDLER_COMMITTED))
    write(half=1)
    reach(Moment.HANDLER_WROTE)
    misbehave()
    write(half=2)
    stall_or_fail()
