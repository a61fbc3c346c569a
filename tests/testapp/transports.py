import json
import os
from pathlib import Path

from dirthara_messaging.transports import Transport, TransportUnavailable

from .scripts import follow


class ScriptedTransport(Transport):
    """Appends each arrival to `folder`/arrivals. It is down while `folder`/down exists."""

    def __init__(self, folder=None):
        self.folder = folder and Path(folder)

    def send(self, envelope):
        message = json.loads(envelope.payload)
        if self.folder and (self.folder / "down").exists():
            self._append("probes", message, envelope)
            raise TransportUnavailable("the test broker is down")
        follow(message.get("script", ""), envelope)
        if self.folder:
            self._append("arrivals", message, envelope)

    def _append(self, name, message, envelope):
        entry = {"number": message.get("number"), "id": envelope.id, "key": envelope.key, "pid": os.getpid()}
        with (self.folder / name).open("a") as file:
            file.write(json.dumps(entry | {"destination": envelope.destination, "attempt": envelope.attempt}) + "\n")


class PipelinedTransport(ScriptedTransport):
    """Like a broker's pipeline, it goes on after a failure."""

    def send_batch(self, envelopes):
        return [super(PipelinedTransport, self).send_batch([envelope])[0] for envelope in envelopes]
