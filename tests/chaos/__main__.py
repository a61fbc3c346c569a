import argparse
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

from tests.support.servers import SERVERS

from .checker import CANCELLED, DELETED, DISCARDED, HANDLED, REPLAYED, check
from .project import configuration, journal
from .sabotage import SABOTAGES


def parse():
    parser = argparse.ArgumentParser("python -m tests.chaos", description="Check the guarantees under faults.")
    add = parser.add_argument
    add("database", choices=[*SERVERS, "sqlite"], type=str.lower, help="It is started as a private instance.")
    add("--messages", type=int, default=100_000, help="Commit at least this many. Default: %(default)s.")
    add("--kills", type=int, default=200, help="Of dispatchers; other faults scale with it. Default: %(default)s.")
    add("--pauses", type=int, help="Of dispatchers. Default: a quarter as many as kills.")
    add("--hangs", type=int, help="Of handlers, past SEND_TIMEOUT. Default: one for every 20 kills.")
    add("--seed", type=int, default=1)
    levels = ["read committed", "repeatable read", "serializable"]
    add("--isolation", choices=levels, type=str.lower, default=levels[0], help="Of the project's transactions.")
    add("--sabotage", choices=SABOTAGES, help="Take this out of the dispatchers, so that the run must fail.")
    add("--keep", action="store_true", help="Keep the processes' logs, as a run that fails does.")
    return parser.parse_args()


def main():
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="dirthara-chaos-"))
    with SERVERS.get(options.database, nullcontext)() as server:
        hangs = options.kills // 20 if options.hangs is None else options.hangs
        url = server.url if server else f"sqlite:///{folder}/database"
        configuration.set_up(url, folder, options.isolation, has_hangs=hangs > 0)
        from .conductor import Conductor  # It needs the models.

        conductor = Conductor(server, folder, options.seed, SABOTAGES.get(options.sabotage))
        pauses = options.kills // 4 if options.pauses is None else options.pauses
        started = time.monotonic()
        history = conductor.run(options.messages, options.kills, pauses, hangs)
        seconds = time.monotonic() - started

    violations = check(history)
    retries = Counter(journal.read(folder / "retries"))
    remote = [number for number, _, _ in history.sends]
    lists = Counter(call for _, _, call, half in history.writes if half == 1)
    figures = {
        "seconds": round(seconds),
        "messages committed": len(history.ledger),
        "messages with a place in a key's order": sum(key is not None for _, _, key in history.ledger),
        "messages for handlers": sum(destination in HANDLED for _, destination, _ in history.ledger),
        "messages handled in a list with others": sum(size for size in lists.values() if size > 1),
        "messages for a handler with atomic=False": len(history.not_atomic),
        "messages with a replace_key": len(history.replace_keys),
        "last replacements": len(set(history.replace_keys.values())),
        "messages cancelled": len(
            {number for done, numbers in history.deeds if done == CANCELLED for number in numbers}
        ),
        "calls of on_failed": len(history.compensations),
        "messages rolled back": len(history.rolled_back),
        **dict(sorted(conductor.faults.items())),
        **conductor.mischief(),
        **{
            f"rows {kind} by the operator": sum(len(numbers) for done, numbers in history.deeds if done == kind)
            for kind in (DELETED, DISCARDED, REPLAYED)
        },
        "rows retried by the operator: failed by their receiver": retries.total() - retries["MessageAbandoned"],
        "rows retried by the operator: abandoned too often": retries["MessageAbandoned"],
        "batches settled while the next was under way": len(journal.read(folder / "overlaps")),
        "repeats at remote receivers (allowed)": len(remote) - len(set(remote)),
        **{kind: len(numbers) for kind, numbers in violations.items()},
    }
    print(f"{options.database}, seed {options.seed}")
    for name, figure in figures.items():
        print(f"  {name:<56}{figure:>9,}")

    complaints = [f"{kind}, such as {numbers[:5]}" for kind, numbers in violations.items() if numbers]
    complaints += conductor.incidents
    print(*(f"FAILED: {each}" for each in complaints) if complaints else ["PASSED"], sep="\n")
    if (complaints and not options.sabotage) or options.keep:
        print(f"The logs are in {folder}")
    else:
        shutil.rmtree(folder)
    return bool(complaints)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except FileNotFoundError as error:
        sys.exit(str(error))
