"""A busy process, seen from outside."""

import psutil

MEMORY_LIMIT_MB = 150


class Memory:
    """The resident megabytes of a child."""

    def __init__(self, child):
        self._child = child
        self._process = psutil.Process(child.process.pid)
        self.samples = []

    def sample(self):
        self.samples.append(self._process.memory_info().rss / 1e6)

    def call(self, job, *args):
        """Stands in for the child, and samples it while it works."""
        self._child.start(job, *args)
        self.sample()
        while not self._child.is_done(wait=0.02):
            self.sample()
        return self._child.result()

    def judge(self, section, text):
        section.target(f"{text}, the dispatcher's peak memory", max(self.samples), "under", MEMORY_LIMIT_MB, " MB")
