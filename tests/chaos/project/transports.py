import json
import time
from pathlib import Path

from dirthara_messaging.transports import Transport, TransportUnavailable

from . import journal
from .mischief import Moment, reach, roll, stall_or_fail


class Single(Transport):
    """Appends to `folder`/arrivals. It is down while `folder`/down-DESTINATION exists."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def send(self, envelope):
        # Time on the wire, so that a kill from outside is likely to find a batch under way.
        time.sleep(0.001)
        if (self.folder / f"down-{envelope.destination}").exists():
            raise TransportUnavailable("chaos")
        stall_or_fail()
        reach(Moment.BEFORE_SEND)
        number = json.loads(envelope.payload)["number"]
        journal.append(self.folder / "arrivals", [number, envelope.destination, envelope.id])
        reach(Moment.AFTER_SEND)
        if roll() < 0.004:
            raise TimeoutError("chaos: it arrived, but the answer was lost")


class Pipelined(Single):
    """Like a broker's pipeline, it goes on after a failure."""

    def send_batch(self, envelopes):
        return [Transport.send_batch(self, [envelope])[0] for envelope in envelopes]
