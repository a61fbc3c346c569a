"""pgqueuer on its fastest stack, asyncpg and uvloop, with its default durable tables. It does not use Django."""

import asyncio
import json
from datetime import timedelta

from ..harness.arrivals import payload, receive_json
from ..harness.clock import Stopwatch


def _body(number):
    return json.dumps(payload(number)).encode()


class PgQueuer:
    name = "pgqueuer"
    requirements = ["pgqueuer[asyncpg]==1.6.0"]
    is_django = False
    django = None
    # The same as ours.
    backlog = None
    candidates = [{"batch": batch, "pool": pool} for pool in (False, True) for batch in (1_000, 100, 300, 3_000)]

    def __init__(self, database, batch, pool):
        import uvloop

        self._batch = batch
        self._run = asyncio.Runner(loop_factory=uvloop.new_event_loop).run
        self._run(self._connect(database, pool))

    async def _connect(self, database, pool):
        import asyncpg
        from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Queries

        names = {"host": "HOST", "port": "PORT", "user": "USER", "password": "PASSWORD", "database": "NAME"}
        address = {ours: database[theirs] or None for ours, theirs in names.items()}
        self._connection = await asyncpg.connect(**address)
        self._queries = self._worker_queries = Queries(AsyncpgDriver(self._connection))
        await self._queries.install()
        if pool:
            self._worker_queries = Queries(AsyncpgPoolDriver(await asyncpg.create_pool(**address)))

    def timed_publish(self, numbers, profile=None):
        async def publish():
            async with self._connection.transaction():
                with Stopwatch() as watch:
                    for number in numbers:
                        await self._queries.enqueue("order", _body(number))
            return watch.seconds / len(numbers)

        return self._run(publish())

    def timed_publish_and_commit(self, numbers, profile=None):
        async def publish():
            with Stopwatch() as watch:
                for number in numbers:
                    async with self._connection.transaction():
                        await self._queries.enqueue("order", _body(number))
            return watch.seconds / len(numbers)

        return self._run(publish())

    def fill(self, numbers):
        count = len(numbers)
        self._run(self._queries.enqueue(["order"] * count, [_body(number) for number in numbers], [0] * count))

    def timed_drain(self, profile=None):
        from pgqueuer import QueueManager
        from pgqueuer.types import QueueExecutionMode

        manager = QueueManager(self._worker_queries)

        @manager.entrypoint("order")
        async def receive(job):
            receive_json(job.payload)

        # It is spared its statistics, and any long wait before it sees that the queue is empty.
        worker = manager.run(
            batch_size=self._batch,
            mode=QueueExecutionMode.drain,
            dequeue_timeout=timedelta(milliseconds=10),
            log_aggregation_interval=timedelta(0),
        )
        with Stopwatch() as watch:
            self._run(worker)
        return watch.seconds

    def unsettled(self):
        return self._run(self._connection.fetchval("SELECT count(*) FROM pgqueuer"))
