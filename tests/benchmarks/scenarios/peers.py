"""The package against its peers and raw SQL, on one PostgreSQL server.

Each contender has a process and a database of its own, and is warmed up first. In each round its tables are emptied,
it publishes its backlog, the tables are vacuumed, analysed and checkpointed, and it drains. The drain's clock runs from
the call of its own worker until that returns, with the last message acknowledged.
"""

from functools import partial

from ..contenders.django_peers import DomainEvents, Jaiminho, Procrastinate, ReliableOutbox
from ..contenders.outbox import OURS
from ..contenders.pgqueuer import PgQueuer
from ..contenders.raw_sql import FLOOR, RawSql, RawSqlSingly
from ..harness.bench import by_measure, checked_drain, fill_and_drain
from ..harness.installs import Install

PEERS = {peer.name: peer for peer in (PgQueuer, ReliableOutbox, Jaiminho, Procrastinate, DomainEvents)}
LOCAL = f"{OURS}, local handler"
LOCAL_4 = f"{LOCAL}, CONCURRENCY 4"
LOCAL_FLOOR = f"{FLOOR}, a commit for each"
BACKLOG = 50_000
LOCAL_BACKLOG = ReliableOutbox.backlog


def _backlog(bench, usual):
    return bench.size(usual or BACKLOG, 40 if usual else 600)


def _round(child, database, backlog):
    # Most of a large backlog goes in by the contender's bulk call, untimed.
    singly, together = min(300, backlog // 4), min(1_500, backlog * 3 // 4)
    numbers = range(backlog)
    database.empty()
    database.level()
    figures = {
        "publish": child.call("timed_publish", numbers[:together], "publish"),
        "commit": child.call("timed_publish_and_commit", numbers[together : together + singly], "publish-and-commit"),
    }
    if rest := numbers[together + singly :]:
        child.call("fill", rest)
    return figures | {"drain": checked_drain(child, database, numbers)}


def _local_round(child, database, backlog):
    return {"drain": fill_and_drain(child, database, backlog, profile="local")}


def _start_peer(bench, install, settings):
    database = bench.database()
    return bench.child(install.python).host(install.peer, database.settings, **settings), database


def _contest(bench):
    """Run once for `publish`, `drain` and `local` together, since each peer must publish before it can drain."""
    if "contest" not in bench.shared:
        ours, floor = bench.database(), bench.database()
        entries = {
            OURS: (_round, bench.outbox(ours), ours, None),
            FLOOR: (_round, bench.child().host(RawSql, floor.settings), floor, None),
        }
        if "local" in bench.options.scenarios:
            local, shared, singly = bench.database(), bench.database(), bench.database()
            entries[LOCAL] = (_local_round, bench.outbox(local, handler_seconds=0), local, LOCAL_BACKLOG)
            four = bench.outbox(shared, handler_seconds=0, CONCURRENCY=4)
            entries[LOCAL_4] = (_local_round, four, shared, LOCAL_BACKLOG)
            floor_child = bench.child().host(RawSqlSingly, singly.settings)
            entries[LOCAL_FLOOR] = (_local_round, floor_child, singly, LOCAL_BACKLOG)
        for name in bench.options.peers:
            install = Install(PEERS[name], bench.options.peer_python)
            bench.report.environment[name] = install.describe()
            entries[name] = (_round, *_start_peer(bench, install, install.settings), install.peer.backlog)
        runs, backlogs = {}, {}
        for label, (run, child, database, backlog) in entries.items():
            fill_and_drain(child, database, 20, profile=None)
            backlogs[label] = _backlog(bench, backlog)
            runs[label] = partial(run, child, database, backlogs[label])
        bench.shared["contest"] = by_measure(bench.alternate(runs)), backlogs
    return bench.shared["contest"]


def _django_peers(table):
    return [label for label in table.samples if label in PEERS and PEERS[label].is_django]


def publish(bench, section):
    """One publish, without and with its commit, against the peers."""
    measures, _ = _contest(bench)
    table = section.table("Publish, commit excluded", "µs", measures["publish"], scale=1e6, baseline=OURS)
    section.table("Publish and commit", "µs", measures["commit"], scale=1e6, baseline=OURS)
    section.distances["publish"] = table.ratio(OURS, FLOOR)
    if best := min(_django_peers(table), key=table.median, default=None):
        section.target(
            f"publish: time against the fastest Django peer, {best}", table.ratio(OURS, best), "at most", 0.5
        )


def drain(bench, section):
    """A backlog to a no-op transport, against the peers."""
    measures, backlogs = _contest(bench)
    note = f"Backlogs: {'; '.join(f'{label} {count:,}' for label, count in backlogs.items())}."
    rates = {label: each for label, each in measures["drain"].items() if label not in (LOCAL, LOCAL_4, LOCAL_FLOOR)}
    table = section.table("Drain to a no-op", "messages/s", rates, baseline=OURS, note=note)
    section.distances["drain"] = table.ratio(FLOOR, OURS)
    if PgQueuer.name in table.samples:
        section.target("drain: against pgqueuer", table.ratio(OURS, PgQueuer.name), "at least", 3)
        section.target("drain: against pgqueuer, the aim", table.ratio(OURS, PgQueuer.name), "at least", 4)
    if best := max(_django_peers(table), key=table.median, default=None):
        section.target(f"drain: against the best Django peer, {best}", table.ratio(OURS, best), "at least", 25)


def local(bench, section):
    """A no-op local handler, each message in its own transaction, against the Django peers."""
    rates = _contest(bench)[0]["drain"]
    shown = {label: rates[label] for label in rates if label not in (OURS, FLOOR, PgQueuer.name)}
    table = section.table("Drain to a no-op handler", "messages/s", shown, baseline=LOCAL)
    section.distances["a local handler"] = table.ratio(LOCAL_FLOOR, LOCAL)
    if best := max(_django_peers(table), key=table.median, default=None):
        section.target(f"local: against the best Django peer, {best}", table.ratio(LOCAL, best), "at least", 1.5)


def peer_settings(bench, section):
    """Try each peer's documented settings, and keep the fastest for later runs. Only when named."""
    for name in bench.options.peers:
        install = Install(PEERS[name], bench.options.peer_python)
        candidates = {", ".join(f"{k}={v}" for k, v in each.items()): each for each in install.peer.candidates}
        runs = {}
        with bench.scope():
            for label, settings in candidates.items():
                child, database = _start_peer(bench, install, settings)
                fill_and_drain(child, database, 20)
                runs[label] = partial(fill_and_drain, child, database, _backlog(bench, install.peer.backlog))
            table = section.table(f"Drain of {name}", "messages/s", bench.alternate(runs, rounds=1))
        if not bench.options.quick:
            install.remember(candidates[max(candidates, key=table.median)])
        bench.report.environment[name] = install.describe()
