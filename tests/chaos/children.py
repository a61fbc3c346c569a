"""The run's processes. They are forked from the conductor, so a killed one is replaced in milliseconds."""

import multiprocessing
import os
import random
import signal
from contextlib import suppress

from django.db import connections


class Child(multiprocessing.get_context("fork").Process):
    def __init__(self, log, seed, role, *arguments):
        # Not a daemon, which may have no children of its own.
        super().__init__(target=role, args=arguments)
        self.log, self.seed = log, seed
        connections.close_all()
        self.start()

    def run(self):
        with self.log.open("w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        random.seed(self.seed)
        super().run()

    def send_signal(self, number):
        if self.exitcode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def end(self):
        self.kill()
        self.join()
