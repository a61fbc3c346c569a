from django.db import transaction

from dirthara_messaging import message_handler
from dirthara_messaging.transports import Envelope

from .messages import Job
from .mischief import Moment, reach, stall_or_fail
from .models import Effect


@message_handler
def do_job(job: Job, envelope: Envelope) -> None:
    Effect.objects.create(number=job.number, message_id=envelope.id)
    reach(Moment.HANDLER_WROTE)
    stall_or_fail()
    transaction.on_commit(lambda: reach(Moment.HANDLER_COMMITTED))
