"""Keep publishers and dispatchers running, and inject a seeded plan of faults while messages flow.

The seed fixes the plan and each process's dice. The scheduler decides the rest, so no two runs are alike.
"""

import json
import random
import re
import signal
import time
from collections import Counter
from contextlib import suppress
from itertools import count, cycle, islice
from multiprocessing import RawArray, RawValue

from django.core.management import call_command
from django.db import Error, connection

from dirthara_messaging.dispatcher.supervisor import GRACE_SECONDS
from dirthara_messaging.models import OutboxMessage
from tests.support.sessions import end_other_sessions

from .checker import History
from .children import Child
from .project import habits, journal, operator, roles
from .project.configuration import LEASE_SECONDS, SEND_TIMEOUT
from .project.messages import WITH_ON_FAILED, Errand
from .project.mischief import Feat, Moment, Trap
from .project.models import KEYS, Compensation, Deed, Effect, Entry, Key

PUBLISHERS = DISPATCHERS = 3
# Publishers wait while this many rows do, so that the messages meet the faults instead of a calm ending.
MOST_BACKLOG = 2_000
TIMEOUT_SECONDS = 60


class Stuck(Exception):
    pass


class Conductor:
    def __init__(self, server, folder, seed, sabotage=None):
        self.server, self.folder, self.seed, self.sabotage = server, folder, seed, sabotage
        self.random = random.Random(seed)
        self.faults = Counter()
        # What went wrong apart from the messages: a process that died by itself, a run that got stuck.
        self.incidents = []
        self._quota, self._tallies = RawValue("q"), RawArray("q", PUBLISHERS)
        self._traps = {}
        self._serials = count(1)
        self._children = {}
        # Child -> the exit codes that it was told to end with.
        self._doomed = {}
        self._paused_until, self._down_until = {}, {}
        self._meddling = True
        # When a fault was last seen that can hold up a handler which does not hang.
        self._held_up_at = float("-inf")

    def run(self, messages, kills, pauses, hangs):
        call_command("migrate", run_syncdb=True, verbosity=0)
        Key.objects.bulk_create(Key(pk=number + 1) for number in range(KEYS))
        plan = self._plan(kills, pauses, hangs)
        try:
            self._start("operator", 0)
            for slot in range(DISPATCHERS):
                self._start("dispatcher", slot)
            for slot in range(PUBLISHERS):
                self._start("publisher", slot)
            for step, (fault, *arguments) in enumerate(plan, 1):
                self._quota.value = messages * step // len(plan)
                fault(*arguments)
                self._wait("the publishers", lambda: sum(self._tallies) >= self._quota.value)
                self._wait("the backlog to shrink", lambda: self._backlog() < MOST_BACKLOG)
            if not self.sabotage:
                self._wait_with_traffic("each kind of mischief", lambda: all(self.mischief().values()))
            self._drain()
        except Stuck as stuck:
            self.incidents.append(str(stuck))
        finally:
            for child in self._children.values():
                child.end()
        # A dispatcher takes a statement that the database cannot parse for an outage, and goes on.
        for log in self.folder.glob("dispatcher-*.log"):
            if found := re.search("is failing: .*syntax.*", log.read_text(errors="replace")):
                self.incidents.append(f"{log.stem}: the database {found[0]}")
        return self._history()

    def mischief(self):
        """How often the handlers, the publishers and the operator did each thing that they can do on this database."""
        done = Counter(journal.read(self.folder / "mischief"))
        return {kind: done[kind] for kind in [*habits.habits(), *operator.KINDS, *(feat.value for feat in Feat)]}

    def _plan(self, kills, pauses, hangs):
        # None is a signal from outside, at no moment in particular.
        moments = [*Moment, None, Moment.HANDLER_COMMITTED, None]
        plan = [(self._kill, moment) for moment in islice(cycle(moments), kills)]
        plan += [(self._pause, moment) for moment in islice(cycle(moments), pauses)]
        plan += [(self._hang,)] * hangs
        shares = {self._restart: 8, self._kill_publisher: 8, self._take_transport_down: 8}
        if self.server:
            shares |= {self._end_sessions: 8, self._crash_database: 40, self._restart_database: 40}
        else:
            shares |= {self._hog_database: 20}
        plan += [(fault,) for fault, share in shares.items() for _ in range(max(1, kills // share))]
        self.random.shuffle(plan)
        return plan

    def _drain(self):
        self._meddling = False
        self._children["operator", 0].end()
        self._start("operator", 0)
        for slot in range(PUBLISHERS):
            self._children.pop(("publisher", slot)).end()
        self._wait("the faults to end", lambda: not (self._paused_until or self._down_until))
        # A replayed key's rows go one after another, so on a busy machine only a standstill shows that rows are stuck.
        while left := self._backlog():
            self._wait("the outbox to drain", lambda: self._backlog() < left)
        # A stop lets a dispatcher that was paused finish whatever harm it may be about to do.
        for slot in range(DISPATCHERS):
            self._stop(self._children["dispatcher", slot])
        self._wait("the dispatchers to stop", lambda: not self._doomed)

    def _history(self):
        transactions = journal.read(self.folder / "transactions")
        unfinished = OutboxMessage.objects.exclude(pk__in=OutboxMessage.objects.delivered())
        entries = list(Entry.objects.order_by("id"))
        compensations = list(Compensation.objects.values_list("number", "tenants"))
        contexts = [*Effect.objects.values_list("number", "tenants"), *compensations]

        def numbers_of(*kinds):
            return {each.number for each in entries if each.kind in [kind.__name__ for kind in kinds]}

        return History(
            [(each.number, each.destination, each.key and (each.tenant, each.key)) for each in entries],
            {number for each in transactions for number in each["committed"]},
            {number for each in transactions for number in each["rolled_back"]},
            journal.read(self.folder / "arrivals"),
            list(Effect.objects.order_by("id").values_list("number", "message_id", "call", "half")),
            list(Deed.objects.order_by("id").values_list("kind", "numbers")),
            # What a cancel leaves has no payload.
            [json.loads(row.payload)["number"] if row.payload else 0 for row in unfinished],
            tenants={each.number: each.tenant or None for each in entries},
            contexts=[(number, tenant) for number, tenants in contexts for tenant in tenants],
            not_atomic=numbers_of(Errand),
            replace_keys={each.number: (each.tenant, each.replace_key) for each in entries if each.replace_key},
            with_on_failed=numbers_of(*WITH_ON_FAILED),
            compensations=[number for number, _ in compensations],
            charges=journal.read(self.folder / "charges"),
        )

    # Faults

    def _kill(self, moment):
        child = self._strike(signal.SIGKILL, moment)
        self._wait("a killed dispatcher to end", lambda: child not in self._doomed)
        if child.exitcode == -signal.SIGKILL:
            self.faults["dispatchers killed"] += 1
        else:
            # It exited first.
            self._kill(moment)

    def _pause(self, moment):
        child = self._strike(signal.SIGSTOP, moment)
        if child.exitcode is None:
            self._paused_until[child] = time.monotonic() + self.random.uniform(0.2, 2) * LEASE_SECONDS
            self.faults["dispatchers paused"] += 1
        else:
            self._pause(moment)

    def _strike(self, number, moment):
        """Signal a dispatcher at that moment of a delivery, or from outside if it does not come to one soon."""
        slot = self._pick_dispatcher()
        child, trap = self._children["dispatcher", slot], self._traps[slot]
        if number == signal.SIGKILL:
            self._doomed[child] = {-number}
        # The first rows after a rest are claimed singly, so a few are let by to reach the middle of a batch.
        trap.signal, trap.passes, trap.moment = number, self.random.randrange(8), moment or 0
        deadline = time.monotonic() + (3 if moment else self.random.uniform(0, 0.2))
        while (trap.moment or not moment) and time.monotonic() < deadline and child.exitcode is None:
            if moment:
                self._keep_publishing()
            self._tick()
        self.faults["kills and pauses that hit a chosen moment of a delivery"] += bool(moment and not trap.moment)
        trap.moment = 0
        child.send_signal(number)
        return child

    def _pick_dispatcher(self):
        def running():
            busy = self._paused_until.keys() | self._doomed.keys()
            return [slot for slot in range(DISPATCHERS) if self._children["dispatcher", slot] not in busy]

        # One is always left, to take over from the others.
        self._wait("two running dispatchers", lambda: len(running()) > 1)
        return running()[int(self.random.random() * len(running()))]

    def _hang(self):
        before = len(self._hung())
        habits.hang_wanted.value = True
        self._wait_with_traffic("a handler to hang", lambda: len(self._hung()) > before)
        hung = [child for child in self._children.values() if child.pid in self._hung()[before:]]
        self._doomed |= {child: {1} for child in hung}
        if not self.server:
            # It has the write lock until it is rolled back.
            self._held_up_at = time.monotonic() + SEND_TIMEOUT
        self._wait("a dispatcher with a hung handler to exit", lambda: not self._doomed.keys() & hung)
        self.faults["handlers that hung until their dispatcher exited"] += len(hung)

    def _hung(self):
        return journal.read(self.folder / "hangs")

    def _restart(self):
        self._stop(self._children["dispatcher", self._pick_dispatcher()])
        self.faults["dispatchers stopped with SIGTERM"] += 1

    def _stop(self, child):
        if child not in self._doomed:
            # It says whom it serves once it is ready for the signal.
            self._wait("a dispatcher to start", lambda: child.log.exists() and "serves" in child.log.read_text())
            self._doomed[child] = {0}
            child.terminate()

    def _kill_publisher(self):
        time.sleep(self.random.uniform(0, 0.03))
        slot = self.random.randrange(PUBLISHERS)
        self._children["publisher", slot].end()
        self._start("publisher", slot)
        self.faults["publishers killed"] += 1

    def _take_transport_down(self):
        flag = self.folder / f"down-{self.random.choice(['single', 'pipelined'])}"
        flag.touch()
        self._down_until[flag] = time.monotonic() + self.random.uniform(0.2, 1.5)
        self.faults["transport outages"] += 1

    def _end_sessions(self):
        time.sleep(self.random.uniform(0, 0.1))
        end_other_sessions()
        self.faults["times all sessions were ended"] += 1

    def _crash_database(self):
        self._cycle_database(self.server.crash)
        self.faults["database crashes"] += 1

    def _restart_database(self):
        self._cycle_database(self.server.stop)
        self.faults["database restarts"] += 1

    def _cycle_database(self, end):
        time.sleep(self.random.uniform(0, 0.1))
        connection.close()
        end()
        self.server.start()
        self._held_up_at = time.monotonic()

    def _hog_database(self):
        self._wait("paused dispatchers", lambda: not self._paused_until)
        with suppress(Error), connection.cursor() as cursor:
            cursor.execute("BEGIN IMMEDIATE")
            time.sleep(self.random.uniform(1, 2) * LEASE_SECONDS)
            cursor.execute("ROLLBACK")
            self.faults["times the write lock was held past a lease"] += 1
        self._held_up_at = time.monotonic()

    # Housekeeping

    def _start(self, role, slot):
        serial = next(self._serials)
        if role == "dispatcher":
            # A new one, since the last dispatcher may have exited at SEND_TIMEOUT with its trap still set.
            self._traps[slot] = RawValue(Trap)
            call = (roles.dispatch, self.folder, self._traps[slot], self.sabotage)
        elif role == "publisher":
            call = (roles.publish, self.folder, serial * 10**9, self._quota, self._tallies, slot)
        else:
            call = (roles.operate, self._meddling)
        self._children[role, slot] = Child(self.folder / f"{role}-{serial}.log", f"{self.seed}/{serial}", *call)

    def _tick(self):
        time.sleep(0.02)
        now = time.monotonic()
        for flag, until in list(self._down_until.items()):
            if until < now:
                del self._down_until[flag]
                flag.unlink()
        for child, until in list(self._paused_until.items()):
            self._held_up_at = max(self._held_up_at, now)
            # It wakes to find its rows taken over, unless it froze with a lock that prevents that.
            if until < now and (until + (6 if self.server else 1.5) < now or not self._rows_held_by(child)):
                del self._paused_until[child]
                child.send_signal(signal.SIGCONT)
        for place, child in list(self._children.items()):
            if child.exitcode is not None:
                self._judge_exit(child)
                self._start(*place)

    def _judge_exit(self, child):
        if child.exitcode in self._doomed.pop(child, ()):
            return
        log = child.log.read_text().strip()
        # It may use up its grace before it exits.
        was_held_up = time.monotonic() < self._held_up_at + GRACE_SECONDS + SEND_TIMEOUT
        if child.exitcode == 1 and "outlived SEND_TIMEOUT" in log and was_held_up:
            self.faults["exits at SEND_TIMEOUT, held up by another fault"] += 1
        else:
            last_words = log.rpartition("\n")[2]
            self.incidents.append(f"{child.log.stem} ended with {child.exitcode}: {last_words}")

    def _keep_publishing(self):
        if sum(self._tallies) >= self._quota.value:
            self._quota.value += 10

    def _wait_with_traffic(self, what, condition):
        self._wait(what, lambda: condition() or self._keep_publishing())

    def _wait(self, what, condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                raise Stuck(f"Waited {TIMEOUT_SECONDS} s for {what}.")
            self._tick()

    def _backlog(self):
        rows = OutboxMessage.objects
        return self._count(rows.pending() | rows.processing() | rows.failed())

    def _rows_held_by(self, child):
        return self._count(OutboxMessage.objects.processing().filter(worker__endswith=f":{child.pid}"))

    def _count(self, rows):
        """A database that is away counts as having many."""
        try:
            return rows.count()
        except Error:
            connection.close()
            return MOST_BACKLOG
