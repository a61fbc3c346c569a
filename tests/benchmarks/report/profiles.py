"""The top of each profile that --profile wrote."""

import pstats
import re
from collections import Counter, defaultdict

from .markdown import grid

TOP = 25
# A thread with nothing to do. One that waits for the database is in the driver, and counts.
_ASLEEP = re.compile(r"\((\S*/)?(threading|queue|selectors)\.py:|\b(_doze|_py_spy) \(")


def print_profiles(folder):
    groups = defaultdict(list)
    for path in sorted(folder.iterdir()):
        groups[path.name.partition("@")[0]].append(path)
    for name, paths in groups.items():
        print(f"## Profile of {name}\n")
        if paths[0].suffix == ".pstats":
            pstats.Stats(*map(str, paths)).strip_dirs().sort_stats("tottime").print_stats(TOP)
        else:
            _print_stacks(line for path in paths for line in path.read_text().splitlines())
    print(f"The whole profiles are in {folder}")


def _print_stacks(lines):
    own, inclusive = Counter(), Counter()
    for line in lines:
        stack, _, samples = line.rpartition(" ")
        frames = stack.split(";")
        if stack and not _ASLEEP.search(frames[-1]):
            own[frames[-1]] += int(samples)
            inclusive.update(dict.fromkeys(frames, int(samples)))
    for title, counts, top in (("Line, own time", own, TOP), ("Line, with its calls", inclusive, 2 * TOP)):
        rows = [[frame, f"{samples / own.total():.1%}"] for frame, samples in counts.most_common(top)]
        print(grid([title, f"of {own.total()} samples"], rows), end="\n\n")
