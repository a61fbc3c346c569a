"""The command line."""

import json
import shutil
import sys
from argparse import ArgumentParser, ArgumentTypeError, RawDescriptionHelpFormatter
from pathlib import Path

from dirthara_messaging.conf import values
from dirthara_messaging.conf.problems import suggest
from dirthara_messaging.management.base import argument

from .harness.clock import PROFILERS
from .harness.databases import SERVERS, VENDORS
from .report.results import Report
from .scenarios.index import GROUPS, SCENARIOS
from .scenarios.peers import PEERS

_VARIABLES = "\n".join(f"  {name:<15}{default}" for name, default in SERVERS.values())
_EPILOG = f"""groups of scenarios:
{chr(10).join(f"  {name:<10}{' '.join(members)}" for name, members in GROUPS.items())}

servers, and their defaults:
{_VARIABLES}
  REDIS_URL, RABBITMQ_URL: as for the tests, on loopback

The benchmark creates and drops databases of its own, and on PostgreSQL runs CHECKPOINT, so its user needs
those rights. It exits with 1 if a scenario failed. A missed target is a result, not a failure."""


def _names(known, groups):
    """An argparse type for names and groups of them, with commas between."""

    def read(text):
        chosen = []
        for name in text.lower().replace("_", "-").replace(",", " ").split():
            if name not in known and name not in groups:
                raise ArgumentTypeError(f"{name!r} is unknown. {suggest(name, [*known, *groups])}")
            chosen += groups.get(name, [name])
        return list(dict.fromkeys(chosen))

    return read


def _new_file(text):
    if not Path(text).parent.is_dir() or Path(text).is_dir():
        raise ArgumentTypeError(f"{text!r} must name a file in a folder that exists")
    return Path(text)


def _saved_run(text):
    try:
        data = json.loads(Path(text).read_text())
        Report().load(data)
    except (OSError, ValueError, LookupError, TypeError):
        raise ArgumentTypeError(f"{text!r} is not a file that --json wrote") from None
    return data


def parse():
    parser = ArgumentParser(
        prog="python -m tests.benchmarks",
        description="Time the package against its peers, raw SQL and its own targets.",
        epilog=_EPILOG,
        formatter_class=RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("scenarios", metavar="SCENARIO", nargs="*", type=_names(SCENARIOS, GROUPS), help="Default: usual.")
    add("--list", action="store_true", help="Show the scenarios.")
    add("--quick", action="store_true", help="Tiny sizes and one round, to see that it all runs.")
    add("--rounds", type=argument(values.whole(1, 1_000)), help="Default: 3, and fewer for the longest scenarios.")
    peers = _names(PEERS, {"all": list(PEERS), "none": []})
    add("--peers", type=peers, metavar="NAMES", help=f"all (the default), none, or some of {', '.join(PEERS)}.")
    add("--peer-python", default=sys.executable, metavar="PATH", help="Python 3.12 or newer. Default: this one.")
    add(
        "--databases",
        type=_names(VENDORS, {}),
        default=list(VENDORS),
        metavar="NAMES",
        help=f"For the scenarios that run on each database: some of {', '.join(VENDORS)}.",
    )
    add("--profile", choices=PROFILERS, help="Profile our side of what is timed, in one round and without peers.")
    add("--json", type=_new_file, metavar="FILE", help="Save every round's figures.")
    add("--markdown", type=_new_file, metavar="FILE", help="Save the report.")
    add("--svg", type=_new_file, metavar="FILE", help="Draw the comparison with the peers.")
    add("--load", type=_saved_run, nargs="+", default=[], metavar="FILE", help="Report saved runs, and run nothing.")
    options = parser.parse_args()
    if options.load and options.scenarios:
        parser.error("--load runs nothing, so it takes no SCENARIO.")
    if options.profile == "py-spy" and not shutil.which("py-spy"):
        parser.error("py-spy is not on the PATH. Run: pip install py-spy")
    if not shutil.which(options.peer_python):
        parser.error(f"--peer-python: there is no program {options.peer_python!r}.")
    options.scenarios = list(dict.fromkeys(name for names in options.scenarios for name in names)) or GROUPS["usual"]
    # Without the options that hold paths, as the report goes into the docs.
    options.shown = _without_values(sys.argv[1:], ("--json", "--markdown", "--svg", "--peer-python"))
    if options.peers is None:
        options.peers = [] if options.profile else list(PEERS)
    options.rounds = options.rounds or (1 if options.profile else None)
    return options


def _without_values(words, hidden):
    pairs = zip(["", *words], words, strict=False)
    return [word for before, word in pairs if before not in hidden and not word.startswith(hidden)]
